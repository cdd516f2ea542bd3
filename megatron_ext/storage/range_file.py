"""Bytes that are read a range at a time, as a file that can seek."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any


class RangeFile(io.RawIOBase):
    """`read_range` takes a byte offset and a number of bytes, and returns fewer of them at the end."""

    def __init__(self, nbytes: int, read_range: Callable[[int, int], bytes]) -> None:
        self._nbytes = nbytes
        self._read_range = read_range
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._nbytes}[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._nbytes - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        content = self._read_range(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
