"""DST is the user's. This decides whether a result can go there, and which files must make way for it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.plan import Plan, ResultKind
from megatron_ext.core.text import decoded
from megatron_ext.storage import folders
from megatron_ext.storage.access import nearest_existing
from megatron_ext.storage.files import opened_unchecked
from megatron_ext.storage.mounts import mount_points
from megatron_ext.storage.remote import RemotePath

_STEP_TAG = re.compile(r"global_step(?P<step>\d+)(?P<suffix>\D*)", re.ASCII)
UNFINISHED = ".result.partial/job.json"  # what a DST in a bucket holds until the result is whole
_LONGEST_TAG_BYTES = 4096


def _is_later_step(tag: str, old_tag: str) -> bool:
    new = _STEP_TAG.fullmatch(tag)
    old = _STEP_TAG.fullmatch(old_tag)
    if new is None or old is None:
        return False
    return new["suffix"] == old["suffix"] and int(new["step"]) > int(old["step"])


def _read_tag(marker: Path) -> str:
    with opened_unchecked(marker) as file:
        return decoded(file.read(_LONGEST_TAG_BYTES)).strip()


def _is_folder(path: Path) -> bool:
    """For a name from a file, which may be too long for a path."""
    return path.is_dir() if isinstance(path, RemotePath) else os.path.isdir(path)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@dataclass(frozen=True)
class Repointing:
    """A marker beside DST that names another checkpoint, and will name the result."""

    marker: Path
    old_tag: str
    new_tag: str


@dataclass
class Destination:
    """The folder at `path`, as the place for what `plan` writes. The folder need not exist."""

    path: Path
    plan: Plan

    @cached_property
    def _kind(self) -> ResultKind:
        return self.plan.replaces(self.plan.files)

    @cached_property
    def _result_folders(self) -> set[str]:
        return set(self.plan.folders())

    def _entries(self, prefix: str = "") -> Iterator[str]:
        """What DST holds, by path inside it. A folder in which the result has nothing is one entry."""
        for name in sorted(os.listdir(self.path / prefix)):
            entry = prefix + name
            concerns_result = bool(prefix) or entry in self._result_folders or entry in self._kind.own_folders
            if entry not in self.plan.files and concerns_result and _is_real_folder(self.path / entry):
                yield from self._entries(f"{entry}/")
            else:
                yield entry

    def _is_replaced(self, entry: str) -> bool:
        return entry in self.plan.files or re.fullmatch(self._kind.own_files, entry) is not None

    def replaced(self) -> list[str]:
        """The files of the earlier result, its markers first."""
        files = []
        for entry in self._entries():
            if self._is_replaced(entry) and not _is_real_folder(self.path / entry):
                files.append(entry)
        return sorted(files, key=lambda name: name not in self.plan.markers)

    def repointings(self) -> list[Repointing]:
        """The markers beside DST that will no longer lead to a checkpoint that exists."""
        repointings = []
        for name, content in self.plan.beside.items():
            marker = self.path.parent / name
            if not marker.is_file():
                continue
            old_tag = _read_tag(marker)
            old_folder = marker.parent / old_tag
            if old_tag and _is_folder(old_folder) and old_folder.resolve() != self.path:
                repointings.append(Repointing(marker, old_tag, os.fsdecode(content)))
        return repointings

    def check_place(self) -> None:
        """Refuses a DST that the result could not be moved to."""
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"DST {self.path} is a file. Choose a folder.")
        self._check_mounts()
        self._check_writable(nearest_existing(self.path.parent))
        self._check_writable(nearest_existing(self.path))

    def _check_mounts(self) -> None:
        """A rename cannot cross from one mount to another."""
        mounts = mount_points()
        if os.path.ismount(self.path) or self.path in mounts:
            raise CheckpointError(f"DST {self.path} is a mount point. Choose a folder inside it.")
        for mount in mounts:
            if not mount.is_relative_to(self.path):
                continue
            entry = mount.relative_to(self.path).as_posix()
            if entry in self._result_folders or self._is_replaced(entry):
                raise CheckpointError(f"{mount} is a mount point, and part of the result. Choose another DST.")

    def _check_writable(self, folder: Path) -> None:
        if not folder.is_dir():
            raise CheckpointError(f"DST {self.path} lies under {folder}, which is no folder. Choose another DST.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise CheckpointError(
                f"Cannot write {self.path}: the result is made beside it and moved in, and you may not write in "
                f"{folder}. Choose a DST inside a folder of your own."
            )

    def check_contents(self, overwrite: bool) -> None:
        """Refuses to replace anything but an earlier result of the same kind, or to leave a file that shadows."""
        if self.path.exists() and not all(map(folders.is_litter, os.listdir(self.path))):
            self.check_other_files()
            if not overwrite:
                raise CheckpointError(f"DST {self.path} exists. Choose another, or pass --overwrite.")
        self.check_markers_beside(overwrite)

    def check_markers_beside(self, overwrite: bool) -> None:
        """Refuses to turn a marker beside DST away from another run's checkpoint."""
        for name in self.plan.beside:
            if (self.path.parent / name).is_dir():
                raise CheckpointError(f"{self.path.parent / name} is a folder, and must be a file. Move it away.")
        for change in self.repointings():
            if not overwrite and not _is_later_step(change.new_tag, change.old_tag):
                raise CheckpointError(
                    f"{change.marker} names '{change.old_tag}', so jobs load that checkpoint from there. "
                    f"Choose a DST in another folder, or pass --overwrite to make it name '{change.new_tag}'."
                )

    def check_other_files(self) -> None:
        """Refuses files that are no part of an earlier result, and cannot stay beside the new one."""
        holds_earlier_result = self._kind.is_in(self.path)
        in_the_way = []
        shadowing = []
        for entry in self._entries():
            if entry in self._result_folders:  # a file or a link, where the result has a folder
                in_the_way.append(entry)
            elif entry in self.plan.files:
                if not holds_earlier_result or _is_real_folder(self.path / entry):
                    in_the_way.append(entry)
            elif self._is_replaced(entry):
                if not holds_earlier_result:
                    shadowing.append(entry)
            elif re.fullmatch(self._kind.shadows, entry):
                shadowing.append(entry)
        self._refuse_any(in_the_way, shadowing)

    def _refuse_any(self, in_the_way: list[str], shadowing: list[str]) -> None:
        problems = []
        if in_the_way:
            problems.append(f"{some(in_the_way)}, which the result would destroy")
        if shadowing:
            problems.append(f"{some(shadowing)}, which a loader would take in place of the result or along with it")
        if problems:
            raise CheckpointError(
                f"DST {self.path} exists and holds {', and '.join(problems)}. --overwrite replaces only an earlier "
                f"{self._kind.name}. Move the named files away, or choose another DST."
            )
