"""The tensors that a DCP entry stacks along its first axes. Each knows its own chunks, of which there are few."""

from __future__ import annotations

from collections import defaultdict
from itertools import product

import numpy as np

from megatron_ext.containers.dcp.read import Folder
from megatron_ext.core import limits
from megatron_ext.core.dtypes import Array
from megatron_ext.core.errors import MalformedError, over_limit
from megatron_ext.core.geometry import Box, Shape, offset_of, span_of, strides_of
from megatron_ext.core.reading import Reader
from megatron_ext.core.tensors import Chain, Flat, Stored, Tensor
from megatron_ext.core.views import View

_FEW_CHUNKS = 8


class Member(Tensor):
    """The tensor at one position."""

    __slots__ = ("_folder", "_key", "_numbers", "_position")

    def __init__(self, folder: Folder, key: str, position: Shape, numbers: list[int]) -> None:
        entry = folder.index.tensors[key]
        super().__init__(entry.shape[len(position) :], entry.dtype)
        self._folder = folder
        self._key = key
        self._position = position
        self._numbers = np.array(numbers)

    def seams(self, dim: int) -> set[int]:
        return set(self._folder.index.tensors[self._key].starts[self._numbers, len(self._position) + dim].tolist())

    def pieces(self, box: Box, reader: Reader) -> list[tuple[Box, View]]:
        """Its share of each chunk that reaches into the box, and where that lies."""
        entry = self._folder.index.tensors[self._key]
        axes = len(self._position)
        numbers = self._numbers
        starts = entry.starts[numbers]
        stops = starts + entry.sizes[numbers]
        if len(numbers) > _FEW_CHUNKS:
            reaches_in = ((starts[:, axes:] < box.stop) & (stops[:, axes:] > box.start)).all(axis=1)
            numbers, starts, stops = numbers[reaches_in], starts[reaches_in], stops[reaches_in]

        pieces = []
        for number, start, stop in zip(numbers.tolist(), starts.tolist(), stops.tolist()):
            share = Box(tuple(start[axes:]), tuple(stop[axes:]))
            if share.intersect(box):
                view = self._folder.chunk(self._key, number, reader)
                in_chunk = tuple(index - first for index, first in zip(self._position, start))
                offset = view.offset + offset_of(in_chunk, view.strides)
                pieces.append((share, View(view.storage, view.dtype, offset, share.shape, view.strides[axes:])))
        return pieces

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        for share, view in self.pieces(box, reader):
            piece = share.intersect(box)
            assert piece is not None
            Stored(view).gather(piece.moved(share.start, (0,) * len(self.shape)), out[piece.within(box)], reader)

    def run(self, shape: Shape, offset: int = 0) -> Tensor:
        """The row-major tensor of this shape that starts at `offset` of a flat member."""
        return _Run(self, shape, offset)


class _Run(Tensor):
    __slots__ = ("_flat", "_offset")

    def __init__(self, flat: Member, shape: Shape, offset: int) -> None:
        super().__init__(shape, flat.dtype)
        self._flat = flat
        self._offset = offset

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        strides = strides_of(self.shape)
        first = self._offset + offset_of(box.start, strides)
        pieces = self._flat.pieces(Box((first,), (first + span_of(box.shape, strides),)), reader)
        pieces.sort(key=lambda piece: piece[0])
        if not all(view.contiguous for _, view in pieces):
            raise MalformedError("a chunk of a flat tensor has gaps")
        line_start = pieces[0][0].start[0]
        Flat(self.shape, self.dtype, Chain([view for _, view in pieces]), self._offset - line_start).gather(
            box, out, reader
        )


def unstacked(folder: Folder, key: str, axes: int) -> dict[Shape, Member]:
    """The tensors along the first `axes` axes of an entry, by their positions, in order."""
    entry = folder.index.tensors[key]
    if len(entry.shape) < axes:
        raise MalformedError(f"{key} has the shape {list(entry.shape)}, which is no stack")
    if entry.sizes[:, :axes].prod(axis=1, dtype=np.float64).sum() > limits.STACKED_PIECES:
        raise over_limit(f"the stack {key}", f"{limits.STACKED_PIECES:,} pieces")

    numbers: dict[Shape, list[int]] = defaultdict(list)
    starts = entry.starts[:, :axes]
    for number, (start, stop) in enumerate(zip(starts.tolist(), (starts + entry.sizes[:, :axes]).tolist())):
        for position in product(*map(range, start, stop)):
            numbers[position].append(number)
    return {position: Member(folder, key, position, numbers[position]) for position in sorted(numbers)}
