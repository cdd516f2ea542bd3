"""A private file to which one process appends lines, and which outlives that process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from megatron_ext.storage.access import PRIVATE_FILE


class LineLog:
    """A new log, open for appending."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE_FILE)
        self._file = os.fdopen(descriptor, "wb")

    def append(self, line: bytes) -> None:
        """Adds a line, which ends in a newline. From then on it survives a kill, but not yet a power cut."""
        self._file.write(line)
        self._file.flush()

    def sync(self) -> None:
        """Waits until all lines are on the disk."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Closes the file, without syncing it."""
        self._file.close()


def read_lines(path: Path) -> Iterator[bytes]:
    """A log's lines, with their newlines. The last may be torn."""
    with open(path, "rb") as file:
        yield from file
