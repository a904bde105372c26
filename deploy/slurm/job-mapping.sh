#!/bin/sh
# Slurm's Prolog and Epilog: notes which job holds each GPU, for the hpc_job label.
# It always exits 0, since Slurm drains a node whose prolog fails.
directory=${TRAINMON_HPC_JOB_MAPPING_DIR:-/run/trainmon-jobs}
PATH=/usr/bin:/bin # Slurm gives these scripts none
umask 022
(
    mkdir -p "$directory" && cd "$directory" && exec 9>.lock && flock -w 5 9 || exit
    # Everywhere, so that the epilog need not be told the job's GPUs.
    for file in $(grep -slx "$SLURM_JOB_ID" [0-9]*); do
        grep -vx "$SLURM_JOB_ID" "$file" >.next
        mv .next "$file"
    done
    [ "$SLURM_SCRIPT_CONTEXT" = prolog_slurmd ] || exit
    for gpu in $(echo "${SLURM_JOB_GPUS:-}" | tr , ' '); do
        echo "$SLURM_JOB_ID" >>"$gpu"
    done
)
exit 0
