"""A file to be written: its bytes are known except for some extents that are streamed in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_ext.core.views import Storage

Patches = list[tuple[int, bytes]]  # (byte offset, content)


@dataclass(frozen=True)
class Output:
    """`extents` holds (byte offset, storage). `frame` gives all other bytes, from the extents' CRCs.

    The frame is written last, so an unfinished file opens in no reader.
    """

    nbytes: int
    extents: Sequence[tuple[int, Storage]]
    frame: Callable[[Sequence[int]], Patches]

    def holding(self, *storages: Storage) -> Output:
        """The same file around other data, of the same types and sizes."""
        extents = [(byte_offset, new) for (byte_offset, _), new in zip(self.extents, storages, strict=True)]
        return Output(self.nbytes, extents, self.frame)


def literal(content: bytes) -> Output:
    return Output(len(content), (), lambda crcs: [(0, content)])


def raw(storage: Storage) -> Output:
    return Output(storage.nbytes, [(0, storage)], lambda crcs: [])
