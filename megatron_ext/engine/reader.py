"""Positioned reads into arrays: few and large, with the CRC of everything that was read."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from megatron_ext.core.dtypes import Array, DType, as_bytes, bits
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Box, Shape, span_of
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.checksums import Span, Spans, disjoint, gaps, joined
from megatron_ext.engine.schedule import Piece, Schedule, Step, Transfer
from megatron_ext.storage.files import RESTORE
from megatron_ext.storage.store import open_store

_CHUNK_BYTES = 1 << 20
_SKIP_BYTES = 16 << 10  # reading over a smaller gap is cheaper than another call
_CACHE_LINE_BYTES = 64
_SHORT_RUN_BYTES = 4 << 10
# Neighbouring tensors and windows want neighbouring bytes, so short runs are read ahead. These bound what is kept.
_SLAB_BYTES = 2 << 20
_MOST_SLABS = 6  # the three states of two groups
_BLOCK_RUN_BYTES = 1 << 10
_BLOCK_BYTES = 16 << 20
_ALL_BLOCKS_BYTES = 24 << 20
_MOST_BLOCKS = 4096


class RecordedCrc(NamedTuple):
    """Where a source storage lies, and the CRC that its file records for it."""

    path: str
    byte_offset: int
    nbytes: int
    crc: int


def recorded_crc(storage: Storage) -> RecordedCrc | None:
    """What a storage is checked against, or None if its file records no CRC."""
    if storage.crc is None:
        return None
    return RecordedCrc(storage.path, storage.byte_offset, storage.nbytes, storage.crc)


@dataclass
class _Slab:
    """The same range of every rank's partition, a row for each."""

    views: Sequence[View]  # they are kept, so that no others get their id
    start: int
    rows: Array
    # The columns that were used, and whose CRCs are not recorded yet. The rest may be read and recorded by others.
    used_start: int = 0
    used_stop: int = 0


class _Runs(NamedTuple):
    """Runs of elements at even distances in a storage, as some columns of a matrix are."""

    storage: Storage
    dtype: DType
    offset: int
    run_count: int
    stride: int
    width: int


def _short_runs(view: View) -> _Runs | None:
    """A matrix as its runs, if they are short and most of what lies between them is not wanted."""
    if len(view.shape) != 2 or 1 not in view.strides:
        return None
    along = 1 if view.strides[1] == 1 else 0
    width, run_count, stride = view.shape[along], view.shape[1 - along], view.strides[1 - along]
    if width * view.dtype.itemsize > _SHORT_RUN_BYTES or 4 * width > stride:
        return None
    return _Runs(view.storage, view.dtype, view.offset, run_count, stride, width)


def _allocate_arena(nbytes: int) -> mmap.mmap | bytearray:
    """Memory for scratch arrays, in huge pages where the system has them."""
    if nbytes == 0:
        return bytearray()
    try:
        arena = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):
        arena.madvise(mmap.MADV_HUGEPAGE)
    return arena


class Reader:
    """One thread's access to source files. Work is queued, and its arrays are valid after `flush`."""

    def __init__(self, scratch_bytes: int = 0, open_files: int = 64) -> None:
        self._spans: Spans[RecordedCrc] = Spans()
        self._store = open_store(open_files)
        self._arena = _allocate_arena(scratch_bytes)
        self._used_bytes = 0
        self._schedule = Schedule()
        self._slabs: dict[int, _Slab] = {}  # by the id of their views, the last used last
        self._blocks: dict[_Runs, Array] = {}  # the oldest first
        self._blocks_bytes = 0

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the files that were read."""
        self._store.close()

    # Memory.

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """An array that lasts until `recycle`. Reusing memory spares a page fault for every 4 KiB."""
        start = self._used_bytes
        stop = start + prod(shape) * dtype.itemsize
        if stop == start or stop > len(self._arena):
            return np.empty(shape, dtype)
        self._used_bytes = stop + -stop % _CACHE_LINE_BYTES
        return np.ndarray(shape, dtype, self._arena, start)

    def recycle(self) -> None:
        """Frees all scratch arrays for reuse. None of them may be used again."""
        self._used_bytes = 0

    # Queued work.

    def request(self, view: View, out: Array) -> None:
        """Queues the reading of a saved tensor into `out`."""
        self._touch(view.storage)
        if not view.contiguous:
            self._read_strided(view, out)
            return
        if out.size == 0:
            return
        start = view.offset * view.dtype.itemsize
        if out.flags.c_contiguous:
            self._schedule.reads.append(Piece(view.storage, start, out))
        else:
            contiguous = self.scratch(view.shape, view.dtype)
            self._schedule.reads.append(Piece(view.storage, start, contiguous))
            self.copy(out, contiguous)

    def then(self, function: Callable[..., object], outputs: tuple[Array, ...], inputs: tuple[Array, ...]) -> None:
        """Queues `function(*outputs, *inputs)`, to be called once its inputs are valid."""
        self._schedule.steps.append(Step(function, outputs + inputs))

    def copy(self, out: Array, values: Array) -> None:
        """Queues a copy that keeps every bit."""
        self.then(np.copyto, (bits(out),), (bits(values),))

    def take_schedule(self) -> Schedule:
        """Hands over what is queued, to a caller who will run it."""
        schedule = self._schedule
        self._schedule = Schedule()
        return schedule

    def flush(self) -> None:
        """Carries out all that is queued."""
        self.take_schedule().run(self)

    # Reads that happen at once.

    def read(self, transfer: Transfer) -> None:
        """Fills the transfer's buffers from its storage."""
        storage = transfer.storage
        self._read_range(storage.path, storage.byte_offset + transfer.start, transfer.nbytes, transfer.buffers)

    def peek(self, runs: list[tuple[View, int, int]], dtype: DType) -> Array:
        """Reads (contiguous view, first element, count) end to end. A sample is too little to be worth summing."""
        out = self.scratch((sum(count for _, _, count in runs),), dtype)
        unfilled = as_bytes(out).data
        for view, first, count in runs:
            storage = view.storage
            self._touch(storage)
            byte_offset = storage.byte_offset + (view.offset + first) * dtype.itemsize
            nbytes = count * dtype.itemsize
            self._read_range(storage.path, byte_offset, nbytes, [unfilled[:nbytes]])
            unfilled = unfilled[nbytes:]
        return out

    def stripes(self, views: Sequence[View], offset: int, width: int) -> Array:
        """A row for each contiguous view, with its `width` elements from `offset` on. It is only to be read."""
        slab_width = max(1, min(_SKIP_BYTES, _SLAB_BYTES // len(views)) // views[0].dtype.itemsize)
        parts = []
        for start in range(offset - offset % slab_width, offset + width, slab_width):
            slab = self._slab(views, start, slab_width)
            parts.append(self._use(slab, max(0, offset - start), min(slab_width, offset + width - start)))
        return np.concatenate(parts, axis=1)

    def _slab(self, views: Sequence[View], start: int, width: int) -> _Slab:
        slab = self._slabs.pop(id(views), None)
        if slab is None or slab.start != start:
            if slab:
                self._record_used(slab)
            slab = self._read_slab(views, start, width)
        self._slabs[id(views)] = slab
        if len(self._slabs) > _MOST_SLABS:
            self._record_used(self._slabs.pop(next(iter(self._slabs))))
        return slab

    def _read_slab(self, views: Sequence[View], start: int, width: int) -> _Slab:
        width = min(width, min(view.numel for view in views) - start)
        rows = np.empty((len(views), width), views[0].dtype)
        for view, row in zip(views, rows.view(np.uint8)):
            byte_offset = view.storage.byte_offset + (view.offset + start) * rows.itemsize
            self._read_range(view.storage.path, byte_offset, len(row), [row.data])
        return _Slab(views, start, rows)

    def _use(self, slab: _Slab, start: int, stop: int) -> Array:
        if not slab.used_start <= start <= slab.used_stop:
            self._record_used(slab)
            slab.used_start = slab.used_stop = start
        slab.used_stop = max(slab.used_stop, stop)
        return slab.rows[:, start:stop]

    def _record_used(self, slab: _Slab) -> None:
        if slab.used_start == slab.used_stop:
            return
        for view, row in zip(slab.views, slab.rows[:, slab.used_start : slab.used_stop].view(np.uint8)):
            start = (view.offset + slab.start + slab.used_start) * slab.rows.itemsize
            self.record_read(view.storage, Span(start, start + len(row), crc32(row.data)))
        slab.used_start = slab.used_stop

    def _read_range(self, path: str, byte_offset: int, nbytes: int, buffers: list[memoryview]) -> None:
        try:
            is_whole = self._store.read_range(path, byte_offset, nbytes, buffers)
        except OSError as error:
            raise DamagedError(f"Cannot read {path}: {error.strerror}. {RESTORE}") from error
        if not is_whole:
            raise DamagedError(f"{path} was truncated while it was read. {RESTORE}")

    def _read_strided(self, view: View, out: Array) -> None:
        """Reads over the gaps between the elements if that wastes little, and else tries each half."""
        itemsize = view.dtype.itemsize
        numel_with_gaps = span_of(view.shape, view.strides)
        affordable_bytes = max(_SKIP_BYTES, min(4 * out.nbytes, _CHUNK_BYTES))
        if numel_with_gaps * itemsize > affordable_bytes:
            if runs := _short_runs(view):
                self._read_columns(runs, out if view.strides[1] == 1 else out.T)
            else:
                self._request_halves(view, out)
            return
        with_gaps = np.empty(numel_with_gaps, view.dtype)
        self.read(Transfer(view.storage, view.offset * itemsize, with_gaps.nbytes, [as_bytes(with_gaps).data]))
        byte_strides = [stride * itemsize for stride in view.strides]
        np.copyto(bits(out), np.lib.stride_tricks.as_strided(bits(with_gaps), view.shape, byte_strides))

    def _read_columns(self, runs: _Runs, out: Array) -> None:
        """Each window of a transposed matrix wants a few values of every saved row, and the next the ones beside them."""
        run_bytes = min(_BLOCK_RUN_BYTES, _BLOCK_BYTES // runs.run_count)
        block_width = min(runs.stride, run_bytes // runs.dtype.itemsize)
        if runs.width >= block_width:
            np.copyto(bits(out), bits(self._read_runs(runs)))
            return
        stop = runs.offset + runs.width
        for start in range(runs.offset - runs.offset % block_width, stop, block_width):
            block = self._block(runs._replace(offset=start, width=block_width))
            first = max(start, runs.offset)
            # Compact first: a copy that transposes is several times faster from there.
            columns = np.ascontiguousarray(block[:, first - start : stop - start])
            np.copyto(bits(out[:, first - runs.offset :][:, : columns.shape[1]]), bits(columns))

    def _block(self, runs: _Runs) -> Array:
        if runs not in self._blocks:
            self._blocks_bytes += runs.run_count * runs.width * runs.dtype.itemsize
            while self._blocks and (self._blocks_bytes > _ALL_BLOCKS_BYTES or len(self._blocks) >= _MOST_BLOCKS):
                self._blocks_bytes -= self._blocks.pop(next(iter(self._blocks))).nbytes
            self._blocks[runs] = self._read_runs(runs)
        return self._blocks[runs]

    def _read_runs(self, runs: _Runs) -> Array:
        """A row for each run. What lies past the storage's end is left as it is."""
        rows = np.empty((runs.run_count, runs.width), runs.dtype)
        buffer = as_bytes(rows).data
        storage = runs.storage
        itemsize = runs.dtype.itemsize
        run_bytes = runs.width * itemsize
        stride_bytes = runs.stride * itemsize
        byte_offset = storage.byte_offset + runs.offset * itemsize
        stop_byte = storage.byte_offset + storage.nbytes
        for position in range(0, rows.nbytes, run_bytes):
            run = buffer[position : position + min(run_bytes, stop_byte - byte_offset)]
            self._read_range(storage.path, byte_offset, len(run), [run])
            byte_offset += stride_bytes
        return rows

    def _request_halves(self, view: View, out: Array) -> None:
        """Cuts across the largest stride, where the gaps are widest."""
        divisible_dims = [dim for dim, size in enumerate(view.shape) if size > 1]
        dim = max(divisible_dims, key=lambda dim: view.strides[dim])
        whole = Box.whole(view.shape)
        middle = view.shape[dim] // 2
        for half in (whole.along(dim, 0, middle), whole.along(dim, middle, view.shape[dim])):
            offset = view.offset + half.start[dim] * view.strides[dim]
            self.request(View(view.storage, view.dtype, offset, half.shape, view.strides), out[half.within(whole)])

    # CRCs.

    @property
    def spans(self) -> Spans[RecordedCrc]:
        """The CRCs of what has been read, for a later `check`."""
        for slab in self._slabs.values():
            self._record_used(slab)
        return self._spans

    def _touch(self, storage: Storage) -> None:
        if key := recorded_crc(storage):
            self._spans.extend(key, ())  # what gets no span is read again by the check

    def record_read(self, storage: Storage, span: Span) -> None:
        """Keeps the CRC of bytes that were read, so that `check` need not read them again."""
        if key := recorded_crc(storage):
            self._spans.add(key, span)

    def checksum(self, path: str, byte_offset: int, start: int, stop: int) -> Span:
        """Reads bytes `start` to `stop` of the storage at `byte_offset`, for their CRC alone."""
        buffer = np.empty(min(_CHUNK_BYTES, stop - start), np.uint8)
        crc = 0
        for position in range(start, stop, _CHUNK_BYTES):
            chunk = buffer[: stop - position].data
            self._read_range(path, byte_offset + position, len(chunk), [chunk])
            crc = crc32(chunk, crc)
        return Span(start, stop, crc)

    def check(self, key: RecordedCrc, spans: Iterable[Span] = ()) -> None:
        """Raises if a storage does not have its recorded CRC. Only what `spans` leave out is read."""
        known = disjoint(spans)
        rest = [self.checksum(key.path, key.byte_offset, start, stop) for start, stop in gaps(known, key.nbytes)]
        whole = joined(known + rest)
        crc = whole[0].crc if whole else 0  # an empty storage has no span
        if crc != key.crc:
            raise DamagedError(
                f"{key.path} is damaged: the {key.nbytes} bytes at offset {key.byte_offset} have a wrong CRC. "
                f"{RESTORE} To use it as it is, pass --no-check-crc."
            )

    def check_touched(self) -> None:
        """Checks every storage that was read from since the last time."""
        for key, spans in self.spans.drain():
            self.check(key, spans)
