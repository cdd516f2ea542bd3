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
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.formats.deepspeed.zero.saved_optimizer import INNER
from megatron_ext.formats.deepspeed.zero.write import Buffer, RankWriter, Slot, divide_rounding_up, trained_names


def optimizer_states(writer: RankWriter) -> list[dict[str, Any]]:
    """The value under `optimizer_state_dict` for each DP rank."""
    buffers_by_group = []
    for group in writer.groups:
        buffers_by_group.append([_buffer(writer, names) for names in _sub_groups(writer, group)])
    return [_state(writer, buffers_by_group, dp_rank) for dp_rank in range(writer.topology.dp)]


def names_by_buffer(writer: RankWriter) -> list[list[str]]:
    """The parameters of each sub-group, group after group."""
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
    for names in _split_by_dtype(writer, trained_names(writer.checkpoint, group)):
        numel = limit_numel  # each dtype starts a sub-group of its own
        for name in names:
            if numel >= limit_numel:
                sub_groups.append([])
                numel = 0
            sub_groups[-1].append(name)
            numel += piece_numel(writer.shapes[name], writer.topology.dp)
    return sub_groups


def _split_by_dtype(writer: RankWriter, names: list[str]) -> list[list[str]]:
    """From 0.20 a sub-group holds weights of only one dtype, and the dtypes come in the order of their names."""
    if not writer.release.since(release.ALIGNMENT_PADDINGS):
        return [names]
    names_by_dtype: dict[str, list[str]] = {}
    for name in names:
        dtype = writer.checkpoint.parameters[name].dtype()
        names_by_dtype.setdefault(dtype.name, []).append(name)
    return [names_by_dtype[dtype_name] for dtype_name in sorted(names_by_dtype)]


def _buffer(writer: RankWriter, names: list[str]) -> Buffer:
    dp = writer.topology.dp
    piece_numels = [piece_numel(writer.shapes[name], dp) for name in names]

    def slots_in(pieces: Sequence[View]) -> Iterator[Slot]:
        offset = 0
        for name, numel in zip(names, piece_numels):
            yield Slot(name, Stripes(pieces, offset, numel), 0, dp * numel)
            offset += numel

    return writer.filled_buffer(names, (sum(piece_numels),), dp, slots_in)


def _state(writer: RankWriter, buffers_by_group: list[list[Buffer]], dp_rank: int) -> dict[str, Any]:
    entries_by_group = []
    masters: list[View] = []
    for buffers in buffers_by_group:
        entries_by_group.append([buffer.entry(dp_rank) for buffer in buffers])
        masters.extend(buffer.master(dp_rank) for buffer in buffers)
    # The optimizer is stepped once for each sub-group, so a count that it keeps in its groups runs that much faster.
    torch_state = writer.torch_state_dict(entries_by_group, dp_rank, step_factor=len(masters))
    return {
        "zero_stage": writer.saved_zero_stage(),
        **loss_scale.as_object(writer.optimizer.loss_scale, writer.config, writer.release),
        **writer.extras(overflow=True),
        "partition_count": writer.topology.dp,
        INNER: torch_state,
        "fp32_flat_groups": masters,
    }
