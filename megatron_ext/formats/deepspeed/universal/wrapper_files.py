"""Keeps the files of Trainer, Accelerate and Lightning inside a universal folder, so that the way back has them."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Location
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import side_files
from megatron_ext.storage import folders
from megatron_ext.storage.files import copy_file

_FOLDER = "wrapper"


def write(plan: Plan, source: Location) -> None:
    """Plans a copy of the wrapper's save directory, less its tag folder. Its `latest` keeps the old tag's name."""
    if source.save is None or not side_files.wrapper(source):
        return
    for relative_path, path in side_files.in_save_directory(source).items():
        copy_file(plan, f"{_FOLDER}/{relative_path}", path)
    plan.write(f"{_FOLDER}/latest", side_files.wrapper_tag(source))


def with_copy_as_save_directory(location: Location) -> Location:
    """A universal folder's location, with the copy that `write` made, if there is one, as the save directory."""
    copy = location.folder / _FOLDER
    if folders.is_file(copy / "latest"):
        return replace(location, save=copy)
    return location
