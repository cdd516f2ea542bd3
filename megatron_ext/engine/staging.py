"""The hidden folder beside the target in which output grows until it is whole.

.NAME.partial/
    job.json   which command this is, and whether its files are whole
    data/      the result, as it will be in the target
    journal/   one file for each process, with the batches that it finished
    old/       the files of an earlier result, on their way out
    tasks/     see tasks.py

Tasks on many nodes may make it, or throw it away, at the same moment. So each is one rename, from or to a folder
.NAME.partial-ID, and only the first task's succeeds.
"""

from __future__ import annotations

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError, DamagedError, size_text
from megatron_ext.core.notes import Note
from megatron_ext.core.plan import Plan
from megatron_ext.storage import changes, folders, labels
from megatron_ext.storage.access import PRIVATE_FILE, PRIVATE_FOLDER, Access, narrow, stand_in_for
from megatron_ext.storage.descriptors import sync
from megatron_ext.storage.destination import Destination
from megatron_ext.storage.files import read_json
from megatron_ext.storage.publish import Move, Pointer, partial_path, publish, write_pointers
from megatron_ext.storage.store import open_store

VERSION = 2  # of job.json and of the journal beside it


class JobRecord(NamedTuple):
    """What job.json holds, under these keys."""

    version: int
    source: str  # a digest of the source's files
    request: str  # a digest of the options and the plan
    launch: str  # the name of the launch that began it
    sealed: bool = False  # whether the staged files are whole
    target_existed: bool = False


def check_apart(target: Path, sources: Sequence[Path], parents: Sequence[Path] = ()) -> None:
    """Refuses a target that is or holds anything that is read, or that lies inside one of `sources`.

    It may lie inside one of `parents`, which are save directories.
    """
    for source in map(folders.real_path, (*sources, *parents)):
        both_exist = folders.exists(target) and folders.exists(source)
        if source.is_relative_to(target) or (both_exist and folders.is_same(target, source)):
            raise CheckpointError(f"DST {target} is or holds the source {source}. Choose another DST.")
    for source in map(folders.real_path, sources):
        if target.is_relative_to(source):
            raise CheckpointError(f"DST {target} lies inside the source {source}. Choose another DST.")


@dataclass
class Staging:
    """The staging folder for one plan and target. Making this object changes nothing on disk."""

    target: Path
    plan: Plan
    sources: Sequence[Path]
    fsync: bool

    @cached_property
    def root(self) -> Path:
        """The staging folder itself."""
        return partial_path(self.target)

    @cached_property
    def data(self) -> Path:
        """The folder that becomes the target."""
        return self.root / "data"

    @property
    def journals(self) -> Path:
        """The folder of the processes' journals."""
        return self.root / "journal"

    @property
    def tasks(self) -> Path:
        """The folder in which tasks show that they live, and that they have ended."""
        return self.root / "tasks"

    @property
    def old(self) -> Path:
        """Takes the earlier result's files. It exists from the moment at which an existing DST is first changed."""
        return self.root / "old"

    @property
    def _job_file(self) -> Path:
        return self.root / "job.json"

    @property
    def _temporary(self) -> Path:
        return self.root / "next"

    @cached_property
    def access(self) -> Access:
        """Who may read the result."""
        return Access(self.sources, self.target)

    @cached_property
    def destination(self) -> Destination:
        """The checks on what the target holds already."""
        return Destination(self.target, self.plan)

    def data_folders(self) -> list[Path]:
        """All folders of the staged result, parents first."""
        return [self.data, *(self.data / name for name in self.plan.folders())]

    # Making the folder, and throwing it away.

    def _beside(self, name: str) -> Path:
        return self.root.with_name(f"{self.root.name}-{hashlib.sha256(name.encode()).hexdigest()[:16]}")

    def is_there(self) -> bool:
        """Whether there is a staging folder. Only its owner can enter it, whatever the modes of the files inside."""
        if self.root.name not in folders.names_in(self.root.parent):  # NFS may remember that it was not there
            return False
        if folders.is_link(self.root) or folders.is_file(self.root):
            kind = "link" if folders.is_link(self.root) else "file"
            raise CheckpointError(f"{self.root} is a {kind}, and the result is made under that name. Move it away.")
        return True

    def make(self, record: JobRecord) -> None:
        """Makes the staging folder with this record in it, unless another process is first."""
        draft = self._beside(uuid.uuid4().hex)
        changes.make_folder(draft, PRIVATE_FOLDER)
        try:
            self._write_record(draft, record)
            changes.rename_folder_if_first(draft, self.root)
        finally:
            changes.discard_folder(draft)

    def throw_away(self, launch_name: str, is_only_one: bool) -> None:
        """Removes what a stopped run wrote. It works once for each launch, so no task removes what another began."""
        grave = self._beside(launch_name)
        if changes.rename_folder_if_first(self.root, grave):
            for part in (self.data, self.old, self.journals):  # the rest keeps the name taken
                changes.remove(grave / part.name)
            if is_only_one:  # no other task will try
                changes.discard_folder(grave)

    def remove(self, unlock: Callable[[], None]) -> None:
        """Removes the staging folder. The record goes before the files, so that no later run trusts the rest."""
        changes.rename_folder_if_first(self.tasks, self.root / uuid.uuid4().hex)  # no task can add to it any more
        for name in folders.names_in(self.root.parent):
            if re.fullmatch(rf"{re.escape(self.root.name)}-[0-9a-f]{{16}}", name):
                changes.discard_folder(self.root.with_name(name))
        for path in (self._job_file, self.old, self.journals, self.data):
            changes.remove(path)
        unlock()  # NFS keeps a folder while a file in it is open
        changes.discard_folder(self.root)

    def space_problem(self) -> Note | None:
        """Says so if what is not yet staged does not fit on the disk."""
        folder = next(parent for parent in self.target.parents if folders.exists(parent))
        free_bytes = folders.free_bytes(folder)  # first, since other tasks may be taking their part of it
        needed_bytes = self.plan.nbytes - folders.allocated_bytes(self.data)
        if free_bytes is None or needed_bytes <= free_bytes:
            return None
        return Note.of("too-little-space", needed=size_text(needed_bytes), folder=folder, free=size_text(free_bytes))

    # What a stopped run has left.

    def read_record(self) -> JobRecord | None:
        """What job.json holds, if there is one. A key that another version did not write reads as None."""
        try:
            saved = read_json(self._job_file)
        except DamagedError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise
        return JobRecord._make(saved.get(key) for key in JobRecord._fields)

    def _write_record(self, folder: Path, record: JobRecord) -> None:
        content = json.dumps(record._asdict()).encode()
        temporary = folder / self._temporary.name
        changes.replace_file(folder / self._job_file.name, content, PRIVATE_FILE, temporary, self.fsync)

    def record_sealed(self, record: JobRecord) -> None:
        """Records in one step that the staged files are whole."""
        self._write_record(self.root, record._replace(sealed=True, target_existed=folders.exists(self.target)))

    def lacking(self, folder: Path, names: Collection[str]) -> list[str]:
        """Those of these files of the plan that the folder does not hold at their full size."""
        lacking = []
        for name in names:
            path = folder / name
            if not folders.is_file(path) or folders.size_of(path) != self.plan.files[name].nbytes:
                lacking.append(name)
        return lacking

    def was_renamed(self, record: JobRecord) -> bool:
        """Whether a stopped run got past the one rename that makes a new DST."""
        if not record.sealed or record.target_existed or folders.exists(self.data):
            return False
        return not self.lacking(self.target, self.plan.files)

    # The result.

    def make_folders(self) -> None:
        """Makes those for the journals and the result. Any number of tasks may do so."""
        narrow(self.root, PRIVATE_FOLDER)
        changes.make_folder(self.journals, PRIVATE_FOLDER, exist_ok=True)
        changes.make_folder(self.data, self.access.modes_in(self.root).folder, exist_ok=True)
        if folders.exists(self.target):
            stand_in_for(self.data, self.target)

    def create(self, names: Collection[str]) -> None:
        """Makes these files of the plan at their full size. Any number of tasks may do so."""
        modes = self.access.modes_in(self.data)
        for name in self.plan.folders(names):
            changes.make_folder(self.data / name, modes.folder, exist_ok=True)
        store = open_store()
        for name in names:
            store.begin(f"{self.data}/{name}", self.plan.files[name].nbytes, modes.file)

    def remove_strays(self) -> None:
        """Removes the files that something else has put among the staged ones."""
        for name in folders.file_names_under(self.data):
            if name not in self.plan.files:
                changes.remove_file(self.data / name)

    def narrow_modes(self) -> None:
        """Makes the staged files no more readable than the source, which may have been made private since."""
        modes = self.access.modes_in(self.data)
        for folder in self.data_folders():
            narrow(folder, modes.folder)
        for name in self.plan.files:
            narrow(self.data / name, modes.file)

    def is_published_as(self, label: str) -> bool:
        """Whether the target is the result that was published with this label."""
        return labels.label_of(self.target) == label and not self.lacking(self.target, self.plan.files)

    def publish(self, label: str | None) -> None:
        """Moves the result into place, and turns the markers beside the target to it.

        One rename makes a new DST. An existing one stays itself: old markers go out first, new ones in last.
        """
        if not folders.exists(self.data):  # a stopped run got past the rename
            if self.fsync:
                sync(self.target.parent)
            write_pointers(self._pointers(), self.fsync)
            labels.set_label(self.target, label)
            return
        set_aside = []
        if folders.exists(self.target):
            labels.set_label(self.target, None)
            changes.make_folder(self.old, PRIVATE_FOLDER, exist_ok=True)
            for name in self.destination.replaced():
                set_aside.append(Move(self.target / name, self.old / uuid.uuid4().hex))
        publish(
            self.data,
            self.target,
            set_aside=set_aside,
            markers=self.plan.markers,
            pointers=self._pointers(),
            fsync=self.fsync,
        )
        labels.set_label(self.target, label)

    def _pointers(self) -> list[Pointer]:
        pointers = []
        for name, content in self.plan.beside.items():
            mode = self.access.modes_in(self.root).file
            pointers.append(Pointer(self.target.parent / name, content, mode, self._temporary))
        return pointers
