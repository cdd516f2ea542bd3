"""Positioned reads into arrays: few and large, with the CRC of everything that was read."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from megatron_ext.core.dtypes import Array, DType, as_bytes, bits
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Box, Shape, span_of
from megatron_ext.core.reading import Matrix
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.checksums import Span, Spans, disjoint, gaps, joined
from megatron_ext.engine.read_ahead import Bands, Slabs
from megatron_ext.engine.schedule import Piece, Schedule, Step, Transfer
from megatron_ext.storage.files import RESTORE
from megatron_ext.storage.store import open_store

_CHUNK_BYTES = 1 << 20
_SKIP_BYTES = 16 << 10  # reading over a smaller gap is cheaper than another call
_CACHE_LINE_BYTES = 64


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


def _has_short_rows(view: View) -> bool:
    """Whether it is a few columns of a matrix, and most of what lies between its rows is not wanted."""
    if len(view.shape) != 2 or view.strides[1] != 1:
        return False
    width = view.shape[1]
    return width * view.dtype.itemsize <= _SKIP_BYTES and 4 * width <= view.strides[0]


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
        self._slabs = Slabs()
        self._bands = Bands()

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
        """A row for each contiguous view, with its `width` elements from `offset` on."""
        return self._slabs.stripes(views, offset, width, self)

    def transposed(self, matrix: Matrix, box: Box, out: Array, gather: Callable[[Box, Array], None]) -> None:
        """Fills `out` with a box of a matrix whose columns are contiguous. `gather` queues the reading of any box."""

        def read_at_once(tile: Box, tile_out: Array) -> None:
            queued, used_bytes = self.take_schedule(), self._used_bytes
            gather(tile, tile_out)
            self.flush()
            self._schedule, self._used_bytes = queued, used_bytes

        np.copyto(bits(out), bits(self._bands.values(matrix, box, read_at_once)))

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
            if _has_short_rows(view):
                self._read_rows(view, out)
            else:
                self._request_halves(view, out)
            return
        with_gaps = np.empty(numel_with_gaps, view.dtype)
        self.read(Transfer(view.storage, view.offset * itemsize, with_gaps.nbytes, [as_bytes(with_gaps).data]))
        byte_strides = [stride * itemsize for stride in view.strides]
        np.copyto(bits(out), np.lib.stride_tricks.as_strided(bits(with_gaps), view.shape, byte_strides))

    def _read_rows(self, view: View, out: Array) -> None:
        """Some columns of a matrix, which are too little of each row to be worth summing."""
        rows = np.empty(view.shape, view.dtype)
        buffer = as_bytes(rows).data
        row_bytes = view.shape[1] * rows.itemsize
        stride_bytes = view.strides[0] * rows.itemsize
        path = view.storage.path
        byte_offset = view.storage.byte_offset + view.offset * rows.itemsize
        for position in range(0, rows.nbytes, row_bytes):
            self._read_range(path, byte_offset, row_bytes, [buffer[position : position + row_bytes]])
            byte_offset += stride_bytes
        np.copyto(bits(out), bits(rows))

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
        self._slabs.record_used(self)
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
