"""The batch that a DeepSpeed save records."""

from __future__ import annotations

from math import gcd
from typing import Any

from megatron_ext.formats.deepspeed import run_state, ulysses
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.batch import Batch, shared_out

_MAX_SAMPLES = 1 << 24  # in a step
_MICRO_BATCH_KEY = "train_micro_batch_size_per_gpu"  # DeepSpeed's, which GPT-NeoX has among its arguments too


def sequence_parallel(checkpoint: DeepSpeedCheckpoint) -> int:
    """How many ranks share each sample under DeepSpeed-Ulysses. They are data parallel to ZeRO, and not to Megatron."""
    size = checkpoint.native.args.get("ds_sequence_parallel_size")
    if type(size) is int and size > 1:
        return size
    return ulysses_size(checkpoint)


def ulysses_size(checkpoint: DeepSpeedCheckpoint) -> int:
    """The same for a model that is not Megatron's. A new DP keeps as much of the saved size as divides it."""
    size = run_state.config_of(checkpoint.native.run).get(ulysses.SIZE_KEY)
    if type(size) is int and size > 1:
        return gcd(size, checkpoint.topology.dp)
    return 1


def replicas_of(checkpoint: DeepSpeedCheckpoint) -> int:
    """How many data-parallel ranks take samples of their own."""
    return max(1, checkpoint.topology.dp // sequence_parallel(checkpoint))


def _first_count(*values: Any) -> int | None:
    """The first value that can be a count of samples. A config may have "auto" instead, or nothing."""
    for value in values:
        if type(value) is int and 0 < value < _MAX_SAMPLES:
            return value
    return None


def global_size(checkpoint: DeepSpeedCheckpoint) -> int | None:
    """The global batch, as it was stated or as it follows from the micro batch."""
    config = run_state.config_of(checkpoint.native.run)
    stated = _first_count(checkpoint.native.args.get("global_batch_size"), config.get("train_batch_size"))
    if stated is not None:
        return stated
    micro = micro_size(checkpoint)
    accumulation = _first_count(config.get("gradient_accumulation_steps"))
    if micro is None or accumulation is None:
        return None
    return _first_count(micro * accumulation * replicas_of(checkpoint))


def micro_size(checkpoint: DeepSpeedCheckpoint) -> int | None:
    """The samples in one forward pass of one rank, if the save records them."""
    config = run_state.config_of(checkpoint.native.run)
    args = checkpoint.native.args
    return _first_count(args.get("micro_batch_size"), config.get(_MICRO_BATCH_KEY), args.get(_MICRO_BATCH_KEY))


def of(checkpoint: DeepSpeedCheckpoint) -> Batch | None:
    """The run's batch. None if the save does not record it, or if its global batch does not divide by its own DP."""
    samples = global_size(checkpoint)
    replicas = replicas_of(checkpoint)
    if samples is None or samples % replicas:
        return None
    return shared_out(samples, replicas, largest_micro=micro_size(checkpoint) or 1)
