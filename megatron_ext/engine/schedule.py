"""Reads and elementwise steps that are waiting, and the order in which they are carried out."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, c_char
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from isal.isal_zlib import crc32, crc32_combine

from megatron_ext.core.dtypes import Array, as_bytes
from megatron_ext.core.views import Storage
from megatron_ext.engine.checksums import Span

_MOST_BUFFERS_PER_CALL = 1024  # IOV_MAX
_SHORT_BYTES = 16 << 10  # summing so few again costs less than looking their CRC up


class Piece(NamedTuple):
    """A contiguous array, and the byte of a storage at which it lies."""

    storage: Storage
    start: int
    array: Array


class Step(NamedTuple):
    """A call of an elementwise function, with its outputs first and then its inputs."""

    function: Callable[..., object]
    arrays: tuple[Array, ...]


class Transfer(NamedTuple):
    """Consecutive bytes of a storage and the buffers that hold them, so that one system call moves them all."""

    storage: Storage
    start: int
    nbytes: int
    buffers: list[memoryview]


class Source(Protocol):
    """The files that a schedule reads."""

    def read(self, transfer: Transfer) -> None:
        """Fills the transfer's buffers."""

    def record_read(self, storage: Storage, span: Span) -> None:
        """Takes the CRC of bytes that were read from a storage whose file records one."""


@dataclass(slots=True)
class Schedule:
    """All reads come first, and then the steps in order. Nothing is filled twice."""

    reads: list[Piece] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def run(self, source: Source) -> Checksums:
        """Carries it all out, and takes the CRCs of what was read. They hold until its memory is used again."""
        reads = list(_transfers(self.reads))
        for transfer in reads:
            source.read(transfer)
        for function, arrays in self.steps:
            function(*arrays)
        checksums = Checksums()
        for transfer in reads:
            if transfer.storage.crc is not None:
                source.record_read(transfer.storage, checksums.span_of(transfer))
        return checksums


def _transfers(pieces: Iterable[Piece]) -> Iterator[Transfer]:
    """The pieces, with those that touch in their storage joined."""
    pieces_by_storage: dict[Storage, list[Piece]] = {}
    for piece in pieces:
        pieces_by_storage.setdefault(piece.storage, []).append(piece)
    for storage, its_pieces in pieces_by_storage.items():
        its_pieces.sort(key=lambda piece: piece.start)
        buffers: list[memoryview] = []
        start = stop = its_pieces[0].start
        for piece in its_pieces:
            if piece.start != stop or len(buffers) == _MOST_BUFFERS_PER_CALL:
                yield Transfer(storage, start, stop - start, buffers)
                buffers = []
                start = piece.start
            buffers.append(as_bytes(piece.array).data)
            stop = piece.start + piece.array.nbytes
        yield Transfer(storage, start, stop - start, buffers)


class Checksums:
    """The CRCs of memory that no longer changes. What is written just as it was read is summed only once."""

    def __init__(self) -> None:
        self._known: list[Span] = []  # by address, and in order

    def span_of(self, transfer: Transfer) -> Span:
        """The bytes of its storage that a transfer has moved, with their CRC."""
        crc = 0
        for buffer in transfer.buffers:
            crc = self.crc_of(buffer, crc)
        return Span(transfer.start, transfer.start + transfer.nbytes, crc)

    def crc_of(self, memory: memoryview, crc_before: int = 0) -> int:
        """The CRC of the memory, or of some bytes with `crc_before` and then the memory."""
        if len(memory) < _SHORT_BYTES:
            return int(crc32(memory, crc_before))
        start = addressof(c_char.from_buffer(memory))
        stop = start + len(memory)
        first = bisect_left(self._known, (start,))
        last = bisect_left(self._known, (stop,))

        spans = []
        position = start
        for known in [*self._known[first:last], Span(stop, stop, 0)]:
            if known.start < position or known.stop > stop:
                continue
            if position < known.start:
                spans.append(Span(position, known.start, crc32(memory[position - start : known.start - start])))
            spans.append(known)
            position = known.stop
        spans.pop()
        self._known[first:last] = spans

        crc = crc_before
        for span in spans:
            crc = crc32_combine(crc, span.crc, span.stop - span.start)
        return crc
