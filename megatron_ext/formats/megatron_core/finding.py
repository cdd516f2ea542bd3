"""Finds an iteration's folder, and the files in it."""

from __future__ import annotations

import re
from pathlib import Path

from megatron_ext.containers.dcp import read as dcp
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError, DamagedError, NotFoundError, choices
from megatron_ext.formats.megatron_core import layout
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_text

ITERATION = rf"iter_\d+|{layout.RELEASE}"
RANK_FOLDER = re.compile(r"mp_rank_\d{2,5}(_\d{3,5}){0,2}")
# A pattern for whole paths inside an iteration's folder.
OWN_FILES = (
    rf"{dcp.ANY_FILE}|metadata\.json|(common|train_state)\.pt|run_config\.yaml"
    rf"|{RANK_FOLDER.pattern}/(model_optim_rng|distrib_optim)\.pt"
)


def folder_name(iteration: int) -> str:
    """As Megatron names it."""
    return f"iter_{iteration:07d}"


def rank_folders(folder: Path) -> list[Path]:
    """Those of a save with --ckpt-format torch."""
    return [path for path in folders.entries(folder) if RANK_FOLDER.fullmatch(path.name) and folders.is_folder(path)]


def is_iteration(path: Path) -> bool:
    """Whether Megatron has saved one iteration into this folder."""
    if not folders.is_listable(path):
        return False
    marks = [folders.is_file(path / layout.METADATA), folders.is_file(path / layout.COMMON), dcp.is_folder(path)]
    return sum(marks) >= 2 or any(folders.exists(rank / layout.RANK_MODEL) for rank in rank_folders(path))


def _iterations_in(path: Path) -> list[str]:
    names = [entry.name for entry in folders.entries(path) if re.fullmatch(ITERATION, entry.name)]
    return [name for name in names if is_iteration(path / name)]


def is_save_directory(path: Path) -> bool:
    """Whether it is what a job has as --save. Megatron-DeepSpeed keeps the same tracker, for folders of its own."""
    return folders.is_listable(path) and folders.is_file(path / layout.TRACKER) and bool(_iterations_in(path))


def locate(path: Path, tag: str | None) -> Location:
    """The iteration that `path` is, or that its tracker or the `tag` names. A tag may be the bare number."""
    path = folders.absolute(path)
    if is_iteration(path) and tag in (None, path.name):
        return Location(path, save=path.parent if folders.is_file(path.parent / layout.TRACKER) else None)
    if not is_save_directory(path) and not (tag and is_iteration(path / tag)):
        raise NotFoundError(f"{path} holds no checkpoint of Megatron-Core.")

    named = tag or read_text(path / layout.TRACKER).strip()
    name = folder_name(int(named)) if re.fullmatch(r"[0-9]{1,18}", named) else named
    if (tag or re.fullmatch(ITERATION, name)) and is_iteration(path / name):
        return Location(path / name, save=path)
    remedy = f"Choose --tag {choices(_iterations_in(path))}."
    if tag:
        raise CheckpointError(f"{path} has no iteration '{tag}'. {remedy}")
    raise DamagedError(f"{path / layout.TRACKER} names '{named[:80]}', which is not there. {remedy}")


def tensor_files(folder: Path) -> list[Path]:
    """All that hold the checkpoint itself."""
    return [folder / name for name in folders.file_names_under(folder) if re.fullmatch(OWN_FILES, name)]


def side_files(folder: Path) -> dict[str, Path]:
    """The others, such as the tokenizer's, by their paths in the folder."""
    names = [name for name in folders.file_names_under(folder) if not re.fullmatch(OWN_FILES, name)]
    return {name: folder / name for name in names if not name.endswith(dcp.DATA_SUFFIX)}
