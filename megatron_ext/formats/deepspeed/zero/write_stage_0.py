"""Lays out the optimizer at stage 0, where no rank's state is cut up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.tensors import Chain
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero import loss_scale, order
from megatron_ext.formats.deepspeed.zero.saved_optimizer import INNER
from megatron_ext.formats.deepspeed.zero.write import Buffer, Entry, RankWriter, Slot, trained_names


def optimizer_state(writer: RankWriter, ep_rank: int = 0) -> dict[str, Any]:
    """The value under `optimizer`, in the model file or in one EP rank's file."""
    names_by_group = [_names_on_rank(writer, group, ep_rank) for group in writer.groups]
    buffers_by_group = [_buffers(writer, names) for names in names_by_group]
    entries_by_group = [_entries(writer, buffers) for buffers in buffers_by_group]
    torch_state = writer.torch_state_dict(entries_by_group, ep_rank)
    if writer.zero.form != Form.PLAIN:
        return _wrapped(writer, torch_state, buffers_by_group)

    if not writer.optimizer.assumed_order and not writer.zero.as_saved:
        # As torch 2.6 does: nothing else names them.
        for param_group, names in zip(torch_state["param_groups"], names_by_group):
            param_group["param_names"] = [writer.experts.local(name, writer.topology.ep, ep_rank) for name in names]
    return torch_state


def _names_on_rank(writer: RankWriter, group: Group, ep_rank: int) -> list[str]:
    """A bare torch optimizer lists frozen parameters too. DeepSpeed's wrappers take them out."""
    names = list(group.names) if writer.zero.form == Form.PLAIN else trained_names(writer.checkpoint, group)
    return writer.experts.held(names, writer.topology.ep, ep_rank)


def _buffers(writer: RankWriter, names: list[str]) -> list[Buffer]:
    """One group's buffers: a flat one for all its parameters, or one for each in its own shape."""
    if writer.zero.form == Form.FLAT:
        starts = order.offsets(names, writer.shapes)
        return [writer.flat_buffer(names, starts, piece_numel=starts[-1], rank_count=1)]
    return [_shaped_buffer(writer, name) for name in names]


def _shaped_buffer(writer: RankWriter, name: str) -> Buffer:
    shape = writer.shapes[name]

    def slots_in(pieces: Sequence[View]) -> Iterator[Slot]:
        yield Slot(name, Chain(pieces), 0, prod(shape))

    without = MASTER if writer.zero.form == Form.PLAIN else None  # it updates the model's own weights
    return writer.filled_buffer([name], shape, 1, slots_in, without)


def _entries(writer: RankWriter, buffers: list[Buffer]) -> list[Entry]:
    entries = [buffer.entry(0) for buffer in buffers]
    if writer.zero.counts_on_last:
        counting = [entry for entry in entries if "step" in entry]
        for entry in counting[:-1]:
            entry["step"] = 0
    return entries


def _wrapped(writer: RankWriter, torch_state: dict[str, Any], buffers_by_group: list[list[Buffer]]) -> dict[str, Any]:
    """The state of FP16_Optimizer or FP16_UnfusedOptimizer, which add masters and a loss scale to torch's."""
    masters_by_group = []
    for buffers in buffers_by_group:
        masters_by_group.append([buffer.master(0) for buffer in buffers])

    state = dict(loss_scale.as_keys(writer.optimizer.loss_scale))
    state[INNER] = torch_state
    if writer.zero.form == Form.SHAPED:
        state["fp32_groups"] = masters_by_group
        state.update(writer.extras())
    else:
        state["fp32_groups_flat"] = [masters[0] for masters in masters_by_group]
        state.update(writer.extras(clip_grad=True))
    return state
