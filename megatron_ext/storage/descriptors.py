"""Open files, and positioned transfers between them and arrays."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path


class Descriptors(dict[str, int]):
    """The files that were opened last, by path. Looking one up opens it if need be, and may close the oldest."""

    def __init__(self, flags: int, limit: int) -> None:
        self.flags = flags
        self.limit = limit

    def __missing__(self, path: str) -> int:
        while True:
            if len(self) >= self.limit:
                oldest = next(iter(self))
                os.close(self.pop(oldest))
            try:
                self[path] = os.open(path, self.flags)
                return self[path]
            except OSError as error:
                if error.errno != errno.EMFILE or not self:
                    raise
                self.close()  # which leaves room for the other threads too
                self.limit = 1

    def close(self) -> None:
        """Closes all the files. Later lookups open them again."""
        while self:
            _, descriptor = self.popitem()
            os.close(descriptor)


def transfer(
    call: Callable[..., int], descriptor: int, buffers: Sequence[memoryview], byte_offset: int, nbytes: int
) -> bool:
    """Calls preadv or pwritev until all `nbytes` of the buffers have been moved. False if the file ended."""
    while (moved_bytes := call(descriptor, buffers, byte_offset)) < nbytes:
        if moved_bytes == 0:
            return False
        byte_offset += moved_bytes
        nbytes -= moved_bytes
        buffers = _without_first_bytes(buffers, moved_bytes)
    return True


def _without_first_bytes(buffers: Sequence[memoryview], nbytes: int) -> list[memoryview]:
    index = 0
    while nbytes >= len(buffers[index]):
        nbytes -= len(buffers[index])
        index += 1
    return [buffers[index][nbytes:], *buffers[index + 1 :]]


def sync(path: Path) -> None:
    """Waits until a file's bytes, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_socket(descriptor: int) -> bool:
    """Whether this process has a socket open under that number."""
    try:
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except OSError:
        return False
