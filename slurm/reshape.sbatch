#!/bin/bash
# Reshapes a checkpoint in one step, on one CPU node.
#   sbatch slurm/reshape.sbatch SRC DST --tp 4 --pp 12 --dp 2
#SBATCH --job-name=reshape
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=02:00:00
set -euo pipefail

megatron-ckpt reshape --alone "$@"
