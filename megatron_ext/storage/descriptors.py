"""Open files, and positioned transfers between them and arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence


class Descriptors(dict[str, int]):
    """The files that were opened last, by path. Looking one up opens it if need be, and may close another."""

    def __init__(self, flags: int, limit: int) -> None:
        self.flags, self.limit = flags, limit

    def __missing__(self, path: str) -> int:
        if len(self) >= self.limit:
            os.close(self.pop(next(iter(self))))
        self[path] = os.open(path, self.flags)
        return self[path]

    def close(self) -> None:
        while self:
            os.close(self.popitem()[1])


def transfer(
    call: Callable[..., int], descriptor: int, buffers: Sequence[memoryview], byte_offset: int, nbytes: int
) -> bool:
    """preadv or pwritev of all `nbytes` of the buffers, repeated after short transfers. False if the file ended."""
    while (done := call(descriptor, buffers, byte_offset)) < nbytes:
        if done == 0:
            return False
        byte_offset, nbytes = byte_offset + done, nbytes - done
        for whole, buffer in enumerate(buffers):
            if done < len(buffer):
                buffers = [buffer[done:], *buffers[whole + 1 :]]
                break
            done -= len(buffer)
    return True
