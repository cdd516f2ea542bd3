"""A file to be written: its bytes are known except for some extents that are streamed in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_ext.core.views import Storage

Extent = tuple[int, Storage]  # (byte offset, the tensor data that lies there)
Patches = list[tuple[int, bytes]]  # (byte offset, content)


@dataclass(frozen=True)
class Output:
    """One file of the target: extents of tensor data, and the frame of headers around them.

    The frame is written last, so an unfinished file opens in no reader.
    """

    nbytes: int
    extents: Sequence[Extent]
    frame: Callable[[Sequence[int]], Patches]  # gives all bytes outside the extents, from each extent's CRC

    def holding(self, *storages: Storage) -> Output:
        """The same file around other data, of the same types and sizes."""
        byte_offsets = [byte_offset for byte_offset, _ in self.extents]
        return Output(self.nbytes, list(zip(byte_offsets, storages, strict=True)), self.frame)


def literal(content: bytes) -> Output:
    """A file whose bytes are all known."""
    return Output(len(content), extents=(), frame=lambda crcs: [(0, content)])


def raw(storage: Storage) -> Output:
    """A file that is one storage and nothing else."""
    return Output(storage.nbytes, extents=[(0, storage)], frame=lambda crcs: [])
