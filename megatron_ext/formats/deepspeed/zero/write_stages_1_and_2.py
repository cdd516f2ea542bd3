"""Lays out the optimizer of DeepSpeedZeroOptimizer (stages 1 and 2) and of BF16_Optimizer.

Each group is one flat buffer with its parameters end to end, padded with zeros and cut into one equal piece for each
DP rank that shares it. Parameters straddle the pieces.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from megatron_ext.containers.records import Record, instance
from megatron_ext.core.optimizer import Group
from megatron_ext.core.plan import blank
from megatron_ext.core.tensors import Chain
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import experts, release
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero import loss_scale, muon, order
from megatron_ext.formats.deepspeed.zero.saved_optimizer import BASE, PIECES
from megatron_ext.formats.deepspeed.zero.write import Buffer, Entry, RankWriter, divide_rounding_up, trained_names

_ALIGNMENT_BYTES = 16  # where each parameter starts under parameter_alignment


@dataclass(frozen=True)
class _Cut:
    """Where the parameters lie in one group's buffer, and how it is cut up."""

    names: list[str]
    gaps: list[int]  # the elements of padding after each parameter
    starts: list[int]  # of each parameter, and last of the padding at the end
    rank_count: int

    @property
    def used_numel(self) -> int:
        return self.starts[-1]

    @property
    def piece_numel(self) -> int:
        return order.piece_numel(self.used_numel, self.rank_count)


@dataclass(frozen=True)
class _Partition:
    """What one DP rank saves of one group."""

    cut: _Cut
    entry: Entry
    master: View
    padding_numel: int
    fragments: OrderedDict[str, Record]  # where the parameters lie in this rank's piece


def optimizer_states(writer: RankWriter) -> list[dict[str, Any]]:
    """The value under `optimizer_state_dict` for each DP rank."""
    partitions_by_rank: list[list[_Partition]] = [[] for _ in range(writer.topology.dp)]
    step = 0
    for group in writer.groups:
        for ep_rank, dp_ranks in enumerate(_ranks_sharing(writer, group)):
            cut = _cut(writer, group, ep_rank, len(dp_ranks))
            buffer = _buffer(writer, group, cut)
            if "step" in buffer.scalars:
                step = int(buffer.scalars["step"].value)
            for dp_rank, partition in zip(dp_ranks, _partitions(writer, buffer, cut, ep_rank)):
                partitions_by_rank[dp_rank].append(partition)

    state_of = _zero_optimizer_state if writer.zero.form == Form.ZERO else _bf16_optimizer_state
    return [state_of(writer, partitions, step, dp_rank) for dp_rank, partitions in enumerate(partitions_by_rank)]


def _buffer(writer: RankWriter, group: Group, cut: _Cut) -> Buffer:
    keeps_whole_matrices = muon.is_muon(group.settings) and writer.zero.form == Form.ZERO and not writer.zero.offloaded
    dtype = writer.state_dtypes(cut.names).get(muon.MOMENTUM)
    if not keeps_whole_matrices or dtype is None:
        return writer.flat_buffer(cut.names, cut.starts, cut.piece_numel, cut.rank_count)

    buffer = writer.flat_buffer(cut.names, cut.starts, cut.piece_numel, cut.rank_count, without=muon.MOMENTUM)
    matrices = [muon.Matrix(name, writer.shapes[name], start) for name, start in zip(cut.names, cut.starts)]
    for others, held in zip(buffer.others, muon.matrices_by_rank(matrices, cut.rank_count)):
        if not held:
            continue
        starts = order.offsets([matrix.name for matrix in held], writer.shapes)
        others[muon.MOMENTUM] = blank((starts[-1],), dtype)
        line = Chain([others[muon.MOMENTUM]])
        for matrix, start in zip(held, starts):
            writer.place(matrix.name, muon.MOMENTUM, dtype, line, start)
    return buffer


def names_by_buffer(writer: RankWriter) -> list[list[str]]:
    """The parameters of each group in the order of its buffer, on the first EP rank."""
    buffers = []
    for group in writer.groups:
        dp_ranks = _ranks_sharing(writer, group)[0]
        buffers.append(_buffer_order(writer, group, 0, len(dp_ranks)))
    return buffers


def _is_elastic(writer: RankWriter) -> bool:
    """The elastic form has no param_groups, so it is the one to write if their settings are unknown."""
    return any(group.settings is None for group in writer.groups)


def _ranks_sharing(writer: RankWriter, group: Group) -> list[range]:
    """The DP ranks that share the group's buffer, for each EP rank that has one."""
    expert_counts = []
    if writer.experts.counts:
        for name in group.names:
            if layer := experts.layer_of(name):
                expert_counts.append(writer.experts.counts[layer])
    ep = min(writer.topology.ep, *expert_counts) if expert_counts else 1
    data_first = writer.config.get("use_data_before_expert_parallelism") is True
    return [experts.holders(writer.topology.dp, ep, ep_rank, data_first) for ep_rank in range(ep)]


def _buffer_order(writer: RankWriter, group: Group, ep_rank: int, rank_count: int) -> list[str]:
    names = writer.experts.held(trained_names(writer.checkpoint, group), writer.topology.ep, ep_rank)
    if writer.zero.form == Form.ZERO and writer.zero.round_robin:
        return order.shuffled(names, rank_count)
    return names


def _cut(writer: RankWriter, group: Group, ep_rank: int, rank_count: int) -> _Cut:
    names = _buffer_order(writer, group, ep_rank, rank_count)
    alignment_numel = 1
    if writer.zero.form == Form.ZERO and writer.zero.aligned:
        alignment_numel = _ALIGNMENT_BYTES // gcd(_ALIGNMENT_BYTES, writer.checkpoint.dtype.itemsize)
    gaps = [-prod(writer.shapes[name]) % alignment_numel for name in names[:-1]]
    gaps.append(0)  # no parameter follows the last
    return _Cut(names, gaps, order.offsets(names, writer.shapes, gaps), rank_count)


def _partitions(writer: RankWriter, buffer: Buffer, cut: _Cut, ep_rank: int) -> list[_Partition]:
    """What each of the ranks that share the buffer saves of it."""
    is_elastic = _is_elastic(writer)
    has_tensor_count = any(scalar.dtype is not None for scalar in buffer.scalars.values())
    # The elastic loader pads every tensor of an entry, a step too, unless there is nothing to pad.
    keeps_padding = is_elastic and has_tensor_count

    partitions = []
    for rank, fragments in enumerate(_fragments_by_rank(writer, cut, ep_rank)):
        padding_numel = 0 if keeps_padding else _recorded_padding(writer, cut, rank)
        saved_numel = _trimmed_numel(writer, cut.piece_numel, padding_numel)
        entry = buffer.entry(rank, saved_numel if is_elastic else None)
        partitions.append(_Partition(cut, entry, buffer.master(rank, saved_numel), padding_numel, fragments))
    return partitions


def _recorded_padding(writer: RankWriter, cut: _Cut, rank: int) -> int:
    """The elements that the release records as this rank's padding. Only recent ones get it right."""
    if writer.zero.form == Form.ZERO and writer.release.since(release.EXACT_TRIMMING):
        past_the_end = (rank + 1) * cut.piece_numel - cut.used_numel
        return min(cut.piece_numel, max(0, past_the_end))
    if rank < cut.rank_count - 1:
        return 0
    if writer.zero.form == Form.BF16 or writer.release.since(release.GROUP_PADDINGS):
        return cut.piece_numel * cut.rank_count - cut.used_numel
    return -cut.used_numel % cut.rank_count


def _trimmed_numel(writer: RankWriter, piece_numel: int, padding_numel: int) -> int:
    """The length of a piece as it is saved. BF16_Optimizer trims nothing."""
    if writer.zero.form != Form.ZERO:
        return piece_numel
    # DeepSpeed slices. A tiny group's padding is longer than a piece, and the end then counts from the back.
    end = piece_numel - padding_numel
    return len(range(piece_numel)[:end])


def _fragments_by_rank(writer: RankWriter, cut: _Cut, ep_rank: int) -> list[OrderedDict[str, Record]]:
    """Each rank's param_slice_mappings: the start and length, within its piece, of each parameter that reaches it."""
    if writer.release.since(release.FRAGMENT_MODULE):
        module = "deepspeed.utils.tensor_fragment"
    else:
        module = "deepspeed.runtime.bf16_optimizer"
    piece_numel = cut.piece_numel
    fragments: list[OrderedDict[str, Record]] = [OrderedDict() for _ in range(cut.rank_count)]
    for name, start in zip(cut.names, cut.starts):
        stop = start + prod(writer.shapes[name])
        if stop == start:
            continue
        local_name = writer.experts.local(name, writer.topology.ep, ep_rank)
        for rank in range(start // piece_numel, divide_rounding_up(stop, piece_numel)):
            piece_start = rank * piece_numel
            fragment_start = max(start, piece_start)
            fragment_stop = min(stop, piece_start + piece_numel)
            address = {"numel": fragment_stop - fragment_start, "start": fragment_start - piece_start}
            fragments[rank][local_name] = instance(module, "fragment_address", address)
    return fragments


def _tensors(writer: RankWriter, partitions: list[_Partition], step: int, dp_rank: int) -> dict[str, Any]:
    """The keys with the moments and masters, which both optimizers save alike."""
    state: dict[str, Any] = {}
    if _is_elastic(writer):
        state[BASE] = [partition.entry for partition in partitions]
        if writer.release.since(release.ELASTIC_STEP):
            state["base_optimizer_state_step"] = step
    else:
        state[BASE] = writer.torch_state_dict([[partition.entry] for partition in partitions], dp_rank)
    state[PIECES] = [partition.master for partition in partitions]
    return state


def _zero_optimizer_state(writer: RankWriter, partitions: list[_Partition], step: int, dp_rank: int) -> dict[str, Any]:
    since = writer.release.since
    saves_clip_grad = since(release.BF16_OPTIMIZER) or "clip_grad" in writer.zero.extras
    state = {
        **loss_scale.as_object(writer.optimizer.loss_scale, writer.config, writer.release),
        **writer.extras(overflow=True, clip_grad=saves_clip_grad),
        **_tensors(writer, partitions, step, dp_rank),
        "zero_stage": writer.saved_zero_stage(),
    }
    if since(release.GROUP_PADDINGS):
        state["group_paddings"] = [partition.padding_numel for partition in partitions]
    if since(release.ALIGNMENT_PADDINGS):
        state["param_alignment_paddings"] = [partition.cut.gaps for partition in partitions]
    state["partition_count"] = [partition.cut.rank_count for partition in partitions]
    state["ds_version"] = writer.release.text
    if since(release.SLICE_MAPPINGS):
        state["param_slice_mappings"] = [partition.fragments for partition in partitions]
    return state


def _bf16_optimizer_state(writer: RankWriter, partitions: list[_Partition], step: int, dp_rank: int) -> dict[str, Any]:
    since = writer.release.since
    paddings_key = "group_paddings" if since(release.GROUP_PADDINGS) else "groups_padding"
    state = {
        **writer.extras(clip_grad=True),
        **_tensors(writer, partitions, step, dp_rank),
        paddings_key: [partition.padding_numel for partition in partitions],
        "partition_count": [partition.cut.rank_count for partition in partitions],
        "ds_version": writer.release.text,
    }
    if since(release.GROUP_PADDINGS):
        state["param_slice_mappings"] = [partition.fragments for partition in partitions]
    return state
