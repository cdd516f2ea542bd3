"""How many ranks share each sample under DeepSpeed's own Ulysses, as Trainer and Accelerate run it.

To ZeRO these ranks are data parallel, and dp_world_size counts them. To the batch each group of them counts once.
"""

from __future__ import annotations

from typing import Any

from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.release import Release

SIZE_KEY = "sequence_parallel_size"  # of the DeepSpeed config. A job need not state it there


def with_size_stated(state: dict[str, Any], size_by_names: int) -> dict[str, Any]:
    """A model file whose config states the size, if the names of the files or its batch show one above 1."""
    config = state.get("ds_config")
    if not isinstance(config, dict) or SIZE_KEY in config:
        return state
    size = size_by_names if size_by_names > 1 else size_by_batch(state)
    if size == 1:
        return state
    return {**state, "ds_config": {**config, SIZE_KEY: size}}


def size_by_batch(state: dict[str, Any]) -> int:
    """By what factor the global batch in a model file falls short of the sum of all ranks' batches."""
    config = state.get("ds_config")
    if not isinstance(config, dict) or run_state.args_of(state):  # Megatron's arguments state their own
        return 1
    if not Release.recorded(state.get("ds_version")).since(release.ULYSSES):
        return 1
    samples = config.get("train_batch_size")
    accumulation = config.get("gradient_accumulation_steps")
    if samples is None:
        samples = _counted_batch(state)
        accumulation = accumulation or 1
    micro = config.get("train_micro_batch_size_per_gpu")
    dp = state.get("dp_world_size")
    if type(dp) is not int or type(micro) is not int or type(accumulation) is not int:
        return 1
    if not isinstance(samples, (int, float)) or samples <= 0:
        return 1
    size = micro * accumulation * dp / samples
    if size > 1 and size.is_integer() and dp % size == 0:
        return int(size)
    return 1


def _counted_batch(state: dict[str, Any]) -> float | None:
    """The samples in a step by the engine's count, which is a float only under Ulysses."""
    samples = state.get("global_samples")
    steps = state.get("global_steps")
    if type(samples) is float and type(steps) is int and steps > 0:
        return samples / steps
    return None
