"""Keeps the files of Trainer, Accelerate and Lightning inside a universal folder, so that the way back has them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from megatron_ext.core.checkpoint import Location
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, is_adopted
from megatron_ext.storage import folders
from megatron_ext.storage.files import copy_file
from megatron_ext.trainers.wrappers import run_files

_FOLDER = "wrapper"


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, path: Path) -> DeepSpeedCheckpoint:
    """Plans the source's side files, and a copy of a wrapper's save directory, whose `latest` keeps the tag's name.

    Gives the checkpoint with what that has left out or lost.
    """
    if checkpoint.wrapper:
        plan.write(f"{_FOLDER}/latest", side_files.wrapper_tag_of(checkpoint))
    if is_adopted(checkpoint):
        prefix = f"{_FOLDER}/" if checkpoint.wrapper else ""
        job = run_files.Job(path, checkpoint.topology.gpus, could_load_source=True, prefix=prefix)
        return run_files.write(plan, checkpoint, job)

    side_files.copy_tag_folder(plan, checkpoint, "")
    if checkpoint.wrapper:
        for name, source in side_files.in_save_directory(checkpoint.location).items():
            copy_file(plan, f"{_FOLDER}/{name}", source)
    return checkpoint


def with_copy_as_save_directory(location: Location) -> Location:
    """A universal folder's location, with the copy that `write` made, if there is one, as the save directory."""
    copy = location.folder / _FOLDER
    if folders.is_file(copy / "latest"):
        return replace(location, save=copy)
    return location
