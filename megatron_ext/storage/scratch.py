"""Files and folders that last only as long as a command."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from megatron_ext.storage.remote import RemotePath


@contextmanager
def folder() -> Iterator[Path]:
    """An empty folder among the system's temporary files."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextmanager
def file_beside(target: Path) -> Iterator[IO[bytes]]:
    """A hidden file on the disk that will hold `target`, which has more room than the system's temporary folder."""
    nearest_folder = None  # for a target in a bucket
    if not isinstance(target, RemotePath):
        nearest_folder = next(parent for parent in target.parents if parent.is_dir())
    with tempfile.NamedTemporaryFile(dir=nearest_folder, prefix=f".{target.name}.", suffix=".partial") as file:
        yield file
