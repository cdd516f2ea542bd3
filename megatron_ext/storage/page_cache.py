"""Advice to the kernel on the pages that it keeps of files."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from megatron_ext.storage.descriptors import Descriptors

TAKES_ADVICE = hasattr(os, "posix_fadvise")  # macOS does not


class FileRange(NamedTuple):
    """Consecutive bytes of one file."""

    path: str
    byte_offset: int
    nbytes: int


class PageCache:
    """One thread's means of giving advice. Use it only if `TAKES_ADVICE`."""

    def __init__(self, open_files: int) -> None:
        self._descriptors = Descriptors(os.O_RDONLY, open_files)

    def release(self, file_range: FileRange) -> None:
        """Starts the writing of the range's dirty pages, and frees those that have reached the disk.

        It waits while the disk's queue is full. A failure changes nothing, and is not raised.
        """
        with suppress(OSError):
            descriptor = self._descriptors[file_range.path]
            os.posix_fadvise(descriptor, file_range.byte_offset, file_range.nbytes, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        """Closes the files that advice was given on."""
        self._descriptors.close()
