"""Sends output to the disk while the rest is being made, and frees its page cache for reuse.

Little is then left for the final sync, and a job's memory does not fill with bytes that nobody will read.
It is only advice to the kernel: the writers never wait for it, and its failures change nothing.
"""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from megatron_ext.containers.descriptors import Descriptors
from megatron_ext.executor.stream import Receipt

_PASSES = 5  # over each batch, since only pages that have reached the disk can be freed
_SMALLEST_BYTES = 256 << 10
_OPEN_FILES = 128


class Writeback:
    def __init__(self, data: Path) -> None:
        self.data = str(data)
        self.thread = ThreadPoolExecutor(1)
        self.files = Descriptors(os.O_RDONLY, _OPEN_FILES)
        self.recent: deque[list[tuple[str, int, int]]] = deque(maxlen=_PASSES)

    def follow(self, receipt: Receipt) -> None:
        if hasattr(os, "posix_fadvise"):
            self.thread.submit(self._advance, receipt)

    def _advance(self, receipt: Receipt) -> None:
        """The same advice starts the writing of dirty pages, and later frees them."""
        self.recent.append(
            [
                (f"{self.data}/{path}", byte_offset + start, stop - start)
                for (path, byte_offset), spans in receipt.written
                for start, stop, _ in spans
                if stop - start >= _SMALLEST_BYTES
            ]
        )
        with suppress(OSError):
            for ranges in self.recent:
                for path, start, nbytes in ranges:
                    os.posix_fadvise(self.files[path], start, nbytes, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        self.files.close()
