"""Lays out the optimizer at stage 3.

Each parameter is cut into one equal piece for each DP rank. A group is divided into sub-groups, and a rank's
buffer for a sub-group has its pieces of those parameters end to end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from megatron_ext.core.geometry import Shape
from megatron_ext.core.optimizer import Group
from megatron_ext.core.tensors import Stripes
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import experts, release
from megatron_ext.formats.deepspeed.autoep import partitions
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.formats.deepspeed.zero.saved_optimizer import INNER
from megatron_ext.formats.deepspeed.zero.write import Buffer, RankWriter, Slot, divide_rounding_up, trained_names


def optimizer_states(writer: RankWriter) -> list[dict[str, Any]]:
    """The value under `optimizer_state_dict` for each DP rank."""
    buffers_by_group = []
    for group in writer.groups:
        buffers_by_group.append([_buffers_by_ep_rank(writer, names) for names in _sub_groups(writer, group)])
    return [_state(writer, buffers_by_group, dp_rank) for dp_rank in range(writer.topology.dp)]


def names_by_buffer(writer: RankWriter) -> list[list[str]]:
    """The parameters of each sub-group on the first EP rank, group after group."""
    sub_groups = []
    for group in writer.groups:
        sub_groups.extend(_sub_groups(writer, group))
    return sub_groups


def piece_numel(shape: Shape, dp: int) -> int:
    """The elements that each DP rank has of a parameter. The last ranks' may be padding."""
    return divide_rounding_up(prod(shape), dp)


def _sub_groups(writer: RankWriter, group: Group) -> list[list[str]]:
    """A sub-group closes once a rank's share of it reaches sub_group_size."""
    limit_numel = writer.zero.sub_group_size
    sub_groups: list[list[str]] = []
    for names in _runs(writer, group):
        numel = limit_numel  # each dtype starts a sub-group of its own
        for name in names:
            if numel >= limit_numel:
                sub_groups.append([])
                numel = 0
            sub_groups[-1].append(name)
            numel += piece_numel(writer.shapes[name], _rank_count(writer, name))
    return sub_groups


def _runs(writer: RankWriter, group: Group) -> list[list[str]]:
    """The parameters that may share a sub-group. AutoEP's experts are cut over other ranks than the rest."""
    names_by_family: dict[bool, list[str]] = {}
    for name in writer.experts.held(trained_names(writer.checkpoint, group), writer.topology.ep, 0):
        names_by_family.setdefault(experts.is_expert(name), []).append(name)
    return [run for names in names_by_family.values() for run in _split_by_dtype(writer, names)]


def _rank_count(writer: RankWriter, name: str) -> int:
    """Over how many ranks a parameter is cut."""
    return writer.topology.dp // (writer.topology.ep if experts.is_expert(name) else 1)


def _split_by_dtype(writer: RankWriter, names: list[str]) -> list[list[str]]:
    """From 0.20 a sub-group holds weights of only one dtype, and the dtypes come in the order of their names."""
    if not writer.release.since(release.ALIGNMENT_PADDINGS):
        return [names]
    names_by_dtype: dict[str, list[str]] = {}
    for name in names:
        dtype = writer.checkpoint.parameters[name].dtype()
        names_by_dtype.setdefault(dtype.name, []).append(name)
    return [names_by_dtype[dtype_name] for dtype_name in sorted(names_by_dtype)]


def _buffers_by_ep_rank(writer: RankWriter, names: list[str]) -> list[Buffer]:
    """A sub-group's one buffer or, if it holds experts, that of each EP rank."""
    ep = writer.topology.dp // _rank_count(writer, names[0])
    local_names = [experts.stack_of(name) for name in names]
    buffers = []
    for ep_rank in range(ep):
        buffers.append(_buffer(writer, [writer.experts.overall(name, ep, ep_rank) for name in local_names]))
    return buffers


def _buffer(writer: RankWriter, names: list[str]) -> Buffer:
    dp = _rank_count(writer, names[0])
    piece_numels = [piece_numel(writer.shapes[name], dp) for name in names]

    def slots_in(pieces: Sequence[View]) -> Iterator[Slot]:
        offset = 0
        for name, numel in zip(names, piece_numels):
            yield Slot(name, Stripes(pieces, offset, numel), 0, dp * numel)
            offset += numel

    return writer.filled_buffer(names, (sum(piece_numels),), dp, slots_in)


def _state(writer: RankWriter, buffers_by_group: list[list[list[Buffer]]], dp_rank: int) -> dict[str, Any]:
    dp = writer.topology.dp
    data_first = experts.is_data_first(writer.config)
    entries_by_group = []
    masters: list[View] = []
    for sub_groups in buffers_by_group:
        entries = []
        for buffers in sub_groups:
            ep_rank = experts.ep_rank_of(dp_rank, dp, len(buffers), data_first)
            piece = experts.holders(dp, len(buffers), ep_rank, data_first).index(dp_rank)
            entries.append(buffers[ep_rank].entry(piece))
            masters.append(buffers[ep_rank].master(piece))
        entries_by_group.append(entries)
    # The optimizer is stepped once for each sub-group, so a count that it keeps in its groups runs that much faster.
    torch_state = writer.torch_state_dict(entries_by_group, dp_rank, step_factor=len(masters))
    return {
        "zero_stage": writer.saved_zero_stage(),
        **loss_scale.as_object(writer.optimizer.loss_scale, writer.config, writer.release),
        **writer.extras(overflow=True),
        "partition_count": writer.topology.dp,
        **_expert_partitions(writer, dp_rank),
        INNER: torch_state,
        "fp32_flat_groups": masters,
    }


def _expert_partitions(writer: RankWriter, dp_rank: int) -> dict[str, Any]:
    """The key that tells over which ranks each sub-group is cut, if some hold AutoEP's experts."""
    if not writer.checkpoint.native.modules.stacked:
        return {}
    hold_experts = [experts.is_expert(names[0]) for names in names_by_buffer(writer)]
    data_first = experts.is_data_first(writer.config)
    records = partitions.records(hold_experts, dp_rank, writer.topology.dp, writer.topology.ep, data_first)
    return {partitions.KEY: records}
