#!/bin/bash
# The four-step pipeline of docs/pipeline.md. reshape.sbatch does the same in one step and without a GPU.
#   sbatch --gpus 8 slurm/four_steps.sbatch SRC WORK resave.sh train.sh --target_tp 1 --target_pp 1 --target_dp 1
# resave.sh LOAD SAVE   launches the trainer at those degrees, with the resave_in_new_format line in it
# train.sh LOAD         launches it at the larger TP and PP, with --universal-checkpoint
# Submit it from the clone, or set TOOLS to its tools/checkpoint folder.
#SBATCH --job-name=four-steps
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
set -euo pipefail

unset SLURM_STEP_NUM_TASKS # a job that is submitted from a step inherits it

source=$1 work=$2 resave=$3 train=$4
shift 4
tools=${TOOLS:-tools/checkpoint}

python "$tools/deepspeed_to_deepspeed.py" --input_folder "$source" --output_folder "$work/reshaped" "$@"
bash "$resave" "$work/reshaped" "$work/resaved"
tag=$(cat "$work/resaved/latest")
python "$tools/ds_to_universal.py" --input "$work/resaved/$tag" --output "$work/universal/$tag"
bash "$train" "$work/universal"
