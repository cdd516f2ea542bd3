#!/bin/bash
# Shares a reshape across the tasks of a job array, which start wherever and whenever a few CPUs are free.
#   sbatch --array=0-15 slurm/reshape_array.sbatch SRC DST --tp 8 --pp 24 --dp 4
# SRC and DST must lie on a file system that all nodes see. The task that ends last publishes DST, so a job that needs
# it takes --dependency=afterok:ID with the number of the whole array. If a task fails, submit the same again.
#SBATCH --job-name=reshape
#SBATCH --array=0-7
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

unset SLURM_STEP_NUM_TASKS # a job that is submitted from a step inherits it
megatron-ckpt reshape --array "$@"
