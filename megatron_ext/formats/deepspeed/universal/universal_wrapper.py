"""Keeps the files of Trainer, Accelerate and Lightning inside a universal folder, so that the way back has them."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Location
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import side_files
from megatron_ext.storage.files import copy_file

FOLDER = "wrapper"


def write(plan: Plan, location: Location) -> None:
    """Copies the wrapper's save directory, less its tag folder. Its `latest` keeps the name that the tag had."""
    if location.save is None or not side_files.wrapper(location):
        return
    for path in side_files.in_save_directory(location):
        copy_file(plan, f"{FOLDER}/{path.relative_to(location.save).as_posix()}", path)
    plan.write(f"{FOLDER}/latest", side_files.wrapper_tag(location))


def restored(location: Location) -> Location:
    """With the copy, if there is one, as the save directory."""
    copy = location.folder / FOLDER
    if (copy / "latest").is_file():
        return replace(location, save=copy)
    return location
