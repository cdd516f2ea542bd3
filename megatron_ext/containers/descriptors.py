"""Open files, and positioned transfers between them and arrays."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Sequence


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


def transfer(call: Callable[..., int], descriptor: int, buffers: Sequence[memoryview], byte_offset: int) -> bool:
    """preadv or pwritev, repeated after short transfers. False if the file ended."""
    while buffers:
        done = call(descriptor, buffers, byte_offset)
        if done == 0:
            return False
        byte_offset += done
        for whole, buffer in enumerate(buffers):
            if done < len(buffer):
                buffers = [buffer[done:], *buffers[whole + 1 :]]
                break
            done -= len(buffer)
        else:
            break
    return True
