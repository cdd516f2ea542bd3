"""Sends output to the disk while the rest is being made, and frees its page cache for reuse.

Little is then left for the final sync, and a job's memory does not fill with bytes that nobody will read.
A run that is not synced leaves its last bytes in the cache: nothing waits for them, or would reuse their pages.
It is only advice to the kernel: the writers never wait for it, and its failures change nothing.
"""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from megatron_ext.engine.checksums import Span
from megatron_ext.engine.stream import Receipt, Sink
from megatron_ext.storage.descriptors import Descriptors

_AGES = (1, 2, 3, 5, 8, 13, 21)  # in batches. Only pages that have reached the disk can be freed, and it may lag
_SMALLEST_BYTES = 256 << 10
_TAIL_BYTES = 512 << 20  # a longer tail needs more fresh memory, and gives no steady gain


class Writeback:
    def __init__(self, data: Path, open_files: int, fsync: bool) -> None:
        self.files = Descriptors(os.O_RDONLY, open_files)
        self.data, self.fsync = str(data), fsync
        self.thread, self.closed = ThreadPoolExecutor(1), False
        self.recent: deque[list[tuple[str, int, int]]] = deque(maxlen=max(_AGES))

    def follow(self, receipt: Receipt, left_bytes: int) -> None:
        """`left_bytes` are still to be written after this batch."""
        if hasattr(os, "posix_fadvise"):
            self.thread.submit(self._advance, receipt.written if self.fsync or left_bytes >= _TAIL_BYTES else [])

    def _advance(self, written: list[tuple[Sink, list[Span]]]) -> None:
        """The same advice starts the writing of dirty pages, and later frees them."""
        self.recent.append(
            [
                (f"{self.data}/{path}", byte_offset + start, stop - start)
                for (path, byte_offset), spans in written
                for start, stop, _ in spans
                if stop - start >= _SMALLEST_BYTES
            ]
        )
        for age in reversed(_AGES):
            for path, start, nbytes in self.recent[-age] if age <= len(self.recent) else ():
                if self.closed:  # advice waits while the disk's queue is full
                    return
                with suppress(OSError):
                    os.posix_fadvise(self.files[path], start, nbytes, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self.closed = True
        self.thread.shutdown(cancel_futures=True)
        self.files.close()
