"""Making, replacing and removing small files and folders. Failures are raised as OSError."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path

from megatron_ext.storage.descriptors import sync


def make_folder(path: Path, mode: int = 0o777, *, parents: bool = False, exist_ok: bool = False) -> None:
    """Makes a folder. The umask still applies to the mode."""
    path.mkdir(mode, parents, exist_ok)


def write_file(path: Path, content: bytes, mode: int) -> None:
    """Writes a file in place, so a reader may see only a part of it. The mode counts if the file is new."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(content)


def replace_file(path: Path, content: bytes, mode: int, temporary: Path, fsync: bool) -> None:
    """Writes a file so that a reader sees the old content or the new. `temporary` is in the same file system."""
    remove_file(temporary)
    write_file(temporary, content, mode)
    if fsync:
        sync(temporary)
    os.replace(temporary, path)
    if fsync:
        sync(path.parent)


def rename_folder_if_first(folder: Path, new_path: Path) -> bool:
    """Renames a folder that is not empty. False if another process has taken the folder or the name.

    Of many processes on many nodes just one succeeds, even where locks do not reach from node to node.
    """
    try:
        os.rename(folder, new_path)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            return False
        raise
    return True


def remove_file(path: Path) -> None:
    """Removes a file or a link, if there is one."""
    path.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Removes whatever is at the path: a file, a link, or a folder with all that it holds."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        remove_file(path)


def discard_folder(path: Path) -> None:
    """Removes as much of a folder as can be removed, and never raises."""
    shutil.rmtree(path, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Creates the file, or replaces what it holds. It is neither atomic nor synced."""
    path.write_text(text)
