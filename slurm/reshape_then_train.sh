#!/bin/bash
# Queues a reshape, and a training job that starts only if it succeeds. No GPU is held meanwhile.
#   slurm/reshape_then_train.sh train.sbatch SRC DST --tp 8 --pp 24 --dp 4
# RESHAPE_OPTIONS holds sbatch options for the reshape, such as "--partition=cpu --nodes=4" or "--array=0-15".
set -euo pipefail

train=${1:?usage: $0 TRAIN_SCRIPT SRC DST [reshape flags]}
shift
read -ra options <<<"${RESHAPE_OPTIONS:-}"

script=reshape_multinode.sbatch
for option in "${options[@]}"; do
    case $option in --array* | -a*) script=reshape_array.sbatch ;; esac
done

reshape=$(sbatch --parsable "${options[@]}" "$(dirname "$0")/$script" "$@")
echo "Reshaping in job ${reshape%%;*}"
sbatch --dependency="afterok:${reshape%%;*}" --kill-on-invalid-dep=yes "$train"
