"""A file to be written: its bytes are known except for some extents that are streamed in, and their CRCs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from megatron_ext.core.views import Storage

Extent = tuple[int, Storage]  # (byte offset, the tensor data that lies there)
Content = bytes | memoryview


class Trailers(Protocol):
    """The bytes of a file that depend on its extents' CRCs. A CRC follows its data, and no size depends on it."""

    @property
    def tail_offset(self) -> int:
        """Where the tail starts."""

    def after(self, index: int, crc: int) -> bytes:
        """All from the end of the extent with this index and CRC to the next extent, or to the tail."""

    def tail(self, crcs: Sequence[int]) -> bytes:
        """The end of the file, from each extent's CRC."""


@dataclass(frozen=True)
class Output:
    """One file of the target: a head, and then extents of tensor data. Without trailers, they have no gaps."""

    nbytes: int
    head: Sequence[Content]  # end to end. It is in pieces so that files can share some
    extents: Sequence[Extent] = ()  # in the order of their offsets
    trailers: Trailers | None = None

    def holding(self, *storages: Storage) -> Output:
        """The same file around other data, of the same types and sizes."""
        byte_offsets = [byte_offset for byte_offset, _ in self.extents]
        return replace(self, extents=list(zip(byte_offsets, storages, strict=True)))


def literal(content: bytes) -> Output:
    """A file whose bytes are all known."""
    return Output(len(content), [content])


def raw(storage: Storage) -> Output:
    """A file that is one storage and nothing else."""
    return Output(storage.nbytes, head=(), extents=[(0, storage)])
