"""The copies of the DeepSpeed config in a model file, as the target's job would have saved them."""

from __future__ import annotations

from typing import Any

from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.target import continuation, job_settings, precision


def for_target(saved: Any, source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> Any:
    """A saved config with the target's ZeRO settings and batch. One that was saved as a path stays as it is."""
    if not isinstance(saved, dict):
        return saved
    config = dict(saved)
    if target.dtype != source.dtype:
        config = precision.in_config(config, target.dtype)
    if _changes_stage(source, target) and target.native.zero.form == Form.BF16:
        config["data_types"] = {**section(saved, "data_types"), "grad_accum_dtype": "fp32"}
    if target.topology.tp == 1 and source.topology.tp > 1:
        config.pop("tensor_parallel", None)
    if target.native.modules.stacked and "expert_parallel" in saved:
        config["expert_parallel"] = {**section(saved, "expert_parallel"), "autoep_size": target.topology.ep}
    for key, value in _batch_settings(source, target).items():
        if type(config.get(key)) is int:
            config[key] = value
    if zero := _zero_section(section(saved, "zero_optimization"), source, target):
        config["zero_optimization"] = zero
    return job_settings.with_ulysses_size(config, target)


def _changes_stage(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    return target.native.zero_stage is not None and target.native.zero_stage != source.native.zero_stage


def _zero_section(saved: dict[str, Any], source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any]:
    zero = saved | job_settings.zero_changes(source, target)
    if _changes_stage(source, target):
        zero["stage"] = target.native.zero_stage
    sub_group_size = target.native.zero.sub_group_size
    if source.optimizer and target.optimizer and sub_group_size != source.native.zero.sub_group_size:
        zero["sub_group_size"] = sub_group_size
    if target.optimizer and not target.native.zero.aligned:
        zero.pop("parameter_alignment", None)
    zero.pop("mics_shard_size", None)  # a MiCS save is written as ordinary stage 3
    return zero


def _batch_settings(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, int]:
    """What keeps the global batch at another DP, by DeepSpeed's names. Nothing, if nothing does."""
    batch = continuation.changed_batch(source, target)
    if batch is None:
        return {}
    return {"train_micro_batch_size_per_gpu": batch.micro, "gradient_accumulation_steps": batch.accumulation}
