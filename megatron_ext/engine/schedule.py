"""Reads, elementwise steps and writes that are waiting, and the order in which they are carried out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, c_char
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from isal.isal_zlib import crc32, crc32_combine

from megatron_ext.core.dtypes import Array, as_bytes
from megatron_ext.core.views import Storage
from megatron_ext.engine.checksums import Span

_MOST_BUFFERS_PER_CALL = 1024  # IOV_MAX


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


class Target(Protocol):
    """The files that a schedule writes."""

    def write(self, transfer: Transfer, span: Span) -> None:
        """Writes the transfer's buffers, whose CRC is in `span`."""


@dataclass(slots=True)
class Schedule:
    """All reads come first, then the steps in order, then the writes. Nothing is filled twice."""

    reads: list[Piece] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    writes: list[Piece] = field(default_factory=list)

    def run(self, source: Source, target: Target | None = None) -> None:
        """Carries it all out, and takes the CRCs of what passes through. Without writes, no target is needed."""
        reads = list(_transfers(self.reads))
        for transfer in reads:
            source.read(transfer)
        for function, arrays in self.steps:
            function(*arrays)
        checksums = _Checksums()
        for transfer in reads:
            if transfer.storage.crc is not None:
                source.record_read(transfer.storage, checksums.span_of(transfer))
        if target is not None:
            for transfer in _transfers(self.writes):
                target.write(transfer, checksums.span_of(transfer))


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


class _Checksums:
    """The CRCs of buffers that no longer change. One that is written just as it was read is summed only once."""

    def __init__(self) -> None:
        self._crc_by_address_and_length: dict[tuple[int, int], int] = {}

    def span_of(self, transfer: Transfer) -> Span:
        crc = self._crc_of(transfer.buffers[0])
        for buffer in transfer.buffers[1:]:
            crc = crc32_combine(crc, self._crc_of(buffer), len(buffer))
        return Span(transfer.start, transfer.start + transfer.nbytes, crc)

    def _crc_of(self, buffer: memoryview) -> int:
        key = (addressof(c_char.from_buffer(buffer)), len(buffer))
        if key not in self._crc_by_address_and_length:
            self._crc_by_address_and_length[key] = crc32(buffer)
        return self._crc_by_address_and_length[key]
