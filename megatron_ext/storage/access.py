"""Who may read the output: nobody who could not read all of the source."""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700
OPEN_FILE = 0o666  # leaves it all to the umask

# The bits of one class of users. A mode has those of the group at bit 3, and those of all others at bit 0.
_READ = 4
_WRITE = 2
_ENTER = 1


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the closest folder above it that exists."""
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


@dataclass(frozen=True)
class Modes:
    """What to create files and folders with. The umask still applies."""

    file: int
    folder: int


@dataclass(frozen=True)
class _Restriction:
    """What a source file, or a folder above one, lets its group and all others do with the data."""

    gid: int
    group_bits: int
    other_bits: int


def _has_acl(path: Path) -> bool:
    with suppress(AttributeError, OSError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _restriction(path: Path, needed_bits: int) -> _Restriction:
    """Users who lack any of `needed_bits` on the path can do nothing with the data."""
    status = path.stat()

    def allowed(bits: int) -> int:
        if bits & needed_bits != needed_bits:
            return 0
        if stat.S_ISDIR(status.st_mode):
            return _READ | _WRITE
        return bits & (_READ | _WRITE)

    group_bits = allowed(status.st_mode >> 3)
    other_bits = allowed(status.st_mode)
    if group_bits != other_bits and _has_acl(path):  # the group's bits are then only a limit for named users
        group_bits &= other_bits
    return _Restriction(status.st_gid, group_bits, other_bits)


def _group_of_new_entries(folder: Path) -> int:
    status = folder.stat()
    if status.st_mode & stat.S_ISGID or sys.platform != "linux":
        return status.st_gid
    return os.getegid()


class Access:
    """The permissions that all source files have in common, with those of the folders that lead to them."""

    def __init__(self, sources: Iterable[Path], target: Path) -> None:
        files = {source.resolve() for source in sources}
        above_target = set(target.parents)  # these guard the output as they guard the source
        holding_folders = {file.parent for file in files} - above_target
        higher_folders: set[Path] = set()
        for folder in holding_folders:
            higher_folders.update(folder.parents)
        higher_folders -= above_target

        self._restrictions = {_restriction(file, _READ) for file in files}
        self._restrictions.update(_restriction(folder, _READ | _ENTER) for folder in holding_folders)
        self._restrictions.update(_restriction(folder, _ENTER) for folder in higher_folders)

    def modes_in(self, folder: Path) -> Modes:
        """The modes for new entries of `folder`. Their owner can always write and remove them."""
        gid = _group_of_new_entries(folder)
        group_bits = _READ | _WRITE
        other_bits = _READ | _WRITE
        for restriction in self._restrictions:
            if restriction.gid == gid:
                group_bits &= restriction.group_bits
                other_bits &= restriction.other_bits
            else:  # anyone may be inside the source's group, or outside it
                everyones_bits = restriction.group_bits & restriction.other_bits
                group_bits &= everyones_bits
                other_bits &= everyones_bits
        file_mode = PRIVATE_FILE | (group_bits << 3) | other_bits
        enter_bits = (file_mode & 0o444) >> 2  # whoever may read the files may enter the folders
        return Modes(file_mode, file_mode | enter_bits)

    def make_parents(self, path: Path) -> None:
        """Creates the missing folders above `path`."""
        for folder in reversed(path.parents):
            if not folder.is_dir():
                folder.mkdir(self.modes_in(folder.parent).folder, exist_ok=True)


def mode_to_replace(files: Iterable[Path]) -> int:
    """The mode for a new file that is to be no more readable than those which it replaces."""
    mode = OPEN_FILE
    for file in files:
        if file.exists():
            mode &= file.stat().st_mode | PRIVATE_FILE
    return mode


def stand_in_for(folder: Path, original: Path) -> None:
    """Makes new entries of `folder` get the group and the default ACL that they would get in `original`.

    The folder itself stays private.
    """
    status = original.stat()
    inherits_group_bit = status.st_mode & stat.S_ISGID
    if inherits_group_bit:
        with suppress(OSError):  # a group that the user is not in, or a file system without owners
            os.chown(folder, -1, status.st_gid)
    with suppress(OSError):
        shutil.copystat(original, folder)
        folder.chmod(PRIVATE_FOLDER | inherits_group_bit)


@contextmanager
def creating_at_most(mode: int) -> Iterator[None]:
    """Narrows the umask for a while, for files that another library creates."""
    users_umask = os.umask(0o077)  # it can be read only by setting it
    os.umask(users_umask | (0o777 & ~mode))
    try:
        yield
    finally:
        os.umask(users_umask)


def narrow(path: Path, mode: int) -> None:
    """Takes away the permissions that `mode` does not have."""
    present_mode = stat.S_IMODE(path.stat().st_mode)
    excess_bits = present_mode & 0o777 & ~mode
    if excess_bits:
        with suppress(PermissionError):  # some file systems have one fixed mode
            path.chmod(present_mode & (mode | stat.S_ISGID))
