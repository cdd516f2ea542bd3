#!/bin/bash
# Resumes a run from its newest sound checkpoint, at whatever size this allocation has.
#   sbatch --nodes 4-16 --gpus-per-node 8 slurm/resume_last_good.sbatch RUN TP PP train.sh [reshape flags]
# train.sh LOAD   launches the trainer on all GPUs, to load from LOAD and to save into RUN
# The reshaped copy stays in RUN.resume until you remove it. Set GPUS if SLURM does not count them.
#SBATCH --job-name=resume
set -euo pipefail

unset SLURM_STEP_NUM_TASKS # a job that is submitted from a step inherits it

usage="usage: sbatch $0 RUN TP PP TRAIN_SCRIPT [reshape flags]"
run=${1:?$usage} tp=${2:?$usage} pp=${3:?$usage} train=${4:?$usage}
shift 4
gpus=${GPUS:-$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:?this job has no GPUs: set GPUS}))}
if ((gpus % (tp * pp))); then
    echo "$gpus GPUs do not divide by TP $tp times PP $pp." >&2
    exit 2
fi

checkpoint=$(megatron-ckpt list "$run" --last-good)
load=${run%/}.resume/$(basename "$checkpoint")-tp$tp-pp$pp-on$gpus
echo "Resuming from $checkpoint on $gpus GPUs"
srun --ntasks-per-node=1 megatron-ckpt reshape "$checkpoint" "$load" --overwrite \
    --tp "$tp" --pp "$pp" --dp $((gpus / tp / pp)) "$@"
bash "$train" "$load"
