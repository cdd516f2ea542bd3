"""Reads the optimizer of ZeRO stage 0, which lies whole in the model file."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero import read_partitions
from megatron_ext.formats.deepspeed.zero.saved_optimizer import (
    INNER,
    PIECES,
    Buffer,
    SavedOptimizer,
    add_piece,
    entries_by_group,
    master_view,
    optimizer_without_buffers,
    settings_of,
)


def is_incomplete(state: dict[str, Any]) -> bool:
    """Whether this is the first DP rank's part of an optimizer. From 0.18.5 a bf16 pipeline saves no other."""
    return PIECES in state and any(count > 1 for count in state["partition_count"])


def from_state(state: dict[str, Any], label: str) -> SavedOptimizer:
    """The optimizer that a file has under `optimizer`. `label` names the file."""
    if PIECES in state:  # a BF16_Optimizer, from 0.18.5
        return replace(read_partitions.from_states({label: state}), zero_stage=0)

    form = _form(state)
    torch_state = state if form == Form.PLAIN else state[INNER]
    saved = optimizer_without_buffers(form, state, settings_of(torch_state["param_groups"]))
    saved.zero_stage = 0
    saved.torch_states = [torch_state]
    for param_group in torch_state["param_groups"]:
        saved.param_names += param_group.get("param_names", ())

    for group, entries in enumerate(entries_by_group(torch_state)):
        for position, entry in enumerate(entries):
            buffer = Buffer(group)
            add_piece(saved, buffer, _master(state, form, group, position, label), entry, label)
            saved.buffers.append(buffer)
    _spread_last_count(saved)
    return saved


def _form(state: dict[str, Any]) -> Form:
    if "fp32_groups_flat" in state:
        return Form.FLAT
    if "fp32_groups" in state:
        return Form.SHAPED
    return Form.PLAIN


def _master(state: dict[str, Any], form: Form, group: int, position: int, label: str) -> View | None:
    """The masters that go with one entry. None for an optimizer that updates the model's own weights."""
    if form == Form.PLAIN:
        return None
    masters = [state["fp32_groups_flat"][group]] if form == Form.FLAT else state["fp32_groups"][group]
    return master_view(masters[position], label)


def _spread_last_count(saved: SavedOptimizer) -> None:
    """DeepSpeed's FusedAdam advances the step of a group's last parameter alone, and uses it for the whole group."""
    for group, settings in enumerate(saved.settings):
        is_fused_adam = settings is not None and "bias_correction" in settings
        with_step = [buffer for buffer in saved.buffers if buffer.group == group and "step" in buffer.scalars]
        if not is_fused_adam or len(with_step) < 2:
            continue
        *earlier_steps, last_step = [buffer.scalars["step"] for buffer in with_step]
        if last_step.value and not any(step.value for step in earlier_steps):
            saved.counts_on_last = True
            for buffer in with_step:
                buffer.scalars["step"] = last_step
