"""Boxes and flat ranges of row-major tensors. Ranges are half-open."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import prod
from operator import mul, sub
from typing import Any, NamedTuple

Shape = tuple[int, ...]
_remembered = lru_cache(maxsize=1024)  # layer after layer and state after state, the same boxes come again


class Box(NamedTuple):
    """The elements with start[d] <= index[d] < stop[d] in every dimension d."""

    start: Shape
    stop: Shape

    @staticmethod
    @_remembered
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    @_remembered
    def shape(self) -> Shape:
        return tuple(map(sub, self.stop, self.start))

    @property
    @_remembered
    def numel(self) -> int:
        return prod(map(sub, self.stop, self.start))

    @_remembered
    def intersect(self, other: Box) -> Box | None:
        """The common elements, or None if there are none."""
        start, stop = tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(int.__lt__, start, stop)) else None

    @_remembered
    def moved(self, old_origin: Shape, new_origin: Shape) -> Box:
        """This box after the shift that takes old_origin to new_origin."""
        shift = tuple(map(sub, old_origin, new_origin))
        return Box(tuple(map(sub, self.start, shift)), tuple(map(sub, self.stop, shift)))

    def along(self, dim: int, start: int, stop: int) -> Box:
        return Box(with_dim(self.start, dim, start), with_dim(self.stop, dim, stop))

    @_remembered
    def within(self, outer: Box) -> tuple[Any, ...]:
        """The index of this box in an array that holds `outer`. Gives a view for scalars too."""
        return (..., *(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, outer.start)))


def with_dim(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


@_remembered
def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements, as torch gives them."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def offset_of(index: Shape, strides: Shape) -> int:
    return sum(map(mul, index, strides))


@_remembered
def span_of(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first to the last of a strided view."""
    return 0 if 0 in shape else 1 + offset_of(shape, strides) - sum(strides)


@_remembered
def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, strides_of(shape)))


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The flat range as at most 2 * ndim - 1 boxes, in flat order, each of them contiguous."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = prod(shape[1:])
    while start < stop:
        index, column = divmod(start, row)
        if column == 0 and stop - start >= row:
            count = (stop - start) // row
            yield Box.whole(shape).along(0, index, index + count)
            start += count * row
        else:
            end = min(row, column + stop - start)
            for inner in flat_boxes(shape[1:], column, end):
                yield Box((index, *inner.start), (index + 1, *inner.stop))
            start += end - column


def bands(boxes: Mapping[str, Box], max_numel: int, dim: int = 0) -> Iterator[dict[str, Box]]:
    """Cuts the boxes into sets of at most max_numel elements that together hold each element once.

    All boxes are cut at the same fractions. Tensors that are interleaved in a file (q, k and v) thus stay
    together, and a set is read and written as one run.
    """
    boxes = {name: box for name, box in boxes.items() if box.numel}
    numel = sum(box.numel for box in boxes.values())
    if numel <= max_numel:
        if boxes:
            yield boxes
    elif any(dim >= len(box.start) for box in boxes.values()):
        for name, box in boxes.items():
            yield from bands({name: box}, max_numel)
    else:
        rows = max(box.shape[dim] for box in boxes.values())
        row_numel = sum(box.numel // box.shape[dim] for box in boxes.values())
        step = max(1, max_numel // row_numel)
        for first in range(0, rows, step):
            last = min(rows, first + step)
            band = {
                name: box.along(dim, *(box.start[dim] + box.shape[dim] * i // rows for i in (first, last)))
                for name, box in boxes.items()
            }
            yield from bands(band, max_numel, dim + 1)
