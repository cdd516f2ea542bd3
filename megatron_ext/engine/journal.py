"""The record of finished batches, from which a stopped run continues.

Each process appends JSON lines to a file of its own: a receipt after each batch, and a mark whenever all
that it wrote before is known to be on disk. Receipts with no later mark are believed only after their bytes
have been read back, and so are those for a file that changed after their journal's last entry.
"""

from __future__ import annotations

import json
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_ext.engine.checksums import Span
from megatron_ext.engine.reader import RecordedCrc
from megatron_ext.storage import first_reads, folders
from megatron_ext.storage.descriptors import sync
from megatron_ext.storage.line_log import LineLog, read_lines

_SYNC_MARK = b'"synced"\n'
_SECONDS_BETWEEN_SYNCS = 30


class Receipt(NamedTuple):
    """What one batch wrote and read. As JSON, it is a line of the journal."""

    batch_index: int
    written: list[tuple[str, list[Span]]]  # by the file's path inside the target folder
    storages: list[tuple[str, list[tuple[int, Span]]]]  # for the late pages of a file: spans of its extents, by index
    read: list[tuple[RecordedCrc, list[Span]]]

    def file_names(self) -> set[str]:
        """The target files that the batch wrote to."""
        return {name for name, _ in self.written}


class Entry(NamedTuple):
    """A receipt as it is found in a journal."""

    receipt: Receipt
    is_synced: bool  # whether its bytes were known to be on disk
    last_entry_ns: int  # when that journal was last written to, by the file system's clock


class Journal:
    """This process's file in `folder`, for batches that are written under `data`. Any thread may use it."""

    def __init__(self, folder: Path, launch_name: str, data: Path, fsync: bool) -> None:
        self._log = LineLog(folder / f"{launch_name}.{uuid.uuid4().hex}")
        self._data = data
        self._fsync = fsync
        self._unsynced_files: set[str] = set()
        self._synced_at = time.monotonic()
        self._lock = threading.Lock()

    def record(self, receipt: Receipt) -> None:
        """Records that all bytes of a batch have been written."""
        line = json.dumps(receipt, separators=(",", ":")).encode() + b"\n"
        file_names = receipt.file_names()
        with self._lock:
            self._log.append(line)
            self._unsynced_files |= file_names
            if time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS:
                self._sync()

    def close(self) -> None:
        """Syncs what was recorded, and closes the file."""
        try:
            self._sync()
        finally:
            self._log.close()

    def _sync(self) -> None:
        if self._fsync:
            while self._unsynced_files:
                sync(self._data / self._unsynced_files.pop())
            self._log.append(_SYNC_MARK)
            self._log.sync()
        self._synced_at = time.monotonic()


def entries(folder: Path, except_launch: str | None = None) -> Iterator[Entry]:
    """Every receipt of every process, but for those of the launch with this name."""
    for name in folders.names_in(folder):
        if name.partition(".")[0] != except_launch:
            yield from _entries_of_file(folder / name)


def _entries_of_file(path: Path) -> Iterator[Entry]:
    last_entry_ns = first_reads.version_of(path).modified_ns
    last_mark = -1
    for number, line in enumerate(read_lines(path)):
        if line == _SYNC_MARK:
            last_mark = number
    for number, line in enumerate(read_lines(path)):
        if line == _SYNC_MARK:
            continue
        try:
            receipt = parse_receipt(line)
        except (ValueError, TypeError):  # a torn line ends the file
            return
        yield Entry(receipt, number < last_mark, last_entry_ns)


def parse_receipt(line: bytes) -> Receipt:
    """From its JSON."""
    batch_index, written, storages, read = json.loads(line)
    return Receipt(
        batch_index,
        [(name, _parse_spans(spans)) for name, spans in written],
        [(name, [(index, Span(*fields)) for index, fields in spans]) for name, spans in storages],
        [(RecordedCrc(*fields), _parse_spans(spans)) for fields, spans in read],
    )


def _parse_spans(spans: list[list[int]]) -> list[Span]:
    return [Span(*fields) for fields in spans]
