"""Positioned reads into arrays: few and large, with the CRC of everything that was read."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from megatron_ext.core.dtypes import Array, DType, as_bytes, bits
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Box, Shape, span_of
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.checksums import Span, Spans, disjoint, gaps, joined
from megatron_ext.engine.read_schedule import Agenda, Loop, Piece, Step
from megatron_ext.storage.descriptors import Descriptors, transfer
from megatron_ext.storage.files import RESTORE

_CHUNK_BYTES = 1 << 20
_SKIP_BYTES = 16 << 10  # reading over a smaller gap is cheaper than another call


class Stamp(NamedTuple):
    """A source storage and the CRC that its file records for it."""

    path: str
    byte_offset: int
    nbytes: int
    crc: int


def stamp(storage: Storage) -> Stamp | None:
    return None if storage.crc is None else Stamp(storage.path, storage.byte_offset, storage.nbytes, storage.crc)


def _arena(nbytes: int) -> mmap.mmap:
    """Not an array, so that numpy takes each array in it for the base of its own views. Agenda relies on that."""
    try:
        arena = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):
        arena.madvise(mmap.MADV_HUGEPAGE)
    return arena


class Reader:
    """One thread's access to source files. Requested arrays are valid after `flush`."""

    def __init__(self, scratch_bytes: int = 0, open_files: int = 64) -> None:
        self.files = Descriptors(os.O_RDONLY, open_files)
        self.spans: Spans[Stamp] = Spans()
        self._arena = _arena(scratch_bytes) if scratch_bytes else bytearray()
        self._used = 0
        self.spilled = False  # whether scratch had to be allocated since `recycle`
        self._agenda = Agenda([], [], [])

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *error: object) -> None:
        self.files.close()

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """An array that lasts until `recycle`. Reusing memory spares a page fault for every 4 KiB."""
        start, stop = self._used, self._used + prod(shape) * dtype.itemsize
        if not start < stop <= len(self._arena):
            self.spilled = True
            return np.empty(shape, dtype)
        self._used = stop + -stop % 64
        return np.ndarray(shape, dtype, self._arena, start)

    def recycle(self) -> None:
        self._used, self.spilled = 0, False

    def request(self, view: View, out: Array) -> None:
        self._touch(view.storage)
        if not view.contiguous:
            self._read_strided(view, out)
        elif out.size:
            landing = out if out.flags.c_contiguous else self.scratch(view.shape, view.dtype)
            self._agenda.reads.append(Piece(view.storage, view.offset * view.dtype.itemsize, landing))
            if landing is not out:
                self.copy(out, landing)

    def peek(self, runs: list[tuple[View, int, int]], dtype: DType) -> Array:
        """(contiguous view, first element, count) end to end, at once. A sample is too little to be worth summing."""
        out = self.scratch((sum(count for _, _, count in runs),), dtype)
        rest = as_bytes(out).data
        for view, first, count in runs:
            storage, nbytes = view.storage, count * dtype.itemsize
            self._touch(storage)
            start = (view.offset + first) * dtype.itemsize
            self.move(storage.path, storage.byte_offset + start, nbytes, [rest[:nbytes]])
            rest = rest[nbytes:]
        return out

    def _touch(self, storage: Storage) -> None:
        if key := stamp(storage):
            self.spans.extend(key, ())  # what gets no span is read again by the check

    def then(self, function: Callable[..., object], outputs: tuple[Array, ...], inputs: tuple[Array, ...]) -> None:
        """Calls an elementwise function once its inputs are valid, perhaps for a few rows at a time."""
        self._agenda.steps.append(Step(function, outputs, inputs))

    def copy(self, out: Array, values: Array) -> None:
        self.then(np.copyto, (bits(out),), (bits(values),))

    def take(self) -> Agenda:
        """What is waiting, for a caller who will carry it out."""
        agenda, self._agenda = self._agenda, Agenda([], [], [])
        return agenda

    def flush(self) -> None:
        Loop(self.take(), self).run()

    def locate(self, storage: Storage) -> tuple[str, int]:
        return storage.path, storage.byte_offset

    def wants_crc(self, storage: Storage) -> bool:
        return storage.crc is not None

    def note(self, storage: Storage, span: Span) -> None:
        if key := stamp(storage):
            self.spans.add(key, span)

    def move(self, path: str, byte_offset: int, nbytes: int, buffers: list[memoryview]) -> None:
        try:
            whole = transfer(os.preadv, self.files[path], buffers, byte_offset, nbytes)
        except OSError as error:
            raise DamagedError(f"Cannot read {path}: {error.strerror}. {RESTORE}") from error
        if not whole:
            raise DamagedError(f"{path} was truncated while it was read. {RESTORE}")

    def _read_strided(self, view: View, out: Array) -> None:
        itemsize = view.dtype.itemsize
        span = span_of(view.shape, view.strides)
        if span * itemsize <= max(_SKIP_BYTES, min(4 * out.nbytes, _CHUNK_BYTES)):
            landing = np.empty(span, view.dtype)
            path, byte_offset = self.locate(view.storage)
            self.move(path, byte_offset + view.offset * itemsize, landing.nbytes, [as_bytes(landing).data])
            strides = [stride * itemsize for stride in view.strides]
            np.copyto(bits(out), np.lib.stride_tricks.as_strided(bits(landing), view.shape, strides))
            return
        dim = max(range(len(view.shape)), key=lambda d: view.strides[d] * (view.shape[d] > 1))
        whole, middle = Box.whole(view.shape), view.shape[dim] // 2
        for half in (whole.along(dim, 0, middle), whole.along(dim, middle, view.shape[dim])):
            offset = view.offset + half.start[dim] * view.strides[dim]
            self.request(View(view.storage, view.dtype, offset, half.shape, view.strides), out[half.within(whole)])

    def checksum(self, path: str, byte_offset: int, start: int, stop: int) -> Span:
        """Reads bytes start to stop of the storage at byte_offset, for their CRC alone."""
        buffer, crc = np.empty(min(_CHUNK_BYTES, stop - start), np.uint8), 0
        for position in range(start, stop, _CHUNK_BYTES):
            chunk = buffer[: stop - position].data
            self.move(path, byte_offset + position, len(chunk), [chunk])
            crc = crc32(chunk, crc)
        return Span(start, stop, crc)

    def check(self, key: Stamp, spans: Iterable[Span] = ()) -> None:
        """Compares a storage with its recorded CRC, reading only what `spans` leave out."""
        known = disjoint(spans)
        rest = [self.checksum(key.path, key.byte_offset, *gap) for gap in gaps(known, key.nbytes)]
        found = joined(known + rest)
        if (found[0].crc if found else 0) != key.crc:
            raise DamagedError(
                f"{key.path} is damaged: the {key.nbytes} bytes at offset {key.byte_offset} have a wrong CRC. "
                f"{RESTORE} To use it as it is, pass --no-check-crc."
            )

    def check_touched(self) -> None:
        """Checks every storage that was read from since the last time."""
        for key, spans in self.spans.drain():
            self.check(key, spans)
