"""The `Store` for folders in a mounted file system, be it a disk or NFS or Lustre."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

from megatron_ext.storage import mounts
from megatron_ext.storage.descriptors import Descriptors, sync, transfer

_SMALLEST_RESERVED_BYTES = 1 << 20


class LocalStore:
    """Reads and writes by position, straight between files and arrays. `Store` says what each method is for."""

    def __init__(self, open_files: int, fsync: bool) -> None:
        self._fsync = fsync
        self._for_reading = Descriptors(os.O_RDONLY, open_files)
        self._for_writing = Descriptors(os.O_WRONLY, open_files)
        self._reserves_on_device: dict[int, bool] = {}

    def list_names(self, folder: Path) -> list[str]:
        return sorted(os.listdir(folder))

    def open_stream(self, path: Path) -> BinaryIO:
        return open(path, "rb")

    def read_range(self, path: str, byte_offset: int, nbytes: int, buffers: Sequence[memoryview]) -> bool:
        return transfer(os.preadv, self._for_reading[path], buffers, byte_offset, nbytes)

    def begin(self, path: str, nbytes: int, mode: int) -> None:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, mode)
        try:
            present_bytes = os.fstat(descriptor).st_size
            if nbytes > max(present_bytes, _SMALLEST_RESERVED_BYTES) and self._reserves_blocks(path, descriptor):
                os.posix_fallocate(descriptor, 0, nbytes)
            elif nbytes != present_bytes:
                os.ftruncate(descriptor, nbytes)
        finally:
            os.close(descriptor)

    def _reserves_blocks(self, path: str, descriptor: int) -> bool:
        """Reserving blocks nearly halves the cost of writing. Other file systems may do it by writing them."""
        device = os.fstat(descriptor).st_dev
        if device not in self._reserves_on_device:
            self._reserves_on_device[device] = mounts.is_ext4_or_xfs(Path(path))
        return self._reserves_on_device[device]

    def put(self, path: str, byte_offset: int, nbytes: int, buffers: Sequence[memoryview]) -> None:
        transfer(os.pwritev, self._for_writing[path], buffers, byte_offset, nbytes)

    def finish(self, path: str) -> None:
        self._sync(Path(path))

    def commit(self, staged: Path, target: Path, markers: Collection[str] = ()) -> None:
        self._move(staged, target, markers)
        self._sync(target.parent)

    def _move(self, staged: Path, target: Path, markers: Collection[str] = ()) -> None:
        """One rename, unless the target is a folder already. That folder stays itself, with its other files."""
        if not (staged.is_dir() and target.is_dir()):
            os.rename(staged, target)
            return
        for name in sorted(os.listdir(staged), key=lambda name: name in markers):
            self._move(staged / name, target / name)
        self._sync(target)

    def _sync(self, path: Path) -> None:
        if self._fsync:
            sync(path)

    def close(self) -> None:
        self._for_reading.close()
        self._for_writing.close()
