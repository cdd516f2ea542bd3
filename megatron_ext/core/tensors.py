"""Tensors that exist only as a recipe: where their elements lie, and what to do to them.

The operations are a closed set: copy, cast, fill, weighted sum, reduce and check equal. Any box of any tensor can be
gathered on its own, which is what bounds memory.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Protocol

import numpy as np

from megatron_ext.core.dtypes import FLOAT32, Array, DType, bits
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box, Shape, flat_boxes, offset_of, span_of, strides_of
from megatron_ext.core.placement import WHOLE, Block, Placement
from megatron_ext.core.reading import Reader
from megatron_ext.core.views import View

_LONG_RUN = 1 << 18  # elements
Ranges = Sequence[tuple[int, int]]  # non-empty, of flat indices


class Tensor(ABC):
    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @abstractmethod
    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        """Fills `out` with the non-empty `box`, now or by the reader's agenda. It is valid after a flush."""

    def seams(self, dim: int) -> set[int]:
        """The indices at which one shard ends and the next begins. Only speed depends on them."""
        return set()

    def read(self, reader: Reader, box: Box | None = None, out: Array | None = None) -> Array:
        box = Box.whole(self.shape) if box is None else box
        out = reader.scratch(box.shape, self.dtype) if out is None else out
        if box.numel:
            self.gather(box, out, reader)
            reader.flush()
        return out

    def sample(self, reader: Reader, ranges: Ranges) -> Array:
        """The elements of the ranges, end to end."""
        boxes = (box for start, stop in ranges for box in flat_boxes(self.shape, start, stop))
        return np.concatenate([self.read(reader, box).reshape(-1) for box in boxes])


Value = Mapping[str, Tensor]  # the parts of a parameter in one state


class Stored(Tensor):
    """A tensor as it was saved, with any strides."""

    __slots__ = ("view",)

    def __init__(self, view: View) -> None:
        super().__init__(view.shape, view.dtype)
        self.view = view

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        view = self.view
        offset = view.offset + offset_of(box.start, view.strides)
        reader.request(View(view.storage, view.dtype, offset, box.shape, view.strides), out)

    def sample(self, reader: Reader, ranges: Ranges) -> Array:
        if not self.view.contiguous:
            return super().sample(reader, ranges)
        return reader.peek([(self.view, start, stop - start) for start, stop in ranges], self.dtype)


class Line(Protocol):
    """A flat buffer that is spread over several saved tensors."""

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, View, int]]:
        """(start, stop, view, offset in the view) for each contiguous run of the range."""


class Chain:
    """Contiguous tensors end to end: the partitions of a ZeRO stage 1 or 2 group."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views = views
        self.starts = [0, *accumulate(view.numel for view in views)]

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, View, int]]:
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            end = min(stop, self.starts[index + 1])
            yield start, end, self.views[index], start - self.starts[index]
            start = end


class Stripes:
    """`width` elements at `offset` of each view in turn: one ZeRO stage 3 parameter."""

    __slots__ = ("offset", "views", "width")

    def __init__(self, views: Sequence[View], offset: int, width: int) -> None:
        self.views, self.offset, self.width = views, offset, width

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, View, int]]:
        while start < stop:
            index, inside = divmod(start, self.width)
            end = min(stop, start + self.width - inside)
            yield start, end, self.views[index], self.offset + inside
            start = end


class Flat(Tensor):
    """A row-major tensor that starts at `offset` of a line. Describes sources and targets alike."""

    __slots__ = ("line", "offset")

    def __init__(self, shape: Shape, dtype: DType, line: Line, offset: int = 0) -> None:
        super().__init__(shape, dtype)
        self.line, self.offset = line, offset

    def seams(self, dim: int) -> set[int]:
        """Between storages that hold much of it each. A row that two of them share stands alone."""
        starts = [] if dim else [run[0] - self.offset for run in self.line.runs(self.offset, self.offset + self.numel)]
        if len(starts) * _LONG_RUN > self.numel:
            return set()
        row = prod(self.shape[1:])
        return {edge for start in starts for edge in (start // row, -(-start // row))}

    def pieces(self, box: Box) -> Iterator[tuple[Box, View]]:
        """The non-empty box, cut where it passes from one storage to the next."""
        strides = strides_of(self.shape)
        first = self.offset + offset_of(box.start, strides)
        runs = list(self.line.runs(first, first + span_of(box.shape, strides)))
        for start, stop, view, inside in runs:
            base = view.offset + inside - (start - self.offset)
            held = flat_boxes(self.shape, start - self.offset, stop - self.offset)
            for piece in [box] if len(runs) == 1 else filter(None, map(box.intersect, held)):
                offset = base + offset_of(piece.start, strides)
                yield piece, View(view.storage, self.dtype, offset, piece.shape, strides)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        for piece, view in self.pieces(box):
            reader.request(view, out if piece is box else out[piece.within(box)])

    def sample(self, reader: Reader, ranges: Ranges) -> Array:
        runs = (run for start, stop in ranges for run in self.line.runs(self.offset + start, self.offset + stop))
        return reader.peek([(view, inside, stop - start) for start, stop, view, inside in runs], self.dtype)


Move = tuple[Box, Shape]  # fills the box from the source, starting at this index of it


def seams_through(tensor: Tensor, moves: Iterable[Move], dim: int) -> Iterator[int]:
    """Where each box of the moves begins, and where the tensor's own seams fall inside it."""
    own = tensor.seams(dim)
    for box, origin in moves:
        start, stop = box.start[dim], box.stop[dim]
        yield start
        yield from (at for seam in own if start < (at := start + seam - origin[dim]) < stop)


class Mosaic(Tensor):
    """Boxes of other tensors, side by side. Each gather proves that they fill its box."""

    __slots__ = ("sources",)

    def __init__(self, shape: Shape, dtype: DType, sources: Sequence[tuple[Tensor, Sequence[Move]]]) -> None:
        super().__init__(shape, dtype)
        self.sources = sources

    def seams(self, dim: int) -> set[int]:
        return {seam for source, moves in self.sources for seam in seams_through(source, moves, dim)}

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        covered = 0
        for source, moves in self.sources:
            for tile, origin in moves:
                if box.start and not (tile.start[0] < box.stop[0] and box.start[0] < tile.stop[0]):
                    continue
                if piece := tile.intersect(box):
                    source.gather(piece.moved(tile.start, origin), out[piece.within(box)], reader)
                    covered += piece.numel
        if covered != box.numel:
            raise CheckpointError(f"The shards of a tensor of shape {list(self.shape)} do not cover it once.")


class Zeros(Tensor):
    __slots__ = ()

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        reader.then(lambda zeros: zeros.fill(0), (bits(out),), ())


class InMemory(Tensor):
    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = self.array[box.within(Box.whole(self.shape))]


class Transposed(Tensor):
    __slots__ = ("source",)

    def __init__(self, source: Tensor) -> None:
        super().__init__(source.shape[::-1], source.dtype)
        self.source = source

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        self.source.gather(Box(box.start[::-1], box.stop[::-1]), out.T, reader)


class Cast(Tensor):
    """Rounds to nearest even, as torch does. With a label, a finite value may not become infinite."""

    __slots__ = ("label", "source")

    def __init__(self, source: Tensor, dtype: DType, label: str = "") -> None:
        super().__init__(source.shape, dtype)
        self.source, self.label = source, label

    def seams(self, dim: int) -> set[int]:
        return self.source.seams(dim)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        values = reader.scratch(box.shape, self.source.dtype)
        self.source.gather(box, values, reader)
        reader.then(self._convert, (out,), (values,))

    def sample(self, reader: Reader, ranges: Ranges) -> Array:
        values = self.source.sample(reader, ranges)
        out = np.empty(len(values), self.dtype)
        self._convert(out, values)
        return out

    def _convert(self, out: Array, values: Array) -> None:
        if values.itemsize == out.itemsize:  # float16 and bfloat16 have no direct cast
            values = values.astype(FLOAT32)
        with np.errstate(all="ignore"):
            np.copyto(out, values, casting="unsafe")
            narrow = self.label and self.dtype == np.float16
            if narrow and ((bits(out) & 0x7FFF) == 0x7C00).any() and np.isfinite(values[np.isinf(out)]).any():
                raise CheckpointError(f"{self.label} has values too large for float16. Use bfloat16 or float32.")


class Reduced(Tensor):
    """The copies added up in order, then divided. A mean leaves elements on which all agree untouched."""

    __slots__ = ("copies", "divisor")

    def __init__(self, copies: Sequence[Tensor], divisor: int = 1) -> None:
        super().__init__(copies[0].shape, copies[0].dtype)
        self.copies, self.divisor = copies, divisor

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        first = self.copies[0].read(reader, box)
        np.copyto(bits(out), bits(first))
        total = first.astype(np.float64 if self.dtype.itemsize > 4 else FLOAT32)
        changed = np.full(box.shape, self.divisor != len(self.copies))
        other = reader.scratch(box.shape, self.dtype)
        with np.errstate(all="ignore"):
            for copy in self.copies[1:]:
                total += copy.read(reader, box, other).astype(total.dtype)
                changed |= bits(other) != bits(first)
            np.copyto(out, total / total.dtype.type(self.divisor), casting="unsafe", where=changed)


class WeightedSum(Tensor):
    """Each tensor times its weight, added up in float64 and rounded once."""

    __slots__ = ("terms",)

    def __init__(self, terms: Sequence[tuple[float, Tensor]]) -> None:
        super().__init__(terms[0][1].shape, terms[0][1].dtype)
        self.terms = terms

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        with np.errstate(all="ignore"):
            products = [tensor.read(reader, box).astype(np.float64) * weight for weight, tensor in self.terms]
            np.copyto(out, sum(products[1:], products[0]), casting="unsafe")


class Same(Tensor):
    """Copies that must be equal bit for bit. `complaint` is raised if they are not."""

    __slots__ = ("complaint", "copies")

    def __init__(self, copies: Sequence[Tensor], complaint: str) -> None:
        super().__init__(copies[0].shape, copies[0].dtype)
        self.copies, self.complaint = copies, complaint

    def seams(self, dim: int) -> set[int]:
        return self.copies[0].seams(dim)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        def check(a: Array, b: Array) -> None:
            if not np.array_equal(a, b):
                reader.check_touched()  # damage is the better explanation, if there is any
                raise CheckpointError(self.complaint)

        self.copies[0].gather(box, out, reader)
        other = reader.scratch(box.shape, self.dtype)
        for index, copy in enumerate(self.copies[1:]):
            if index:
                reader.flush()  # before `other` is filled again
            copy.gather(box, other, reader)
            reader.then(check, (), (bits(out), bits(other)))


class Rounding(Tensor):
    """A master that must round to its weight. `complaint` is raised if it does not; NaN stands for any NaN."""

    __slots__ = ("complaint", "master", "weight")

    def __init__(self, master: Tensor, weight: Tensor, complaint: str) -> None:
        super().__init__(master.shape, master.dtype)
        self.master, self.weight, self.complaint = master, weight, complaint

    def seams(self, dim: int) -> set[int]:
        return self.master.seams(dim)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        def check(rounded: Array, masters: Array, weights: Array) -> None:
            with np.errstate(all="ignore"):
                np.copyto(rounded, masters, casting="unsafe")
                differ = bits(rounded) != bits(weights)
                if differ.any() and not (np.isnan(rounded[differ]) & np.isnan(weights[differ])).all():
                    reader.check_touched()  # damage is the better explanation, if there is any
                    raise CheckpointError(self.complaint)

        self.master.gather(box, out, reader)
        weights = reader.scratch(box.shape, self.weight.dtype)
        self.weight.gather(box, weights, reader)
        reader.then(check, (reader.scratch(box.shape, self.weight.dtype),), (out, weights))


def cast(tensor: Tensor, dtype: DType, label: str = "") -> Tensor:
    return tensor if tensor.dtype == dtype else Cast(tensor, dtype, label)


def with_rows(tensor: Tensor, rows: int, rest: Tensor | None = None) -> Tensor:
    """Cut to this many rows, or filled up with the later rows of `rest`, or with zeros."""
    if tensor.shape[0] == rows:
        return tensor
    shape = (rows, *tensor.shape[1:])
    whole, kept = Box.whole(shape), min(rows, tensor.shape[0])
    head, tail = whole.along(0, 0, kept), whole.along(0, kept, rows)
    sources = [(tensor, [(head, head.start)]), (rest or Zeros(shape, tensor.dtype), [(tail, tail.start)])]
    return Mosaic(shape, tensor.dtype, sources)


@lru_cache(maxsize=4096)
def _moves_into(part: str, placement: Placement, rank: int, tp: int) -> tuple[Move, ...]:
    return tuple((block.box, block.origin) for block in placement.blocks(rank, tp) if block.part == part)


class Merged(dict[str, Tensor]):
    """Parts that come straight from these shards."""

    __slots__ = ("placement", "shards")
    placement: Placement
    shards: Sequence[Tensor]


def merge(placement: Placement, shards: Sequence[Tensor]) -> Value:
    """The logical parts, from one shard per rank. Of a replicated tensor, pass one copy."""
    tp, value = len(shards), Merged()
    value.placement, value.shards = placement, shards
    if tp == 1 and placement.parts == {WHOLE: shards[0].shape}:
        value[WHOLE] = shards[0]
        return value
    for part, shape in placement.parts.items():
        sources = [(shard, _moves_into(part, placement, rank, tp)) for rank, shard in enumerate(shards)]
        value[part] = Mosaic(shape, shards[0].dtype, sources)
    return value


def assemble(value: Value, blocks: Sequence[Block], shape: Shape) -> Tensor:
    """The shard that these blocks of the logical parts make up."""
    sources = [(value[block.part], [(block.shard_box, block.box.start)]) for block in blocks]
    return Mosaic(shape, sources[0][0].dtype, sources)


def shard(value: Value, placement: Placement, rank: int = 0, tp: int = 1) -> Tensor:
    """One rank's tensor. By default, the parameter of an unsharded model."""
    return assemble(value, placement.blocks(rank, tp), placement.shard_shape(rank, tp))
