"""Locks on files, which the system releases when their process dies."""

from __future__ import annotations

import errno
import fcntl
import os
from pathlib import Path

from megatron_ext.storage.access import PRIVATE_FILE


class NoLocksError(OSError):
    """The file system cannot lock files."""


class Locks:
    """The locks that one run holds, until `close`. None of the methods waits for another process."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []

    def take_exclusive(self, path: Path) -> bool:
        """Locks the file against all other processes. False if one of them holds it."""
        return self._lock(self._open(path), path, fcntl.LOCK_EX)

    def take_shared(self, path: Path) -> bool:
        """Locks the file together with any others that share it. False if one process holds it alone."""
        return self._lock(self._open(path), path, fcntl.LOCK_SH)

    def is_free(self, path: Path) -> bool:
        """Whether no process holds any lock on the file."""
        descriptor = self._open(path)
        if not self._lock(descriptor, path, fcntl.LOCK_EX):
            return False
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        return True

    def close(self) -> None:
        """Releases every lock."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _open(self, path: Path) -> int:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        self._descriptors.append(descriptor)
        return descriptor

    @staticmethod
    def _lock(descriptor: int, path: Path, kind: int) -> bool:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            # The last holder may have removed the file since we opened it. Our lock would then keep nobody out.
            return os.path.samestat(os.fstat(descriptor), os.stat(path))
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise NoLocksError(error.errno, error.strerror) from error
            return False
