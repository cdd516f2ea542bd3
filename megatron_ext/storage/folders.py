"""Looking at folders and at what they hold, and following the links in them."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from megatron_ext.core.errors import CheckpointError
from megatron_ext.storage.remote import RemotePath
from megatron_ext.storage.store import open_store

_BLOCK_BYTES = 512  # the unit of st_blocks, on every file system
_LITTER = re.compile(
    r"\._.*|\.DS_Store|Icon\r|__MACOSX|\.AppleDouble|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier"
    r"|\.ipynb_checkpoints|\.nfs[0-9a-f]{16,}",
    re.DOTALL,
)


def names_in(folder: Path) -> list[str]:
    """The names of a folder's entries, sorted. A failure is an OSError."""
    return open_store().list_names(folder)


def is_litter(name: str) -> bool:
    """Whether a desktop, an archiver, Jupyter or NFS has left a file of this name behind."""
    return _LITTER.fullmatch(name) is not None


def entries(folder: Path) -> list[Path]:
    """The paths of a source folder's entries, sorted and without litter. A failure is a refusal."""
    try:
        return [folder / name for name in names_in(folder) if not is_litter(name)]
    except OSError as error:
        raise CheckpointError(f"Cannot list {folder}: {error.strerror}. Check the path.") from error


def leads_back(link: Path) -> bool:
    """Whether a link to a folder leads to one of the folders above it, so that following it would never end."""
    linked_folder = link.resolve()
    return any(folder.resolve().is_relative_to(linked_folder) for folder in link.absolute().parents)


def files_under(path: Path) -> list[Path]:
    """The file itself, or those in the folder. Links are followed, unless they lead back."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        return []
    if path.is_symlink() and leads_back(path):
        return []
    files = []
    for entry in entries(path):
        files += files_under(entry)
    return files


def links_under(path: Path) -> list[Path]:
    """The links in a folder and in its own subfolders, sorted."""
    links: list[Path] = []
    if isinstance(path, RemotePath):
        return links
    for folder, folder_names, file_names in os.walk(path):
        for name in folder_names + file_names:
            entry = Path(folder, name)
            if entry.is_symlink():
                links.append(entry)
    return sorted(links)


def file_names_under(folder: Path) -> list[str]:
    """The files that a folder and its own subfolders hold, by their paths inside it."""
    if isinstance(folder, RemotePath):
        return ["/".join(path.parts[len(folder.parts) :]) for path in files_under(folder)]
    names = []
    for parent, _, file_names in os.walk(folder):
        names += [os.path.relpath(f"{parent}/{name}", folder) for name in file_names]
    return names


def is_link(path: Path) -> bool:
    """Whether there is a symbolic link at the path, wherever it leads."""
    return path.is_symlink()


def is_file(path: Path) -> bool:
    """Whether there is a file at the path, or a link to one."""
    return path.is_file()


def is_folder(path: Path) -> bool:
    """Whether there is a folder at the path, or a link to one."""
    return path.is_dir()


def is_listable(path: Path) -> bool:
    """Whether there is a folder that we may list."""
    return path.is_dir() and (isinstance(path, RemotePath) or os.access(path, os.R_OK))


def exists(path: Path) -> bool:
    """Whether there is anything at the path."""
    return path.exists()


def is_same(a: Path, b: Path) -> bool:
    """Whether two paths lead to one file or folder."""
    return a == b if isinstance(a, RemotePath) or isinstance(b, RemotePath) else a.samefile(b)


def real_path(path: Path) -> Path:
    """The absolute path, with every link followed."""
    return path if isinstance(path, RemotePath) else Path(os.path.realpath(path))


def matching(folder: Path, pattern: str) -> list[Path]:
    """The paths under a folder that match a glob pattern, sorted and without litter."""
    found = folder.matching(pattern) if isinstance(folder, RemotePath) else folder.glob(pattern)
    return sorted(path for path in found if not is_litter(path.name))


def size_of(path: Path) -> int:
    """A file's size in bytes."""
    return path.stat().st_size


def allocated_bytes(folder: Path) -> int:
    """The disk space that the files under a folder take. Their holes take none, and nor does a missing folder."""
    if not folder.is_dir():
        return 0
    blocks = sum(path.stat().st_blocks for path in folder.rglob("*") if path.is_file())
    return blocks * _BLOCK_BYTES


def free_bytes(folder: Path) -> int | None:
    """The space that is left in the file system of a folder. None if it does not tell, as many FUSE mounts do not."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None


def absolute(path: Path) -> Path:
    """The path from the root, without '..'. Links are not followed, so folders keep the names that the user gave."""
    return path if isinstance(path, RemotePath) else Path(os.path.abspath(path))
