"""Tensors that exist only as a recipe: where their elements lie, and what to do to them.

The operations are a closed set: copy, cast, fill, weighted sum, reduce and check equal, and in block_codes.py decode
and encode. Any box of any tensor can be gathered on its own, which is what bounds memory.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType, bits
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box, Shape, flat_boxes, offset_of, span_of, strides_of
from megatron_ext.core.placement import WHOLE, Placement
from megatron_ext.core.reading import Reader
from megatron_ext.core.views import View

_LONG_RUN = 1 << 18  # elements
_NARROW_STRIPE_BYTES = 8 << 10
_SMALL_TENSOR_BYTES = 2 << 20
_FEW_STRIPES = 4
_HALVES = {FLOAT16, BFLOAT16}
_FLOAT16_WITHOUT_SIGN = 0x7FFF
_FLOAT16_INFINITY = 0x7C00

# These are made for every window and rank, so they are plain tuples, which are several times faster to make.
Ranges = Sequence[tuple[int, int]]  # (start, stop) of flat indices, with start < stop
Run = tuple[int, int, View, int]  # (start, stop, view, offset): that range of a line lies in the view from offset on
Move = tuple[Box, Shape]  # (tile, origin): the tile is filled from a source, starting at that index of the source


class Tensor(ABC):
    """A shape and a dtype, and a way to get the elements of any box."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype

    @property
    def numel(self) -> int:
        """How many elements it has."""
        return prod(self.shape)

    @abstractmethod
    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        """Asks the reader to fill `out` with the non-empty `box`. `out` holds the values after `reader.flush()`."""

    def seams(self, dim: int) -> set[int]:
        """The indices along `dim` at which one shard ends and the next begins. Windows cut there read faster."""
        return set()

    def read(self, reader: Reader, box: Box | None = None, out: Array | None = None) -> Array:
        """The elements of a box, by default of the whole tensor. They are valid at once."""
        if box is None:
            box = Box.whole(self.shape)
        if out is None:
            out = reader.scratch(box.shape, self.dtype)
        if box.numel:
            self.gather(box, out, reader)
            reader.flush()
        return out

    def sample(self, reader: Reader, ranges: Ranges) -> Array:
        """The elements of a few short ranges, end to end, for checks that are made while planning."""
        pieces = []
        for start, stop in ranges:
            for box in flat_boxes(self.shape, start, stop):
                pieces.append(self.read(reader, box).reshape(-1))
        return np.concatenate(pieces)


# One state of a parameter, by part: {"q": ..., "k": ..., "v": ...} if it is fused, and otherwise {WHOLE: ...}.
Value = Mapping[str, Tensor]


def _is_large_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.numel > _LONG_RUN


class Stored(Tensor):
    """A tensor as it was saved, with any strides."""

    __slots__ = ("view",)

    def __init__(self, view: View) -> None:
        super().__init__(view.shape, view.dtype)
        self.view = view

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        if _is_large_matrix(self) and self.view.strides[0] == 1 and not self.view.contiguous:
            reader.transposed(self, box, out, partial(self._gather_columns, reader))
            return
        view = self.view
        offset = view.offset + offset_of(box.start, view.strides)
        reader.request(View(view.storage, view.dtype, offset, box.shape, view.strides), out)

    def _gather_columns(self, reader: Reader, box: Box, out: Array) -> None:
        view = self.view
        offset = view.offset + offset_of(box.start, view.strides)
        reader.request(View(view.storage, view.dtype, offset, box.shape[::-1], view.strides[::-1]), out.T)

    def sample(self, reader: Reader, ranges: Ranges) -> Array:
        if not self.view.contiguous:
            return super().sample(reader, ranges)
        return reader.peek([(self.view, start, stop - start) for start, stop in ranges], self.dtype)


class Line(Protocol):
    """A flat buffer that is spread over several saved tensors."""

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        """Cuts a range of the buffer where it passes from one saved tensor to the next."""


class Chain:
    """A line of contiguous tensors end to end: the partitions of a ZeRO stage 1 or 2 group."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views = views
        self.starts = [0, *accumulate(view.numel for view in views)]

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        """Cuts a range where one partition ends."""
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            run_stop = min(stop, self.starts[index + 1])
            yield start, run_stop, self.views[index], start - self.starts[index]
            start = run_stop


class Stripes:
    """A line of `width` elements at `offset` of each view in turn: one ZeRO stage 3 parameter."""

    __slots__ = ("offset", "views", "width")

    def __init__(self, views: Sequence[View], offset: int, width: int) -> None:
        self.views = views
        self.offset = offset
        self.width = width

    def runs(self, start: int, stop: int) -> Iterator[Run]:
        """Cuts a range where one rank's stripe ends."""
        while start < stop:
            index, offset_in_stripe = divmod(start, self.width)
            run_stop = min(stop, start + self.width - offset_in_stripe)
            yield start, run_stop, self.views[index], self.offset + offset_in_stripe
            start = run_stop


class Flat(Tensor):
    """A row-major tensor that starts at `offset` of a line. Describes sources and targets alike."""

    __slots__ = ("line", "offset")

    def __init__(self, shape: Shape, dtype: DType, line: Line, offset: int = 0) -> None:
        super().__init__(shape, dtype)
        self.line = line
        self.offset = offset

    def seams(self, dim: int) -> set[int]:
        """The rows at which it passes from one storage to the next, unless its runs are too short for that to pay.

        A row that two storages share has a seam on either side.
        """
        if dim != 0 or (isinstance(self.line, Stripes) and self.line.width < _LONG_RUN):
            return set()
        runs = list(self.line.runs(self.offset, self.offset + self.numel))
        if len(runs) * _LONG_RUN > self.numel:
            return set()
        row_numel = prod(self.shape[1:])
        seams = set()
        for start, _, _, _ in runs:
            row, start_in_row = divmod(start - self.offset, row_numel)
            seams.add(row)
            if start_in_row:
                seams.add(row + 1)
        return seams

    def pieces(self, box: Box) -> Iterator[tuple[Box, View]]:
        """The non-empty box, cut where it passes from one storage to the next, and where each piece lies."""
        strides = strides_of(self.shape)
        first = self.offset + offset_of(box.start, strides)
        runs = list(self.line.runs(first, first + span_of(box.shape, strides)))
        for start, stop, view, offset_in_view in runs:
            # Where the tensor's first element would lie, if this storage held all of it.
            base = view.offset + offset_in_view - (start - self.offset)
            if len(runs) == 1:
                yield box, View(view.storage, self.dtype, base + offset_of(box.start, strides), box.shape, strides)
                return
            for stored in flat_boxes(self.shape, start - self.offset, stop - self.offset):
                if piece := box.intersect(stored):
                    offset = base + offset_of(piece.start, strides)
                    yield piece, View(view.storage, self.dtype, offset, piece.shape, strides)

    def _narrow_stripes(self) -> Stripes | None:
        """Its line, if that is so many short runs that it is quicker to read all of them than to cut a box up."""
        line = self.line
        if not isinstance(line, Stripes) or self.numel <= _FEW_STRIPES * line.width:
            return None
        stripe_bytes = line.width * self.dtype.itemsize
        if stripe_bytes > _NARROW_STRIPE_BYTES or stripe_bytes * len(line.views) > _SMALL_TENSOR_BYTES:
            return None
        return line

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        if stripes := self._narrow_stripes():
            in_line = reader.stripes(stripes.views, stripes.offset, stripes.width).reshape(-1)
            whole = in_line[self.offset : self.offset + self.numel].reshape(self.shape)
            np.copyto(bits(out), bits(whole)[box.within(Box.whole(self.shape))])
            return
        for piece, view in self.pieces(box):
            if piece is box:
                reader.request(view, out)
            else:
                reader.request(view, out[piece.within(box)])

    def sample(self, reader: Reader, ranges: Ranges) -> Array:
        wanted = []
        for start, stop in ranges:
            for run_start, run_stop, view, offset in self.line.runs(self.offset + start, self.offset + stop):
                wanted.append((view, offset, run_stop - run_start))
        return reader.peek(wanted, self.dtype)


def seams_through(tensor: Tensor, moves: Iterable[Move], dim: int) -> Iterator[int]:
    """Where each tile of the moves begins, and where the tensor's own seams fall inside it."""
    source_seams = tensor.seams(dim)
    for tile, origin in moves:
        start = tile.start[dim]
        yield start
        for seam in source_seams:
            moved_seam = start + seam - origin[dim]
            if start < moved_seam < tile.stop[dim]:
                yield moved_seam


class Mosaic(Tensor):
    """Boxes of other tensors, side by side. Each gather checks that they give as many elements as its box has."""

    __slots__ = ("sources",)

    def __init__(self, shape: Shape, dtype: DType, sources: Sequence[tuple[Tensor, Sequence[Move]]]) -> None:
        super().__init__(shape, dtype)
        self.sources = sources

    def seams(self, dim: int) -> set[int]:
        seams: set[int] = set()
        for source, moves in self.sources:
            seams.update(seams_through(source, moves, dim))
        return seams

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        has_rows = len(box.start) > 0  # a scalar has none
        covered_numel = 0
        for source, moves in self.sources:
            for tile, origin in moves:
                # Most tiles lie in other rows, and that is quicker to see than their intersection.
                if has_rows and (tile.start[0] >= box.stop[0] or tile.stop[0] <= box.start[0]):
                    continue
                if piece := tile.intersect(box):
                    source.gather(piece.moved(tile.start, origin), out[piece.within(box)], reader)
                    covered_numel += piece.numel
        if covered_numel != box.numel:
            raise CheckpointError(f"The shards of a tensor of shape {list(self.shape)} do not cover it once.")


class Stretch(NamedTuple):
    """A flat range of one tensor, and its place in another."""

    start: int  # in the other
    stop: int
    source: Tensor
    source_start: int


class EndToEnd(Tensor):
    """Flat ranges of other tensors, in order and without overlap, in one flat tensor. It is zero between them."""

    __slots__ = ("stretches",)

    def __init__(self, numel: int, dtype: DType, stretches: Sequence[Stretch]) -> None:
        super().__init__((numel,), dtype)
        self.stretches = stretches

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        (box_start,), (box_stop,) = box
        first = bisect_right(self.stretches, box_start, key=lambda stretch: stretch.stop)
        position = box_start
        for index in range(first, len(self.stretches)):
            stretch = self.stretches[index]
            if stretch.start >= box_stop:
                break
            start = max(box_start, stretch.start)
            out[position - box_start : start - box_start] = 0
            position = start
            shift = stretch.source_start - stretch.start
            for piece in flat_boxes(stretch.source.shape, start + shift, min(box_stop, stretch.stop) + shift):
                piece_out = out[position - box_start :][: piece.numel]
                stretch.source.gather(piece, piece_out.reshape(piece.shape), reader)
                position += piece.numel
        out[position - box_start :] = 0


class Zeros(Tensor):
    """Zeros, as for padding or for moments that start anew."""

    __slots__ = ()

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        reader.then(lambda zeros: zeros.fill(0), (bits(out),), ())


class InMemory(Tensor):
    """An array that is at hand already."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = self.array[box.within(Box.whole(self.shape))]


class Transposed(Tensor):
    """Another tensor with its dimensions reversed."""

    __slots__ = ("source",)

    def __init__(self, source: Tensor) -> None:
        super().__init__(source.shape[::-1], source.dtype)
        self.source = source

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        if _is_large_matrix(self):
            reader.transposed(self, box, out, partial(self._gather_columns, reader))
        else:
            self._gather_columns(reader, box, out)

    def _gather_columns(self, reader: Reader, box: Box, out: Array) -> None:
        self.source.gather(Box(box.start[::-1], box.stop[::-1]), out.T, reader)


class Cast(Tensor):
    """Another tensor in another dtype, rounded to nearest even as torch does.

    If it has a `label`, a finite value that overflows float16 is refused, in a message that names it by that label.
    """

    __slots__ = ("label", "source")

    def __init__(self, source: Tensor, dtype: DType, label: str = "") -> None:
        super().__init__(source.shape, dtype)
        self.source = source
        self.label = label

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
        if {values.dtype, out.dtype} == _HALVES:  # these two have no direct cast
            values = values.astype(FLOAT32)
        with np.errstate(all="ignore"):
            np.copyto(out, values, casting="unsafe")
            if self.label and self.dtype == np.float16 and _overflowed(out, values):
                raise CheckpointError(f"{self.label} has values too large for float16. Use bfloat16 or float32.")


def _overflowed(halves: Array, values: Array) -> bool:
    """Whether a finite value became infinite in float16. The bits are tested first, which is faster than isinf."""
    if not ((bits(halves) & _FLOAT16_WITHOUT_SIGN) == _FLOAT16_INFINITY).any():
        return False
    return bool(np.isfinite(values[np.isinf(halves)]).any())


class Reduced(Tensor):
    """The copies added up in order, then divided. A mean leaves elements on which all agree untouched."""

    __slots__ = ("copies", "divisor")

    def __init__(self, copies: Sequence[Tensor], divisor: int = 1) -> None:
        super().__init__(copies[0].shape, copies[0].dtype)
        self.copies = copies
        self.divisor = divisor

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        first = self.copies[0].read(reader, box)
        np.copyto(bits(out), bits(first))
        total = first.astype(np.float64 if self.dtype.itemsize > 4 else FLOAT32)
        is_mean = self.divisor == len(self.copies)
        changed = np.full(box.shape, not is_mean)
        other = reader.scratch(box.shape, self.dtype)
        with np.errstate(all="ignore"):
            for copy in self.copies[1:]:
                copy.read(reader, box, other)
                total += other.astype(total.dtype)
                changed |= bits(other) != bits(first)
            np.copyto(out, total / total.dtype.type(self.divisor), casting="unsafe", where=changed)


class WeightedSum(Tensor):
    """Each tensor times its weight, added up in float64 and rounded once."""

    __slots__ = ("terms",)

    def __init__(self, terms: Sequence[tuple[float, Tensor]], dtype: DType | None = None) -> None:
        _, first = terms[0]
        super().__init__(first.shape, first.dtype if dtype is None else dtype)
        self.terms = terms

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        arrays = {dtype: reader.scratch(box.shape, dtype) for dtype in {tensor.dtype for _, tensor in self.terms}}
        total = np.full(box.shape, -0.0)  # adding anything to that gives the same, be it either zero
        with np.errstate(all="ignore"):
            for weight, tensor in self.terms:
                product = tensor.read(reader, box, arrays[tensor.dtype]).astype(np.float64)
                product *= weight
                total += product
            np.copyto(out, total, casting="unsafe")


class Same(Tensor):
    """Copies that must be equal bit for bit. `complaint` is raised if they are not."""

    __slots__ = ("complaint", "copies")

    def __init__(self, copies: Sequence[Tensor], complaint: str) -> None:
        super().__init__(copies[0].shape, copies[0].dtype)
        self.copies = copies
        self.complaint = complaint

    def seams(self, dim: int) -> set[int]:
        return self.copies[0].seams(dim)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        def check(first_bits: Array, other_bits: Array) -> None:
            if not np.array_equal(first_bits, other_bits):
                reader.check_touched()  # damage is the better explanation, if there is any
                raise CheckpointError(self.complaint)

        self.copies[0].gather(box, out, reader)
        other = reader.scratch(box.shape, self.dtype)
        for index, copy in enumerate(self.copies[1:]):
            if index > 0:
                reader.flush()  # before `other` is filled again
            copy.gather(box, other, reader)
            reader.then(check, (), (bits(out), bits(other)))


class CheckedMaster(Tensor):
    """A master, unchanged. Reading it raises `complaint` unless it rounds to its weight. Any two NaNs match."""

    __slots__ = ("complaint", "master", "weight")

    def __init__(self, master: Tensor, weight: Tensor, complaint: str) -> None:
        super().__init__(master.shape, master.dtype)
        self.master, self.weight, self.complaint = master, weight, complaint

    def seams(self, dim: int) -> set[int]:
        return self.master.seams(dim)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        self.master.gather(box, out, reader)
        weights = reader.scratch(box.shape, self.weight.dtype)
        self.weight.gather(box, weights, reader)
        rounded = reader.scratch(box.shape, self.weight.dtype)
        reader.then(partial(self._check, reader), (rounded,), (out, weights))

    def _check(self, reader: Reader, rounded: Array, masters: Array, weights: Array) -> None:
        with np.errstate(all="ignore"):
            np.copyto(rounded, masters, casting="unsafe")
            differ = bits(rounded) != bits(weights)
            if not differ.any():
                return
            both_nan = np.isnan(rounded[differ]) & np.isnan(weights[differ])
        if not both_nan.all():
            reader.check_touched()  # damage is the better explanation, if there is any
            raise CheckpointError(self.complaint)


def held(view: View) -> Tensor:
    """The tensor in a view, be it a saved one or a small new one."""
    if view.storage.content is None:
        return Stored(view)
    return InMemory(np.frombuffer(view.storage.content, view.dtype).reshape(view.shape))


def cast(tensor: Tensor, dtype: DType, label: str = "") -> Tensor:
    """The tensor in this dtype. See `Cast` for the label."""
    if tensor.dtype == dtype:
        return tensor
    return Cast(tensor, dtype, label)


def with_rows(tensor: Tensor, rows: int, rest: Tensor | None = None) -> Tensor:
    """The tensor cut or grown to this many rows. New rows are zero, or come from `rest`, which has the new shape."""
    if tensor.shape[0] == rows:
        return tensor
    shape = (rows, *tensor.shape[1:])
    if rest is None:
        rest = Zeros(shape, tensor.dtype)
    kept_rows = min(rows, tensor.shape[0])
    kept = Box.whole(shape).along(0, 0, kept_rows)
    added = Box.whole(shape).along(0, kept_rows, rows)
    return Mosaic(shape, tensor.dtype, [(tensor, [(kept, kept.start)]), (rest, [(added, added.start)])])


@lru_cache(maxsize=4096)
def _moves_into(part: str, placement: Placement, rank: int, tp: int) -> tuple[Move, ...]:
    """What one rank's shard gives to a logical part."""
    return tuple((block.box, block.origin) for block in placement.blocks(rank, tp) if block.part == part)


class Merged(dict[str, Tensor]):
    """A value that remembers the TP shards that it was merged from, for transforms that work shard by shard."""

    __slots__ = ("placement", "shards")
    placement: Placement
    shards: Sequence[Tensor]


def merge(placement: Placement, shards: Sequence[Tensor]) -> Value:
    """The logical parts, from one shard per rank. Of a replicated tensor, pass one copy."""
    tp = len(shards)
    value = Merged()
    value.placement = placement
    value.shards = shards
    if tp == 1 and placement.parts == {WHOLE: shards[0].shape}:
        value[WHOLE] = shards[0]
        return value
    for part, shape in placement.parts.items():
        sources = [(shard, _moves_into(part, placement, rank, tp)) for rank, shard in enumerate(shards)]
        value[part] = Mosaic(shape, shards[0].dtype, sources)
    return value


def shard(value: Value, placement: Placement, rank: int = 0, tp: int = 1) -> Tensor:
    """One rank's tensor, from the logical parts. By default, the parameter of an unsharded model."""
    blocks = placement.blocks(rank, tp)
    sources = [(value[block.part], [(block.shard_box, block.box.start)]) for block in blocks]
    return Mosaic(placement.shard_shape(rank, tp), value[blocks[0].part].dtype, sources)
