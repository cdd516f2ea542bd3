"""Sends output to the disk while the rest is being made, and frees its page cache for reuse.

Little is then left for the final sync, and a job's memory does not fill with bytes that nobody will read.
A run that is not synced leaves its last bytes in the cache: nothing waits for them, or would reuse their pages.
It is only advice to the kernel: the writers never wait for it, and its failures change nothing.
"""

from __future__ import annotations

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from megatron_ext.engine.journal import Receipt
from megatron_ext.storage.page_cache import TAKES_ADVICE, FileRange, PageCache

# A batch is released when it is this many batches old. The first time starts the writing. Only pages that have
# reached the disk can be freed, and the disk may lag, so it is tried again and again.
_AGES_IN_BATCHES = (1, 2, 3, 5, 8, 13, 21)
_SMALLEST_RANGE_BYTES = 256 << 10
_TAIL_BYTES = 512 << 20  # a longer tail needs more fresh memory, and gives no steady gain


class Writeback:
    """Follows the writers of the files under `data`, on a thread of its own."""

    def __init__(self, data: Path, open_files: int, fsync: bool) -> None:
        self._data = data
        self._fsync = fsync
        self._page_cache = PageCache(open_files)
        self._thread = ThreadPoolExecutor(1)
        self._is_closed = False
        self._recent_batches: deque[list[FileRange]] = deque(maxlen=max(_AGES_IN_BATCHES))

    def follow(self, receipt: Receipt, left_bytes: int) -> None:
        """Takes note of a finished batch, after which `left_bytes` are still to be written."""
        if TAKES_ADVICE:
            stays_cached = not self._fsync and left_bytes < _TAIL_BYTES
            with suppress(RuntimeError):  # no further thread may be started
                self._thread.submit(self._advance, receipt, stays_cached)

    def close(self) -> None:
        """Stops at once, and drops the advice that has not been given yet."""
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)
        self._page_cache.close()

    def _advance(self, receipt: Receipt, stays_cached: bool) -> None:
        if stays_cached:
            self._recent_batches.append([])  # earlier batches still grow older
        else:
            self._recent_batches.append(self._large_ranges(receipt))
        for age in reversed(_AGES_IN_BATCHES):
            if age > len(self._recent_batches):
                continue
            for file_range in self._recent_batches[-age]:
                if self._is_closed:  # each release may wait for the disk
                    return
                self._page_cache.release(file_range)

    def _large_ranges(self, receipt: Receipt) -> list[FileRange]:
        ranges = []
        for name, spans in receipt.written:
            path = f"{self._data}/{name}"
            for span in spans:
                nbytes = span.stop - span.start
                if nbytes >= _SMALLEST_RANGE_BYTES:
                    ranges.append(FileRange(path, span.start, nbytes))
        return ranges
