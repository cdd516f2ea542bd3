"""Locks on files, which the system releases when their process dies."""

from __future__ import annotations

import errno
import fcntl
import os
from pathlib import Path

from megatron_ext.storage.access import PRIVATE_FILE

_HELD = (errno.EWOULDBLOCK, errno.EACCES)


class NoLocksError(OSError):
    """The file system cannot lock files."""


class Locks:
    """The locks that one run holds, until `close`. None of the methods waits for another process."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []

    def take(self, path: Path) -> bool:
        """Makes the file if need be, and locks it. False if another process holds it."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        self._descriptors.append(descriptor)
        return _try_lock(descriptor, fcntl.LOCK_EX)

    def holds(self, path: Path) -> bool:
        """Whether the file at this path is one that was taken here. It may have been replaced since."""
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return False
        return any(os.path.samestat(os.fstat(descriptor), status) for descriptor in self._descriptors)

    def close(self) -> None:
        """Releases every lock."""
        while self._descriptors:
            os.close(self._descriptors.pop())


def is_held(path: Path) -> bool:
    """Whether a process has taken the lock on this file. Any number of others may ask at once."""
    try:
        with open(path, "rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _HELD:
            return False
        raise NoLocksError(error.errno, error.strerror) from error  # each file system has its own code for this
    return True
