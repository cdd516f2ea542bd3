"""The one way in which a result becomes visible: it grows under a hidden name, and is moved into place when whole."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from megatron_ext.storage import changes
from megatron_ext.storage.store import open_store


class Move(NamedTuple):
    """A rename of a file or a folder."""

    old_path: Path
    new_path: Path


class Pointer(NamedTuple):
    """A small file beside the result, such as `latest`, that sends loaders to it."""

    path: Path
    content: bytes
    mode: int
    temporary: Path  # where it is written first


def partial_path(target: Path) -> Path:
    """The hidden name under which a result grows. It lies beside the target, so that a rename can reach that."""
    return target.with_name(f".{target.name}.partial")


def publish(
    staged: Path,
    target: Path,
    *,
    set_aside: Sequence[Move] = (),
    markers: Collection[str] = (),
    bring_back: Sequence[Move] = (),
    pointers: Sequence[Pointer] = (),
    fsync: bool = True,
) -> None:
    """Moves a finished file or folder to `target`, so that no loader ever takes a mix of two results.

    1. An earlier result is `set_aside`, in the given order. The caller removes it afterwards.
    2. The new one moves in: by one rename or, into a folder that is still there, with its `markers` last.
    3. The user's own files that left with the earlier result are brought back.
    4. The `pointers` are turned to the new result.
    """
    for move in set_aside:
        os.rename(move.old_path, move.new_path)
    _remove_emptied_folders(target, set_aside)
    open_store(fsync=fsync).commit(staged, target, markers)
    for move in bring_back:
        os.rename(move.old_path, move.new_path)
    write_pointers(pointers, fsync)


def write_pointers(pointers: Sequence[Pointer], fsync: bool) -> None:
    """The last step of `publish`, for a caller that was stopped after its result had moved in."""
    for pointer in pointers:
        changes.replace_file(pointer.path, pointer.content, pointer.mode, pointer.temporary, fsync)


def _remove_emptied_folders(target: Path, moves: Sequence[Move]) -> None:
    folders: set[Path] = set()
    for move in moves:
        folders.update(move.old_path.parents)
    for folder in sorted(folders, reverse=True):  # each before its parent
        if target in folder.parents:
            with suppress(OSError):  # it holds files of the user's
                folder.rmdir()
