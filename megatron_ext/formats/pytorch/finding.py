"""Tells the forms of a save apart by their files."""

from __future__ import annotations

import re
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.containers.dcp import read as dcp
from megatron_ext.core.checkpoint import Location, Wrapper
from megatron_ext.core.errors import CheckpointError, NotFoundError
from megatron_ext.formats.pytorch import layout
from megatron_ext.formats.pytorch.layout import Form
from megatron_ext.storage import folders
from megatron_ext.trainers.model_folder import ADAPTER_WEIGHTS
from megatron_ext.trainers.wrappers import recognition

RANK_FILE = re.compile(r"(?P<kind>model|optim|extra_state)_world_size_(?P<ranks>[1-9]\d{0,8})_rank_(?P<rank>\d+)\.pt")
# Patterns for whole paths inside a save.
OWN_FILES = (
    rf"((pytorch_model_fsdp|optimizer)_0/)?({dcp.ANY_FILE})|pytorch_model_fsdp\.bin|optimizer\.(bin|pt)"
    rf"|(meta|client_state)\.pt|{RANK_FILE.pattern}"
)


def form_of(path: Path) -> Form | None:
    """None if the path is no such save."""
    if path.suffix == ".ckpt" and folders.is_file(path):
        return Form.UNSHARDED
    if not folders.is_listable(path):
        return None
    names = [entry.name for entry in folders.entries(path)]
    if layout.SHARDED_MODEL in names or dcp.is_folder(path):
        return Form.SHARDED
    if layout.FULL_MODEL in names:
        return Form.FULL
    if any(map(RANK_FILE.fullmatch, names)):
        return Form.BY_RANK
    has_weights = weight_files.is_weights_path(path) or ADAPTER_WEIGHTS in names
    if has_weights and (layout.OPTIMIZER in names or layout.FULL_OPTIMIZER in names):
        return Form.UNSHARDED
    return None


def locate(path: Path, tag: str | None, forms: tuple[Form, ...]) -> Location:
    """The save that `path` is, or its subfolder `tag`. One of Trainer's two DCP folders stands for both."""
    path = folders.absolute(path)
    if tag not in (None, path.name):
        path /= str(tag)
    if path.name in (layout.SHARDED_MODEL, layout.SHARDED_OPTIMIZER) and form_of(path.parent) == Form.SHARDED:
        path = path.parent
    if form_of(path) not in forms:
        raise NotFoundError(f"{path} holds no checkpoint of PyTorch's own.")
    if folders.is_file(path):
        return Location(path.parent, file=path)
    for name in (layout.FULL_MODEL, layout.OPTIMIZER, layout.FULL_OPTIMIZER):
        if folders.exists(path / layout.SHARDED_MODEL) and folders.exists(path / name):
            raise CheckpointError(
                f"{path} holds both {layout.SHARDED_MODEL} and {name}: two saves are mixed. Move one away."
            )
    return Location(path, save=path)


def wrapper_of(location: Location) -> Wrapper | None:
    """The library that made the folder, if one did."""
    if location.file or folders.is_file(location.folder / layout.LIGHTNING_STATE):
        return Wrapper.LIGHTNING
    wrapper = recognition.wrapper_of(location.folder)
    if wrapper in (Wrapper.TRAINER, Wrapper.ACCELERATE):
        return wrapper
    has_accelerates_names = any(
        folders.exists(location.folder / name) for name in (layout.SHARDED_MODEL, layout.FULL_MODEL)
    )
    return Wrapper.ACCELERATE if has_accelerates_names else None


def dcp_folders(location: Location) -> list[Path]:
    """The model's first."""
    inner = [location.folder / layout.SHARDED_MODEL, location.folder / layout.SHARDED_OPTIMIZER]
    if folders.exists(inner[0]):
        return [path for path in inner if folders.exists(path)]
    return [location.folder] if not location.file and dcp.is_folder(location.folder) else []
