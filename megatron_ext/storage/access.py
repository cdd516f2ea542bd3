"""Who may read the output: nobody who could not read all of the source."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
_READ, _WRITE, _ENTER = 4, 2, 1


def open_private(path: str | Path, flags: int) -> int:
    """An opener for files that only their owner needs."""
    return os.open(path, flags, PRIVATE_FILE)


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the closest folder above it that exists."""
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


@dataclass(frozen=True)
class Modes:
    """What to create files and folders with. The umask still applies."""

    file: int
    folder: int


@dataclass(frozen=True)
class _Gate:
    """What a source file, or a folder above one, lets its group and all others do with the data."""

    gid: int
    group_bits: int
    other_bits: int


def _has_acl(path: Path) -> bool:
    with suppress(AttributeError, OSError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _gate(path: Path, needed_bits: int) -> _Gate:
    status = path.stat()

    def allowed(bits: int) -> int:
        if bits & needed_bits != needed_bits:
            return 0
        if stat.S_ISDIR(status.st_mode):
            return _READ | _WRITE
        return bits & (_READ | _WRITE)

    group_bits, other_bits = allowed(status.st_mode >> 3), allowed(status.st_mode)
    if group_bits != other_bits and _has_acl(path):  # the group's bits are then only a limit for named users
        group_bits &= other_bits
    return _Gate(status.st_gid, group_bits, other_bits)


def _group_of_new_entries(folder: Path) -> int:
    status = folder.stat()
    if status.st_mode & stat.S_ISGID or sys.platform != "linux":
        return status.st_gid
    return os.getegid()


class Access:
    """The permissions that all source files have in common, with those of the folders that lead to them."""

    def __init__(self, sources: Iterable[Path], target: Path) -> None:
        files = {source.resolve() for source in sources}
        shared = set(target.parents)  # these guard the output as they guard the source
        homes = {file.parent for file in files} - shared
        above = {folder for home in homes for folder in home.parents} - shared
        self._gates = {_gate(file, _READ) for file in files}
        self._gates |= {_gate(home, _READ | _ENTER) for home in homes}
        self._gates |= {_gate(folder, _ENTER) for folder in above}

    def modes_in(self, folder: Path) -> Modes:
        """For new entries of `folder`. Their owner can always write and remove them."""
        gid = _group_of_new_entries(folder)
        group_bits = other_bits = _READ | _WRITE
        for gate in self._gates:
            if gate.gid == gid:
                group_bits &= gate.group_bits
                other_bits &= gate.other_bits
            else:  # anyone may be inside the source's group, or outside it
                group_bits &= gate.group_bits & gate.other_bits
                other_bits &= gate.group_bits & gate.other_bits
        file_mode = PRIVATE_FILE | group_bits << 3 | other_bits
        may_enter = (file_mode & 0o444) >> 2
        return Modes(file_mode, file_mode | may_enter)

    def make_parents(self, path: Path) -> None:
        """Creates the missing folders above `path`."""
        for folder in reversed(path.parents):
            if not folder.is_dir():
                folder.mkdir(self.modes_in(folder.parent).folder, exist_ok=True)


@contextmanager
def creating_at_most(mode: int) -> Iterator[None]:
    """Narrows the umask for a while, for files that another library creates."""
    before = os.umask(0o077)
    os.umask(before | 0o777 & ~mode)
    try:
        yield
    finally:
        os.umask(before)


def narrow(path: Path, mode: int) -> None:
    """Takes away the permissions that `mode` does not have."""
    present = stat.S_IMODE(path.stat().st_mode)
    if present & 0o777 & ~mode:
        with suppress(PermissionError):  # some file systems have one fixed mode
            path.chmod(present & (mode | stat.S_ISGID))
