#!/bin/bash
#SBATCH --job-name=sft
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# Without this or --cpus-per-task, the eight ranks of a node may share one core.
#SBATCH --exclusive

# Each node reports to its own exporter, on 127.0.0.1:9400. One name makes them one run.
export TRAINMON_RUN="$SLURM_JOB_NAME-$SLURM_JOB_ID"
TRAINMON_TOKEN=$(cat ~/.trainmon-token)
export TRAINMON_TOKEN
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun trainmon run -- torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:29500" train.py
