"""Reads tensors in bounded pieces to compare them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_ext.core.dtypes import Array, bits, is_float
from megatron_ext.core.geometry import Box, bands
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.tensors import Ranges, Stored, Tensor
from megatron_ext.core.views import View
from megatron_ext.engine.reader import Reader

WINDOW = 1 << 18  # elements


def windows(box: Box) -> Iterator[Box]:
    return (band[WHOLE] for band in bands({WHOLE: box}, WINDOW))


def _samples(total: int, numel: int, starts: Iterable[int]) -> Iterator[Ranges]:
    """In sets that fit a window."""
    ranges: list[tuple[int, int]] = []
    position = held = 0
    for start in sorted({0, *starts, max(0, total - numel)}):
        start, position = max(start, position), min(total, start + numel)
        for first in range(start, position, WINDOW):
            count = min(WINDOW, position - first)
            if held + count > WINDOW:
                yield ranges
                ranges, held = [], 0
            ranges.append((first, first + count))
            held += count
    if ranges:
        yield ranges


@dataclass
class Gap:
    """How far apart two tensors are."""

    count: int = 0  # elements whose bits differ; NaNs count as equal
    largest: float = 0.0

    def add(self, a: Array, b: Array) -> None:
        differ = bits(a) != bits(b)
        if not np.count_nonzero(differ):
            return
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            x, y = a[differ].astype(wide), b[differ].astype(wide)
            real = ~(np.isnan(x) & np.isnan(y)) if is_float(a.dtype) else np.ones(x.shape, bool)
            distance = np.nan_to_num(np.abs(x - y)[real], nan=np.inf, posinf=np.inf)
        self.count += len(distance)
        self.largest = max(self.largest, float(distance.max(initial=0)))


def gap(tensors: Sequence[Tensor], boxes: Iterable[Box], reader: Reader) -> Gap:
    """Between the first tensor and the others, which have its dtype."""
    found = Gap()
    for box in boxes:
        reader.recycle()
        first, other = (reader.scratch(box.shape, tensors[0].dtype) for _ in range(2))
        tensors[0].gather(box, first, reader)
        for tensor in tensors[1:]:
            found.add(first, tensor.read(reader, box, other))
    return found


def sampled_gap(tensors: Sequence[Tensor], numel: int, reader: Reader, starts: Iterable[int] = ()) -> Gap:
    """In the first and last `numel` elements, and in as many at each flat index in `starts`."""
    found = Gap()
    for ranges in _samples(tensors[0].numel, numel, starts):
        reader.recycle()
        first = tensors[0].sample(reader, ranges)
        for tensor in tensors[1:]:
            found.add(first, tensor.sample(reader, ranges))
    return found


def same_views(a: View, b: View) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    with Reader() as reader:
        return not gap([Stored(a), Stored(b)], windows(Box.whole(a.shape)), reader).count


def same_saved(a: View, b: View) -> bool:
    """Whether two saved tensors are equal. Nothing is read if they lie alike in storages that record one CRC."""
    lie_alike = (a.dtype, a.offset, a.shape, a.strides) == (b.dtype, b.offset, b.shape, b.strides)
    one_crc = a.storage.crc is not None and (a.storage.crc, a.storage.nbytes) == (b.storage.crc, b.storage.nbytes)
    return (lie_alike and (one_crc or a.storage is b.storage)) or same_views(a, b)


def read_checked(view: View) -> Array:
    """A small tensor of the run state, which no plan will stream, so its CRC is checked here."""
    with Reader() as reader:
        array = Stored(view).read(reader)
        reader.check_touched()
    return array
