"""Positioned reads into arrays: few and large, with the CRC of everything that was read."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
from isal.isal_zlib import crc32, crc32_combine

from megatron_ext.containers.checksums import Span, Spans, disjoint, gaps, joined
from megatron_ext.containers.files import RESTORE
from megatron_ext.containers.records import Storage, View
from megatron_ext.dtypes import Array, DType, as_bytes, bits
from megatron_ext.errors import DamagedError
from megatron_ext.geometry import Box, Shape, span_of

Key = TypeVar("Key")
_VECTORS = 1024  # IOV_MAX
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


class Descriptors:
    """The most recently used files, kept open."""

    def __init__(self, flags: int, limit: int) -> None:
        self.flags, self.limit = flags, limit
        self.open: OrderedDict[str, int] = OrderedDict()

    def __getitem__(self, path: str) -> int:
        if path not in self.open:
            if len(self.open) >= self.limit:
                os.close(self.open.popitem(last=False)[1])
            self.open[path] = os.open(path, self.flags)
        self.open.move_to_end(path)
        return self.open[path]

    def close(self) -> None:
        while self.open:
            os.close(self.open.popitem()[1])


def adjacent(pieces: Iterable[tuple[Key, int, Array]]) -> Iterator[tuple[Key, int, list[Array]]]:
    """Joins (storage, byte offset, bytes) pieces that touch, so that one system call serves them."""
    by_key: dict[Key, list[tuple[int, Array]]] = {}
    for key, start, buffer in pieces:
        by_key.setdefault(key, []).append((start, buffer))
    for key, found in by_key.items():
        found.sort(key=lambda piece: piece[0])
        first = stop = found[0][0]
        buffers: list[Array] = []
        for start, buffer in found:
            if start != stop or len(buffers) == _VECTORS:
                yield key, first, buffers
                first, buffers = start, []
            buffers.append(buffer)
            stop = start + len(buffer)
        yield key, first, buffers


def transfer(call: Callable[..., int], descriptor: int, buffers: list[Array], byte_offset: int) -> bool:
    """preadv or pwritev, repeated after short transfers. False if the file ended."""
    while buffers:
        done = call(descriptor, buffers, byte_offset)
        if done == 0:
            return False
        byte_offset += done
        whole = 0
        while whole < len(buffers) and done >= len(buffers[whole]):
            done -= len(buffers[whole])
            whole += 1
        buffers = [buffers[whole][done:], *buffers[whole + 1 :]] if whole < len(buffers) else []
    return True


class Reader:
    """One thread's access to source files. Requested arrays are valid after `flush`.

    Scratch memory that was read into must stay as it is until `recycle`, since its CRC serves the writer too.
    """

    def __init__(self, scratch_bytes: int = 0, open_files: int = 64) -> None:
        self.files = Descriptors(os.O_RDONLY, open_files)
        self.spans: Spans[Stamp] = Spans()
        self._arena = np.empty(scratch_bytes, np.uint8)
        self._used = 0
        self._crcs: dict[tuple[int, int], int] = {}  # by address and length, of pieces of the arena
        self._reads: list[tuple[Storage, int, Array]] = []
        self._copies: list[tuple[Array, Array]] = []

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *error: object) -> None:
        self.files.close()

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """An array that lasts until `recycle`. Reusing memory spares a page fault for every 4 KiB."""
        start, stop = self._used, self._used + prod(shape) * dtype.itemsize
        if stop > len(self._arena):
            return np.empty(shape, dtype)
        self._used = stop + -stop % 64
        return self._arena[start:stop].view(dtype).reshape(shape)

    def recycle(self) -> None:
        self._used = 0
        self._crcs.clear()

    def span(self, start: int, buffers: list[Array], just_read: bool = False) -> Span:
        """Of the buffers end to end. Bytes that are only passing through are summed once."""
        crc, stop = 0, start
        for buffer in buffers:
            if buffer.base is self._arena:
                key = (buffer.ctypes.data, len(buffer))
                if just_read or key not in self._crcs:
                    self._crcs[key] = crc32(buffer.data)
                crc = crc32_combine(crc, self._crcs[key], len(buffer)) if crc else self._crcs[key]
            else:
                crc = crc32(buffer.data, crc)
            stop += len(buffer)
        return Span(start, stop, crc)

    def request(self, view: View, out: Array) -> None:
        if not view.contiguous:
            self._read_strided(view, out)
        elif out.size:
            landing = out if out.flags.c_contiguous else self.scratch(view.shape, view.dtype)
            self._reads.append((view.storage, view.offset * view.dtype.itemsize, as_bytes(landing)))
            if landing is not out:
                self._copies.append((out, landing))

    def flush(self) -> None:
        reads, copies, self._reads, self._copies = self._reads, self._copies, [], []
        for storage, start, buffers in adjacent(reads):
            self._read(storage.path, storage.byte_offset + start, buffers)
            if key := stamp(storage):
                self.spans.add(key, self.span(start, buffers, just_read=True))
        for out, landing in copies:
            np.copyto(bits(out), bits(landing))

    def _read(self, path: str, byte_offset: int, buffers: list[Array]) -> None:
        try:
            whole = transfer(os.preadv, self.files[path], buffers, byte_offset)
        except OSError as error:
            raise DamagedError(f"Cannot read {path}: {error.strerror}. {RESTORE}") from error
        if not whole:
            raise DamagedError(f"{path} was truncated while it was read. {RESTORE}")

    def _read_strided(self, view: View, out: Array) -> None:
        itemsize = view.dtype.itemsize
        span = span_of(view.shape, view.strides)
        if span * itemsize <= max(_SKIP_BYTES, min(4 * out.nbytes, _CHUNK_BYTES)):
            landing = np.empty(span, view.dtype)
            self._read(view.storage.path, view.storage.byte_offset + view.offset * itemsize, [as_bytes(landing)])
            strides = [stride * itemsize for stride in view.strides]
            np.copyto(bits(out), np.lib.stride_tricks.as_strided(bits(landing), view.shape, strides))
            if key := stamp(view.storage):
                self.spans.extend(key, [])  # no span: the final check reads it again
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
            chunk = buffer[: stop - position]
            self._read(path, byte_offset + position, [chunk])
            crc = crc32(chunk.data, crc)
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
