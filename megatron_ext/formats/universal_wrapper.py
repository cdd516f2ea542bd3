"""Keeps the files of Trainer, Accelerate and Lightning inside a universal folder, so that the way back has them."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.formats import side_files
from megatron_ext.formats.folder import Location
from megatron_ext.planner.plan import Plan

FOLDER = "wrapper"


def write(plan: Plan, location: Location) -> None:
    """Copies the wrapper's save directory, less its tag folder. Its `latest` keeps the name that the tag had."""
    if location.save is None or not side_files.wrapper(location):
        return
    for path in side_files.in_save_directory(location):
        plan.copy_file(f"{FOLDER}/{path.relative_to(location.save).as_posix()}", path)
    plan.write(f"{FOLDER}/latest", side_files.wrapper_tag(location))


def restored(location: Location) -> Location:
    """With the copy, if there is one, as the save directory."""
    copy = location.folder / FOLDER
    if (copy / "latest").is_file():
        return replace(location, save=copy)
    return location
