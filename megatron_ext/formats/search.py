"""Finds the saves, of any format, that lie below a folder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from megatron_ext.storage import folders

_LEVELS_SEARCHED = 4  # below a folder that is no save itself
_FOLDERS_SEARCHED = 1000  # in each folder, for saves that lie deeper than its own entries


def saves_below(path: Path, is_save: Callable[[Path], bool], levels: int = _LEVELS_SEARCHED) -> list[Path]:
    """The path itself if it is a save, and else the outermost saves inside it. Hidden entries are passed over."""
    if is_save(path):
        return [path]
    if levels == 0 or not folders.is_listable(path):
        return []
    visible = [entry for entry in folders.entries(path) if not entry.name.startswith(".")]
    candidates = [entry for entry in visible if entry.suffix == ".ckpt" or folders.is_folder(entry)]
    saves = []
    for candidate in candidates[:_FOLDERS_SEARCHED]:
        saves += saves_below(candidate, is_save, levels - 1)
    saves += filter(is_save, candidates[_FOLDERS_SEARCHED:])
    return saves
