#!/bin/bash
# A reshape that may need more than the time limit. It requeues itself, and each turn continues the last.
#   sbatch --nodes 2 slurm/reshape_requeue.sbatch SRC DST --tp 8 --pp 24 --dp 4
#SBATCH --job-name=reshape
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=00:30:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

out_of_time() {
    scancel --signal=TERM "$SLURM_JOB_ID" # reaches the ranks, and not this script
    if wait "$step"; then exit 0; fi
    scontrol requeue "$SLURM_JOB_ID" && sleep 100 # SLURM ends this turn
    exit 1
}
trap out_of_time USR1

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" megatron-ckpt reshape "$@" &
step=$!
wait "$step"
