"""The files that a writing command reads while it plans, each as it was before its first byte was read.

A plan holds offsets and run state from those reads. If a file changes afterwards, the result would mix two saves.
"""

from __future__ import annotations

import os
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple


class FileVersion(NamedTuple):
    """What shows that a file has been written to, without reading it."""

    nbytes: int
    modified_ns: int
    changed_ns: int  # also moves when a copy keeps the modification time

    @staticmethod
    def of(status: os.stat_result) -> FileVersion:
        """The version that a file had when this status was taken."""
        return FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


FirstReads = dict[Path, FileVersion]
_recording: ContextVar[FirstReads | None] = ContextVar("first_reads", default=None)


def version_of(path: Path) -> FileVersion:
    """The version that a file has now."""
    return FileVersion.of(path.stat())


def start() -> None:
    """Begins a new record, for the calling thread."""
    _recording.set({})


def note(path: Path, status: os.stat_result) -> None:
    """Records a file that is about to be read, if a record is being kept."""
    record = _recording.get()
    if record is not None:
        record.setdefault(path, FileVersion.of(status))


def stop() -> FirstReads:
    """Ends the record, and gives it."""
    record = _recording.get()
    _recording.set(None)
    if record is None:
        return {}
    return record


def changed(record: FirstReads) -> list[Path]:
    """The files that are no longer as they were first read."""
    paths = []
    for path, first_version in record.items():
        if not path.exists() or version_of(path) != first_version:
            paths.append(path)
    return paths
