"""Boxes and flat ranges of row-major tensors. Ranges are half-open."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import prod
from operator import add, mul, sub
from typing import Any, NamedTuple

Shape = tuple[int, ...]  # also an index or strides: one number for each dimension
_cached = lru_cache(maxsize=1024)  # layer after layer and state after state, the same boxes come again


class Box(NamedTuple):
    """The elements with start[d] <= index[d] < stop[d] in every dimension d."""

    start: Shape
    stop: Shape

    @staticmethod
    @_cached
    def whole(shape: Shape) -> Box:
        """The box of all elements of a tensor."""
        return Box((0,) * len(shape), tuple(shape))

    @property
    @_cached
    def shape(self) -> Shape:
        """Its size in each dimension."""
        return tuple(map(sub, self.stop, self.start))

    @property
    @_cached
    def numel(self) -> int:
        """How many elements it holds."""
        return prod(map(sub, self.stop, self.start))

    @_cached
    def intersect(self, other: Box) -> Box | None:
        """The common elements, or None if there are none."""
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        if all(map(int.__lt__, start, stop)):
            return Box(start, stop)
        return None

    @_cached
    def moved(self, old_origin: Shape, new_origin: Shape) -> Box:
        """This box after the shift that takes old_origin to new_origin."""
        shift = tuple(map(sub, new_origin, old_origin))
        return Box(tuple(map(add, self.start, shift)), tuple(map(add, self.stop, shift)))

    def along(self, dim: int, start: int, stop: int) -> Box:
        """This box with another range in one dimension."""
        return Box(with_dim(self.start, dim, start), with_dim(self.stop, dim, stop))

    @_cached
    def within(self, outer: Box) -> tuple[Any, ...]:
        """The index of this box in an array that holds `outer`."""
        edges = zip(self.start, self.stop, outer.start)
        slices = [slice(start - origin, stop - origin) for start, stop, origin in edges]
        return (..., *slices)  # with the ellipsis, NumPy gives a view of a scalar too


def with_dim(shape: Shape, dim: int, size: int) -> Shape:
    """The shape with another size in one dimension."""
    return (*shape[:dim], size, *shape[dim + 1 :])


@_cached
def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements, as torch gives them."""
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def offset_of(index: Shape, strides: Shape) -> int:
    """How many elements after a strided view's first the one at `index` lies."""
    return sum(map(mul, index, strides))


@_cached
def span_of(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first to the last of a strided view."""
    if 0 in shape:
        return 0
    last_index = tuple(size - 1 for size in shape)
    return offset_of(last_index, strides) + 1


@_cached
def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Whether a strided view lies in row-major order with no gaps. A dimension of size 1 may have any stride."""
    if 0 in shape:
        return True
    return all(size == 1 or stride == row_major for size, stride, row_major in zip(shape, strides, strides_of(shape)))


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The flat range as at most 2 * ndim - 1 boxes, in flat order, each of them contiguous.

    They are the end of one row, the whole rows after it, and the start of another. Parts of rows are cut likewise.
    """
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row_numel = prod(shape[1:])
    while start < stop:
        row, start_in_row = divmod(start, row_numel)
        if start_in_row == 0 and stop - start >= row_numel:
            whole_rows = (stop - start) // row_numel
            yield Box.whole(shape).along(0, row, row + whole_rows)
            start += whole_rows * row_numel
        else:
            stop_in_row = min(row_numel, start_in_row + stop - start)
            for inner in flat_boxes(shape[1:], start_in_row, stop_in_row):
                yield Box((row, *inner.start), (row + 1, *inner.stop))
            start += stop_in_row - start_in_row


def bands(boxes: Mapping[str, Box], max_numel: int, dim: int = 0) -> Iterator[dict[str, Box]]:
    """Cuts the boxes of a tensor's parts into bands of at most max_numel elements, which hold each element once.

    All boxes are cut at the same fractions. Tensors that are interleaved in a file (q, k and v) thus stay
    together, and a band is read and written as one run. Dimensions before `dim` are cut already.
    """
    boxes = {name: box for name, box in boxes.items() if box.numel}
    if not boxes:
        return
    if sum(box.numel for box in boxes.values()) <= max_numel:
        yield boxes
        return
    if any(dim >= len(box.start) for box in boxes.values()):  # they cannot be cut together any further
        for name, box in boxes.items():
            yield from bands({name: box}, max_numel)
        return
    rows = max(box.shape[dim] for box in boxes.values())
    row_numel = sum(box.numel // box.shape[dim] for box in boxes.values())
    rows_per_band = max(1, max_numel // row_numel)
    for start in range(0, rows, rows_per_band):
        stop = min(rows, start + rows_per_band)
        band = {name: _fraction(box, dim, start, stop, rows) for name, box in boxes.items()}
        yield from bands(band, max_numel, dim + 1)


def _fraction(box: Box, dim: int, start: int, stop: int, out_of: int) -> Box:
    """The box from start / out_of to stop / out_of of its size along `dim`."""
    origin = box.start[dim]
    size = box.shape[dim]
    return box.along(dim, origin + size * start // out_of, origin + size * stop // out_of)
