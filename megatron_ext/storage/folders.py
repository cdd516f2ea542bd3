"""Listing folders, and following the links in them."""

from __future__ import annotations

import os
from pathlib import Path

from megatron_ext.core.errors import CheckpointError


def entries(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError as error:
        raise CheckpointError(f"Cannot list {folder}: {error.strerror}. Check the path.") from error


def leads_back(link: Path) -> bool:
    """Whether a link to a folder leads to one of the folders above it, so that following it would never end."""
    home = link.resolve()
    return any(folder.resolve().is_relative_to(home) for folder in link.absolute().parents)


def files_under(path: Path) -> list[Path]:
    """The file itself, or those in the folder. Links are followed, unless they lead back."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    if path.is_symlink() and leads_back(path):
        return []
    return [file for entry in entries(path) for file in files_under(entry)]


def links_under(path: Path) -> list[Path]:
    """The links in a folder and in its own subfolders."""
    paths = (Path(home, name) for home, folders, files in os.walk(path) for name in (*folders, *files))
    return sorted(filter(Path.is_symlink, paths))


def is_file(path: Path) -> bool:
    """Whether there is a file at the path, or a link to one."""
    return path.is_file()


def is_folder(path: Path) -> bool:
    """Whether there is a folder at the path, or a link to one."""
    return path.is_dir()


def is_listable(path: Path) -> bool:
    """Whether there is a folder that we may list."""
    return path.is_dir() and os.access(path, os.R_OK)


def exists(path: Path) -> bool:
    """Whether there is anything at the path."""
    return path.exists()


def is_same(a: Path, b: Path) -> bool:
    """Whether two paths lead to one file or folder."""
    return a.samefile(b)


def real_path(path: Path) -> Path:
    """The absolute path, with every link followed."""
    return Path(os.path.realpath(path))


def matching(folder: Path, pattern: str) -> list[Path]:
    """The paths under a folder that match a glob pattern, sorted."""
    return sorted(folder.glob(pattern))


def size_of(path: Path) -> int:
    """A file's size in bytes."""
    return path.stat().st_size
