"""The files that a writing command reads while it plans, each as it was before its first byte was read.

A plan holds offsets and run state from those reads. If a file changes afterwards, the result would mix two saves.
"""

from __future__ import annotations

import os
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple


class FileVersion(NamedTuple):
    nbytes: int
    modified_ns: int
    changed_ns: int  # also moves when a copy keeps the modification time

    @staticmethod
    def of(status: os.stat_result) -> FileVersion:
        return FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


FirstReads = dict[Path, FileVersion]
_recording: ContextVar[FirstReads | None] = ContextVar("first_reads", default=None)


def start() -> None:
    """Begins a new record, for the calling thread."""
    _recording.set({})


def note(path: Path, status: os.stat_result) -> None:
    """Records a file that is about to be read, if a record is being kept."""
    if (record := _recording.get()) is not None:
        record.setdefault(path, FileVersion.of(status))


def stop() -> FirstReads:
    """Ends the record, and gives it."""
    record = _recording.get()
    _recording.set(None)
    return record or {}


def changed(record: FirstReads) -> list[Path]:
    """The files that are no longer as they were first read."""
    return [path for path, version in record.items() if not path.exists() or FileVersion.of(path.stat()) != version]
