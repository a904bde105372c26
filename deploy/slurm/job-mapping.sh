#!/bin/sh
# Slurm's Prolog and Epilog: notes which job holds each GPU, for the hpc_job label.
# It always exits 0, since Slurm drains a node whose prolog fails.
directory=${TRAINMON_HPC_JOB_MAPPING_DIR:-/run/trainmon-jobs}
umask 022
(
    mkdir -p "$directory" && cd "$directory" && exec 9>.lock && flock -w 5 9 || exit
    for gpu in $(echo "${SLURM_JOB_GPUS:-}" | tr , ' '); do
        {
            grep -svx "$SLURM_JOB_ID" "$gpu"
            [ "$SLURM_SCRIPT_CONTEXT" = prolog_slurmd ] && echo "$SLURM_JOB_ID"
        } >.next
        mv .next "$gpu"
    done
)
exit 0
