"""The record of finished batches, from which a stopped run continues.

Each process appends JSON lines to a file of its own: a receipt after each batch, and a mark whenever all
that it wrote before is known to be on disk. Receipts with no later mark are believed only after their bytes
have been read back, and so are those for a file that changed after the journal's last entry.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from megatron_ext.engine.checksums import Span
from megatron_ext.engine.reader import Stamp
from megatron_ext.engine.stream import Receipt
from megatron_ext.storage.access import open_private
from megatron_ext.storage.files import sync

_MARK = b'"synced"\n'
_SYNC_SECONDS = 30


class Journal:
    def __init__(self, path: Path, data: Path, fsync: bool) -> None:
        self.file = open(path, "xb", opener=open_private)  # noqa: SIM115 (closed by close)
        self.data, self.fsync = data, fsync
        self.unsynced: set[str] = set()
        self.synced_at = time.monotonic()
        self.lock = threading.Lock()

    def record(self, receipt: Receipt) -> None:
        line = json.dumps([receipt.batch, receipt.written, receipt.read], separators=(",", ":"))
        paths = {path for (path, _), _ in receipt.written}
        with self.lock:
            self.file.write(line.encode() + b"\n")
            self.file.flush()
            self.unsynced |= paths
            if time.monotonic() - self.synced_at > _SYNC_SECONDS:
                self._sync()

    def _sync(self) -> None:
        if self.fsync:
            while self.unsynced:
                sync(self.data / self.unsynced.pop())
            self.file.write(_MARK)
            self.file.flush()
            os.fsync(self.file.fileno())
        self.synced_at = time.monotonic()

    def close(self) -> None:
        with self.file:
            self._sync()


def last_entry_ns(folder: Path) -> int:
    """When any process last wrote to its journal, by the file system's clock."""
    return max((path.stat().st_mtime_ns for path in folder.iterdir()), default=0)


def receipts(folder: Path) -> Iterator[tuple[Receipt, bool]]:
    """Every receipt, and whether its bytes were synced. A torn line ends a file."""
    for path in sorted(folder.iterdir()):
        with open(path, "rb") as file:
            last_mark = max((number for number, line in enumerate(file) if line == _MARK), default=-1)
            file.seek(0)
            for number, line in enumerate(file):
                if line == _MARK:
                    continue
                try:
                    batch, written, read = json.loads(line)
                    receipt = Receipt(
                        batch,
                        [((sink[0], sink[1]), [Span(*span) for span in spans]) for sink, spans in written],
                        [(Stamp(*key), [Span(*span) for span in spans]) for key, spans in read],
                    )
                except (ValueError, TypeError):
                    break
                yield receipt, number < last_mark
