"""What a reader keeps from one request for the next, where each alone would want a few bytes from many places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from megatron_ext.core.dtypes import Array
from megatron_ext.core.geometry import Box
from megatron_ext.core.reading import Matrix
from megatron_ext.core.views import View
from megatron_ext.engine.checksums import Span
from megatron_ext.engine.schedule import Source, Transfer

_SLAB_ROW_BYTES = 16 << 10  # reading as much costs little more than the call itself
_SLAB_BYTES = 2 << 20
_MOST_SLABS = 6  # the three states of two groups

_BAND_BYTES = 24 << 20
_BAND_RUN_BYTES = 4 << 10  # of each saved row. Longer runs gain little
_BAND_GROWTH = 16
_MOST_BANDS = 3  # q, k and v
_TILE_NUMEL = 1 << 18  # what is transposed at a time stays in the processor's cache


@dataclass
class _Slab:
    """The same range of every rank's partition, a row for each."""

    views: Sequence[View]  # they are kept, so that no others get their id
    start: int
    rows: Array
    # The columns that were used, and whose CRCs are not recorded yet. The rest may be read and recorded by others.
    used_start: int = 0
    used_stop: int = 0


class Slabs:
    """At stage 3 a small tensor is a few values on each rank. The next tensors lie just after them."""

    def __init__(self) -> None:
        self._slabs: dict[int, _Slab] = {}  # by the id of their views, the last used last

    def stripes(self, views: Sequence[View], offset: int, width: int, source: Source) -> Array:
        """A row for each contiguous view, with its `width` elements from `offset` on."""
        slab_width = max(1, min(_SLAB_ROW_BYTES, _SLAB_BYTES // len(views)) // views[0].dtype.itemsize)
        parts = []
        for start in range(offset - offset % slab_width, offset + width, slab_width):
            slab = self._slab(views, start, slab_width, source)
            parts.append(self._use(slab, max(0, offset - start), min(slab_width, offset + width - start), source))
        return np.concatenate(parts, axis=1)

    def record_used(self, source: Source) -> None:
        """Records the CRCs of all that `stripes` has given."""
        for slab in self._slabs.values():
            self._record_used(slab, source)

    def _slab(self, views: Sequence[View], start: int, width: int, source: Source) -> _Slab:
        slab = self._slabs.pop(id(views), None)
        if slab is None or slab.start != start:
            if slab:
                self._record_used(slab, source)
            slab = self._read(views, start, width, source)
        self._slabs[id(views)] = slab
        if len(self._slabs) > _MOST_SLABS:
            self._record_used(self._slabs.pop(next(iter(self._slabs))), source)
        return slab

    def _read(self, views: Sequence[View], start: int, width: int, source: Source) -> _Slab:
        width = min(width, min(view.numel for view in views) - start)
        rows = np.empty((len(views), width), views[0].dtype)
        for view, row in zip(views, rows.view(np.uint8)):
            source.read(Transfer(view.storage, (view.offset + start) * rows.itemsize, len(row), [row.data]))
        return _Slab(views, start, rows)

    def _use(self, slab: _Slab, start: int, stop: int, source: Source) -> Array:
        if not slab.used_start <= start <= slab.used_stop:
            self._record_used(slab, source)
            slab.used_start = slab.used_stop = start
        slab.used_stop = max(slab.used_stop, stop)
        return slab.rows[:, start:stop]

    def _record_used(self, slab: _Slab, source: Source) -> None:
        if slab.used_start == slab.used_stop:
            return
        for view, row in zip(slab.views, slab.rows.view(np.uint8)):
            used = row[slab.used_start * slab.rows.itemsize : slab.used_stop * slab.rows.itemsize]
            start = (view.offset + slab.start + slab.used_start) * slab.rows.itemsize
            source.record_read(view.storage, Span(start, start + len(used), crc32(used.data)))
        slab.used_start = slab.used_stop


class _Band(NamedTuple):
    """Some rows of a matrix."""

    matrix: Matrix
    box: Box
    values: Array


class Bands:
    """A few rows of a transposed matrix are a few values of every saved row, and each of those takes a call.

    So while a matrix is read from top to bottom, ever more of its rows are read at once.
    """

    def __init__(self) -> None:
        self._bands: list[_Band] = []  # the last used last

    def values(self, matrix: Matrix, box: Box, read: Callable[[Box, Array], None]) -> Array:
        """The values in a box. `read` fills an array with those of any box, at once."""
        band = self._take_containing(matrix, box)
        if band is None:
            band_box = self._box_to_read(matrix, box)
            self._make_room(band_box.numel * matrix.dtype.itemsize)
            band = _Band(matrix, band_box, np.empty(band_box.shape, matrix.dtype))
            tile_width = max(1, _TILE_NUMEL // band_box.shape[0])
            for left in range(band_box.start[1], band_box.stop[1], tile_width):
                tile = band_box.along(1, left, min(left + tile_width, band_box.stop[1]))
                read(tile, band.values[tile.within(band_box)])
        self._bands.append(band)
        values: Array = band.values[box.within(band.box)]
        return values

    def _take_containing(self, matrix: Matrix, box: Box) -> _Band | None:
        for index, band in enumerate(self._bands):
            if band.matrix is matrix and band.box.intersect(box) == box:
                return self._bands.pop(index)
        return None

    def _box_to_read(self, matrix: Matrix, box: Box) -> Box:
        """More than the box, if it goes on where a band ends. That band is dropped."""
        (top, left), (bottom, right) = box
        for index, band in enumerate(self._bands):
            if band.matrix is matrix and band.box.start[0] <= top <= band.box.stop[0]:
                del self._bands[index]
                left = min(left, band.box.start[1])
                right = max(right, band.box.stop[1])
                most_rows = min(_BAND_RUN_BYTES, _BAND_BYTES // (right - left)) // matrix.dtype.itemsize
                rows = min(_BAND_GROWTH * band.box.shape[0], most_rows, matrix.shape[0] - top)
                if bottom - top > most_rows:
                    return box
                return Box((top, left), (max(bottom, top + rows), right))
        return box

    def _make_room(self, nbytes: int) -> None:
        del self._bands[: max(0, len(self._bands) + 1 - _MOST_BANDS)]
        while self._bands and nbytes + sum(band.values.nbytes for band in self._bands) > 2 * _BAND_BYTES:
            del self._bands[0]
