"""The operations on a checkpoint's files. Those that read take a URL too."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from megatron_ext.storage.local_store import LocalStore
from megatron_ext.storage.remote import RemotePath, as_path


class Store(Protocol):
    """One thread's access to the files of checkpoints. Failures are raised as OSError.

    A result is written under a hidden name: `begin`, `put` and `finish` for each file, then one `commit`.
    The steps for one file may be taken by different threads and ranks, each through a store of its own.
    """

    def list_names(self, folder: Path) -> list[str]:
        """The names of a folder's entries, sorted."""

    def open_stream(self, path: Path) -> BinaryIO:
        """A seekable file, for a parser that finds its own way through a header."""

    def read_range(self, path: str, byte_offset: int, nbytes: int, buffers: Sequence[memoryview]) -> bool:
        """Fills the buffers, `nbytes` in all, from this byte of the file on. False if the file ends before that."""

    def begin(self, path: str, nbytes: int, mode: int) -> None:
        """Makes a file of this size. Each of its writers may call it: what another has put there stays."""

    def put(self, path: str, byte_offset: int, nbytes: int, buffers: Sequence[memoryview]) -> None:
        """Writes the buffers, `nbytes` in all, as the whole pages of a file that start at this byte."""

    def finish(self, path: str) -> None:
        """Makes a file durable, once all its parts have been put."""

    def commit(self, staged: Path, target: Path, markers: Collection[str] = ()) -> None:
        """Gives a finished file or folder its real name. If that takes several steps, the `markers` appear last."""

    def close(self) -> None:
        """Lets go of all open files. Network file systems report failed writes here."""


class _AnyStore(LocalStore):
    """It reads URLs too. Writing to one is another matter: see uploads.py."""

    def list_names(self, folder: Path) -> list[str]:
        return folder.names() if isinstance(folder, RemotePath) else super().list_names(folder)

    def open_stream(self, path: Path) -> BinaryIO:
        return path.stream() if isinstance(path, RemotePath) else super().open_stream(path)

    def read_range(self, path: str, byte_offset: int, nbytes: int, buffers: Sequence[memoryview]) -> bool:
        remote_path = None if path.startswith("/") else as_path(path)
        if not isinstance(remote_path, RemotePath):
            return super().read_range(path, byte_offset, nbytes, buffers)
        content = memoryview(remote_path.read_range(byte_offset, nbytes))
        if len(content) < nbytes:
            return False
        for buffer in buffers:
            buffer[:] = content[: len(buffer)]
            content = content[len(buffer) :]
        return True


def open_store(open_files: int = 1, fsync: bool = True) -> Store:
    """A store that keeps at most `open_files` open for reading, and as many for writing.

    Without `fsync`, what is finished or committed may not survive a power cut.
    """
    return _AnyStore(open_files, fsync)
