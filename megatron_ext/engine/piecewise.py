"""Reads and compares tensors a window at a time, so that memory does not grow with their size."""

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
    """Cuts a box into pieces of at most WINDOW elements."""
    for band in bands({WHOLE: box}, WINDOW):
        yield band[WHOLE]


def window_values(tensor: Tensor, reader: Reader) -> Iterator[Array]:
    """All of a tensor's values. Each array is valid until the next is asked for."""
    for box in windows(Box.whole(tensor.shape)):
        reader.recycle()
        yield tensor.read(reader, box)


@dataclass
class Gap:
    """How far apart two tensors are."""

    count: int = 0  # elements whose bits differ; NaNs count as equal
    largest: float = 0.0
    squares: float = 0.0  # of the distances, added up

    def add(self, a: Array, b: Array) -> None:
        """Takes in two more arrays, of one shape and dtype."""
        differs = bits(a) != bits(b)
        if not np.count_nonzero(differs):
            return
        wide_dtype = np.complex128 if a.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            values_a = a[differs].astype(wide_dtype)
            values_b = b[differs].astype(wide_dtype)
            distances = np.abs(values_a - values_b)
            if is_float(a.dtype):
                both_nan = np.isnan(values_a) & np.isnan(values_b)
                distances = distances[~both_nan]
            distances = np.nan_to_num(distances, nan=np.inf, posinf=np.inf)
            self.squares += float(np.square(distances).sum())
        self.count += len(distances)
        self.largest = max(self.largest, float(distances.max(initial=0)))

    def include(self, other: Gap) -> None:
        """Takes in the gap between two more tensors."""
        self.count += other.count
        self.squares += other.squares
        self.largest = max(self.largest, other.largest)


def gap(tensors: Sequence[Tensor], boxes: Iterable[Box], reader: Reader) -> Gap:
    """The gap between the first tensor and the others, within the boxes. All must have one dtype."""
    first, *others = tensors
    total = Gap()
    for box in boxes:
        reader.recycle()
        first_values = reader.scratch(box.shape, first.dtype)
        other_values = reader.scratch(box.shape, first.dtype)
        first.gather(box, first_values, reader)  # only queued: the next read brings both
        for other in others:
            other.read(reader, box, other_values)
            total.add(first_values, other_values)
    return total


def whole_gap(tensors: Sequence[Tensor], reader: Reader) -> Gap:
    """The gap between the first tensor and the others, in all of their values."""
    return gap(tensors, windows(Box.whole(tensors[0].shape)), reader)


def _sample_ranges(tensor_numel: int, sample_numel: int, starts: Iterable[int]) -> Iterator[Ranges]:
    """The flat ranges of the samples, without overlap, in sets that fit a window."""
    last_start = max(0, tensor_numel - sample_numel)
    ranges: list[tuple[int, int]] = []
    numel_in_ranges = 0
    covered_until = 0
    for start in sorted({0, *starts, last_start}):
        stop = min(tensor_numel, start + sample_numel)
        for first in range(max(start, covered_until), stop, WINDOW):
            numel = min(WINDOW, stop - first)
            if numel_in_ranges + numel > WINDOW:
                yield ranges
                ranges = []
                numel_in_ranges = 0
            ranges.append((first, first + numel))
            numel_in_ranges += numel
        covered_until = stop
    if ranges:
        yield ranges


def sampled_gap(tensors: Sequence[Tensor], numel: int, reader: Reader, starts: Iterable[int] = ()) -> Gap:
    """The gap between the first tensor and the others, in samples.

    Those are the first and the last `numel` elements, and as many at each flat index in `starts`.
    """
    first, *others = tensors
    total = Gap()
    for ranges in _sample_ranges(first.numel, numel, starts):
        reader.recycle()
        first_values = first.sample(reader, ranges)
        for other in others:
            total.add(first_values, other.sample(reader, ranges))
    return total


def _are_equal(a: View, b: View, reader: Reader) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return whole_gap([Stored(a), Stored(b)], reader).count == 0


def same_views(a: View, b: View) -> bool:
    """Whether two saved tensors are equal. Their CRCs are not checked."""
    with Reader() as reader:
        return _are_equal(a, b, reader)


def same_checked_views(a: View, b: View) -> bool:
    """Whether two saved tensors are equal. Raises if either is damaged."""
    with Reader() as reader:
        are_equal = _are_equal(a, b, reader)
        reader.check_touched()
    return are_equal


def _hold_same_bytes(a: View, b: View) -> bool:
    """Whether their storages are known to be equal: they are one, or record one CRC."""
    if a.storage is b.storage:
        return True
    if a.storage.crc is None:
        return False
    return a.storage.crc == b.storage.crc and a.storage.nbytes == b.storage.nbytes


def same_saved(a: View, b: View) -> bool:
    """Whether two saved tensors are equal. Nothing is read if they lie alike in storages that record one CRC."""
    lie_alike = (a.dtype, a.offset, a.shape, a.strides) == (b.dtype, b.offset, b.shape, b.strides)
    if lie_alike and _hold_same_bytes(a, b):
        return True
    return same_views(a, b)


def read_checked(view: View) -> Array:
    """Reads a small tensor of the run state. No plan will stream it, so its CRC is checked here."""
    with Reader() as reader:
        array = Stored(view).read(reader)
        reader.check_touched()
    return array
