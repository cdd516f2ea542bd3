#!/bin/bash
# Shares a reshape across nodes. SRC and DST must lie on a file system that all of them see.
#   sbatch --nodes 8 slurm/reshape_multinode.sbatch SRC DST --tp 8 --pp 24 --dp 4
#SBATCH --job-name=reshape
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=01:00:00
set -euo pipefail

# Since SLURM 22.05, srun does not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" megatron-ckpt reshape "$@"
