"""Fills the tensor data of one load. Source bytes that several of its ranges want are read once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from megatron_ext.core.dtypes import UINT8, Array
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box, flat_boxes
from megatron_ext.core.tensors import Tensor
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.slots import Shard

_SHORT_RUN_BYTES = 64 << 10  # copying so much costs less than finding its sources

Run = tuple[int, memoryview]  # (a byte of a shard, memory for the bytes from there on)


class _Want(NamedTuple):
    """A box of a logical tensor, and the array that is to hold it."""

    box: Box
    out: Array


def gather(runs_by_shard: dict[Shard, list[Run]], reader: Reader) -> None:
    """Queues all that fills the runs."""
    wants: dict[Tensor, list[_Want]] = {}
    deals = []
    for shard, runs in runs_by_shard.items():
        for neighbours in _short_neighbours(runs):
            start, memory = neighbours[0]
            if len(neighbours) > 1:
                memory = reader.scratch((sum(len(memory) for _, memory in neighbours),), UINT8).data
                deals.append(partial(_deal_out, memory, neighbours))
            for part, want in _wants(shard, start, memory):
                wants.setdefault(shard.job.value[part], []).append(want)
    for tensor, its_wants in wants.items():
        for group in _sharing_rows(its_wants):
            _gather_together(tensor, group, reader)
    for deal in deals:
        reader.then(deal, (), ())


def _short_neighbours(runs: list[Run]) -> list[list[Run]]:
    """Each run by itself, but short ones that touch together, such as a tensor's stripes on many ranks."""
    groups: list[list[Run]] = []
    short_run_stop = None
    for run in sorted(runs, key=itemgetter(0)):
        start, memory = run
        is_short = len(memory) < _SHORT_RUN_BYTES
        if is_short and start == short_run_stop:
            groups[-1].append(run)
        else:
            groups.append([run])
        short_run_stop = start + len(memory) if is_short else None
    return groups


def _deal_out(whole: memoryview, runs: Sequence[Run]) -> None:
    position = 0
    for _, memory in runs:
        memory[:] = whole[position : position + len(memory)]
        position += len(memory)


def _wants(shard: Shard, start_byte: int, memory: memoryview) -> Iterator[tuple[str, _Want]]:
    """The boxes of the value's parts that make up a run of a shard."""
    values = np.frombuffer(memory, shard.tensor.dtype)
    start = start_byte // values.itemsize
    unfilled_numel = len(values)
    for box in flat_boxes(shard.tensor.shape, start, start + len(values)):
        out = values[: box.numel].reshape(box.shape)
        values = values[box.numel :]
        for block in shard.blocks:
            # Most blocks lie in other rows, and that is quicker to see than their intersection.
            if box.start and not -block.box.shape[0] < block.origin[0] - box.start[0] < box.shape[0]:
                continue
            if piece := block.shard_box.intersect(box):
                unfilled_numel -= piece.numel
                yield block.part, _Want(piece.moved(block.origin, block.box.start), out[piece.within(box)])
    if unfilled_numel:
        raise CheckpointError(f"The blocks of a shard of shape {list(shard.tensor.shape)} do not cover it once.")


def _sharing_rows(wants: list[_Want]) -> list[list[_Want]]:
    """Groups of wants, so that those of different groups have no row in common."""
    if not wants[0].box.start:  # a scalar has no rows
        return [[want] for want in wants]
    groups: list[list[_Want]] = []
    stop_row = 0
    for want in sorted(wants, key=itemgetter(0)):
        if want.box.start[0] >= stop_row:
            groups.append([])
        groups[-1].append(want)
        stop_row = max(stop_row, want.box.stop[0])
    return groups


def _gather_together(tensor: Tensor, wants: list[_Want], reader: Reader) -> None:
    """Cuts the wants into bands of the same rows. In each band, those that make up one box are gathered as one."""
    if len(wants) == 1:
        tensor.gather(wants[0].box, wants[0].out, reader)
        return
    edges = sorted({row for box, _ in wants for row in (box.start[0], box.stop[0])})
    for top, bottom in pairwise(edges):
        band = []
        for box, out in wants:
            if box.start[0] <= top < box.stop[0]:
                band.append(_Want(box.along(0, top, bottom), out[top - box.start[0] : bottom - box.start[0]]))
        for whole, members in _joined(tensor, band):
            _gather_as_one(tensor, whole, members, reader)


def _joined(tensor: Tensor, band: list[_Want]) -> list[tuple[Box, list[_Want]]]:
    """Boxes, each with the wants that it holds."""
    joined: list[tuple[Box, list[_Want]]] = []
    for want in sorted(band, key=itemgetter(0)):
        if joined and (union := _union(tensor, joined[-1][0], want.box)):
            joined[-1] = (union, [*joined[-1][1], want])
        else:
            joined.append((want.box, [want]))
    return joined


def _union(tensor: Tensor, first: Box, second: Box) -> Box | None:
    """The box of just these two, if there is one. None too if they meet where the source's shards do."""
    if first == second:
        return first
    dims = [dim for dim, edges in enumerate(zip(*first, *second)) if edges[:2] != edges[2:]]
    if len(dims) > 1:
        return None
    (dim,) = dims
    meeting = second.start[dim]
    if meeting > first.stop[dim] or (meeting == first.stop[dim] and meeting in tensor.seams(dim)):
        return None
    return first.along(dim, first.start[dim], max(first.stop[dim], second.stop[dim]))


def _gather_as_one(tensor: Tensor, whole: Box, wants: list[_Want], reader: Reader) -> None:
    if wants[0].box == whole:
        values = wants[0].out
        wants = wants[1:]
    else:
        values = reader.scratch(whole.shape, tensor.dtype)
    tensor.gather(whole, values, reader)
    for box, out in wants:
        reader.copy(out, values[box.within(whole)])
