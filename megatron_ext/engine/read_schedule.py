"""Reads, elementwise steps and writes that are waiting, and the order in which they are carried out.

Each byte passes through memory three to five times: read, checksum, join, write. That costs less while it
stays in the processor's cache, so an agenda that treats all rows alike can be run a few rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, c_char
from typing import NamedTuple, Protocol

import numpy as np
from isal.isal_zlib import crc32, crc32_combine

from megatron_ext.core.dtypes import Array, as_bytes
from megatron_ext.core.views import Storage
from megatron_ext.engine.checksums import Span

_VECTORS = 1024  # IOV_MAX


class Port(Protocol):
    """The source files, or the target files."""

    def locate(self, storage: Storage) -> tuple[str, int]:
        """Its file, and the byte at which it begins there."""

    def move(self, path: str, byte_offset: int, nbytes: int, buffers: list[memoryview]) -> None:
        """Fills the buffers, `nbytes` in all, from this byte of the file on, or writes them there."""

    def wants_crc(self, storage: Storage) -> bool: ...

    def note(self, storage: Storage, span: Span) -> None: ...


class Piece(NamedTuple):
    """A contiguous array, and the byte of a storage at which it lies."""

    storage: Storage
    start: int
    array: Array


class Step(NamedTuple):
    """function(*outputs, *inputs) fills all of each output, and each element from the same ones of the inputs."""

    function: Callable[..., object]
    outputs: tuple[Array, ...]
    inputs: tuple[Array, ...]


def _adjacent(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Pieces that touch, so that one system call serves them."""
    by_storage: dict[Storage, list[Piece]] = {}
    for piece in pieces:
        by_storage.setdefault(piece.storage, []).append(piece)
    for found in by_storage.values():
        found.sort(key=lambda piece: piece.start)
        run: list[Piece] = []
        stop = found[0].start
        for piece in found:
            if piece.start != stop or len(run) == _VECTORS:
                yield run
                run = []
            run.append(piece)
            stop = piece.start + piece.array.nbytes
        yield run


def _address(buffer: memoryview) -> int:
    return addressof(c_char.from_buffer(buffer))


class _Sum:
    """The CRC of all that has been in a buffer, end to end."""

    __slots__ = ("buffer", "crc")

    def __init__(self, buffer: memoryview) -> None:
        self.buffer, self.crc = buffer, 0


class _Transfer(NamedTuple):
    """One system call."""

    move: Callable[[str, int, int, list[memoryview]], None]
    path: str
    byte_offset: int
    nbytes: int
    buffers: list[memoryview]


class Loop:
    """An agenda, ready to be carried out `times` times. Each time, every piece moves on by its own length."""

    def __init__(self, agenda: Agenda, source: Port, target: Port | None = None, times: int = 1) -> None:
        self.times = times
        self.steps = [(function, outputs + inputs) for function, outputs, inputs in agenda.steps]
        self.summed: list[tuple[Port, Storage, int, int, list[_Sum]]] = []
        self.sums: dict[tuple[int, int], _Sum] = {}  # by address and length: what passes through is summed once
        self.reads = [self._transfer(source, run) for run in self._runs(agenda.reads)]
        self.writes = [self._transfer(target, run) for run in self._runs(agenda.writes)] if target else []

    def _runs(self, pieces: list[Piece]) -> Iterable[list[Piece]]:
        return _adjacent(pieces) if self.times == 1 and len(pieces) > 1 else [[piece] for piece in pieces]

    def _transfer(self, port: Port, run: list[Piece]) -> _Transfer:
        storage, start, _ = run[0]
        buffers = [as_bytes(piece.array).data for piece in run]
        nbytes = sum(map(len, buffers))
        if port.wants_crc(storage):
            sums = [self.sums.setdefault((_address(buffer), len(buffer)), _Sum(buffer)) for buffer in buffers]
            self.summed.append((port, storage, start, nbytes, sums))
        path, byte_offset = port.locate(storage)
        return _Transfer(port.move, path, byte_offset + start, nbytes, buffers)

    def run(self) -> None:
        """Every turn evicts the interpreter from the processor's cache, so as little as possible is left to do."""
        for turn in range(self.times):
            for move, path, byte_offset, nbytes, buffers in self.reads:
                move(path, byte_offset + turn * nbytes, nbytes, buffers)
            for function, arrays in self.steps:
                function(*arrays)
            for total in self.sums.values():
                total.crc = crc32(total.buffer, total.crc)
            for move, path, byte_offset, nbytes, buffers in self.writes:
                move(path, byte_offset + turn * nbytes, nbytes, buffers)
        for port, storage, start, nbytes, sums in self.summed:
            crc = sums[0].crc
            for later in sums[1:]:
                crc = crc32_combine(crc, later.crc, len(later.buffer))
            port.note(storage, Span(start, start + self.times * nbytes, crc))


class Agenda(NamedTuple):
    """All reads come first, then the steps in order, then the writes. Nothing is filled twice."""

    reads: list[Piece]
    steps: list[Step]
    writes: list[Piece]

    def in_bursts(self, source: Port, target: Port, burst_bytes: int) -> list[Loop]:
        """Loops that make the same writes in about `burst_bytes` of memory, or none if the rows are not alike.

        They need nothing that is in the arrays now, and leave nothing of use in them.
        """
        rows, row_bytes = self._common_rows()
        if not rows:
            return []
        height = min(rows, max(1, burst_bytes // row_bytes))
        times, rest = divmod(rows, height)
        loops = [Loop(self._band(0, height), source, target, times)]
        return [*loops, Loop(self._band(rows - rest, rest), source, target)] if rest else loops

    def _common_rows(self) -> tuple[int, int]:
        """The number of rows, and the memory that one takes, if no row has to do with any other. Else zeros.

        That is so when every array holds a part of each row of the array that it is a view of, and the agenda
        itself fills all of those.
        """
        filled = [*(piece.array for piece in self.reads), *(array for step in self.steps for array in step.outputs)]
        used = [*(piece.array for piece in self.writes), *(array for step in self.steps for array in step.inputs)]
        rows = len(filled[0]) if filled and filled[0].ndim else 0
        sizes = {}
        for array in (*filled, *used):
            whole = array.base if isinstance(array.base, np.ndarray) else array
            if not array.shape[:1] == whole.shape[:1] == (rows,) or array.strides[0] != whole.strides[0]:
                return 0, 0
            sizes[id(whole)] = whole.nbytes
        nbytes = sum(sizes.values())
        return (rows, nbytes // rows) if nbytes and nbytes == sum(array.nbytes for array in filled) else (0, 0)

    def _band(self, first: int, height: int) -> Agenda:
        """The same work for some rows of the files, done in the first rows of the arrays."""

        def pieces(whole: list[Piece]) -> list[Piece]:
            return [Piece(storage, start + first * (a.nbytes // len(a)), a[:height]) for storage, start, a in whole]

        steps = [
            Step(function, tuple(a[:height] for a in outputs), tuple(a[:height] for a in inputs))
            for function, outputs, inputs in self.steps
        ]
        return Agenda(pieces(self.reads), steps, pieces(self.writes))
