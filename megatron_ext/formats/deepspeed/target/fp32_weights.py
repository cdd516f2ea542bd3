"""Weights that a job keeps in fp32 while the rest of its model has 16 bits.

From 0.20, stage 3 gives each dtype sub-groups of its own. Other stages cast all parameters alike, and cannot tell.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target.optimizer_settings import all_groups
from megatron_ext.transforms import rename


def kept(
    checkpoint: DeepSpeedCheckpoint,
    patterns: str | Sequence[str] | None,
    zero_stage: int | None,
    target_release: Release,
) -> DeepSpeedCheckpoint:
    """The checkpoint with the weights that `patterns` select in fp32. Without any, it tells if some may be needed."""
    splits_by_dtype = zero_stage == 3 and target_release.since(release.ALIGNMENT_PADDINGS)
    if not patterns:
        if splits_by_dtype and checkpoint.native.zero_stage != 3 and _mixes_adapters_with_others(checkpoint):
            return checkpoint.noting(Note.of("adapters-may-need-fp32"))
        return checkpoint
    if not splits_by_dtype:
        raise CheckpointError("--keep-fp32 is for stage 3 of DeepSpeed 0.20 and later. Leave it out.")

    parameters = dict(checkpoint.parameters)
    for name in rename.selected(patterns, [*parameters, *checkpoint.aliases]):
        owner = checkpoint.aliases.get(name, name)
        parameter = parameters[owner]
        if parameter.holds_numbers:
            parameters[owner] = parameter.derived(WEIGHT, parameter.best, FLOAT32)
    return replace(checkpoint, parameters=parameters)


def _mixes_adapters_with_others(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether a group has 16-bit LoRA weights and others too, so that it would split if the former were in fp32."""
    for group in all_groups(checkpoint):
        adapters = [name for name in group.names if ".lora_" in name and checkpoint.parameters[name].dtype() != FLOAT32]
        if 0 < len(adapters) < len(group.names):
            return True
    return False
