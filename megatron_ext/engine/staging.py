"""The hidden folder beside the target in which output grows until it is whole.

.NAME.partial/
    job.json   which command this is, and whether its files are whole
    data/      the result, as it will be in the target
    journal/   one file for each process, with the batches that it finished
    old/       the files of an earlier result, on their way out
    leader     locked by rank 0, against a second run
    writers    locked by all ranks together while they write
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError, size_text
from megatron_ext.core.notes import Note
from megatron_ext.core.plan import Plan
from megatron_ext.storage import changes, folders
from megatron_ext.storage.access import PRIVATE_FILE, PRIVATE_FOLDER, Access, narrow, stand_in_for
from megatron_ext.storage.descriptors import sync
from megatron_ext.storage.destination import Destination
from megatron_ext.storage.files import read_json
from megatron_ext.storage.locks import Locks, NoLocksError
from megatron_ext.storage.publish import Move, Pointer, partial_path, publish, write_pointers
from megatron_ext.storage.store import open_store

VERSION = 1  # of job.json and of the journal beside it


class JobRecord(NamedTuple):
    """What job.json holds, under these keys."""

    version: int
    source: str  # a digest of the source's files
    request: str  # a digest of the options and the plan
    sealed: bool  # whether the staged files are whole
    target_existed: bool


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
    locks: Locks = field(default_factory=Locks)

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

    # Claiming the folder.

    def make_root(self) -> None:
        """Makes the staging folder. Only its owner can enter it, whatever the modes of the files that grow inside."""
        if folders.is_link(self.root):
            raise CheckpointError(f"{self.root} is a link, and the result is made under that name. Move it away.")
        changes.make_folder(self.root, PRIVATE_FOLDER, exist_ok=True)
        narrow(self.root, PRIVATE_FOLDER)

    def lock_as_leader(self) -> None:
        """Keeps other runs out until `locks` is closed or the process dies. No rank of an older run may be left."""
        self._require(self.locks.take_exclusive, "leader")
        self._require(self.locks.is_free, "writers")

    def lock_as_writer(self) -> None:
        """Keeps other runs out while this rank lives, even if its leader has died."""
        self._require(self.locks.take_shared, "writers")

    def _require(self, try_lock: Callable[[Path], bool], name: str) -> None:
        try:
            succeeded = try_lock(self.root / name)
        except NoLocksError as error:
            raise CheckpointError(
                f"The file system of {self.target} has no locks, so a second run could not be kept out. "
                "Make sure that there is none, and pass --no-lock."
            ) from error
        if not succeeded:
            raise CheckpointError(f"Another run is writing {self.target}. Wait for it, or choose another DST.")

    def space_problem(self) -> Note | None:
        """Says so if what is not yet staged does not fit on the disk."""
        folder = next(parent for parent in self.target.parents if folders.exists(parent))
        needed_bytes = self.plan.nbytes - folders.allocated_bytes(self.data)
        free_bytes = folders.free_bytes(folder)
        if needed_bytes <= free_bytes:
            return None
        return Note.of("too-little-space", needed=size_text(needed_bytes), folder=folder, free=size_text(free_bytes))

    # What a stopped run has left.

    def read_record(self) -> JobRecord | None:
        """What job.json holds, if there is one. A key that another version did not write reads as None."""
        if not folders.exists(self._job_file):
            return None
        saved = read_json(self._job_file)
        return JobRecord._make(saved.get(key) for key in JobRecord._fields)

    def write_record(self, source_digest: str, request_digest: str, sealed: bool) -> None:
        """Replaces job.json in one step."""
        record = JobRecord(VERSION, source_digest, request_digest, sealed, folders.exists(self.target))
        content = json.dumps(record._asdict()).encode()
        changes.replace_file(self._job_file, content, PRIVATE_FILE, self._temporary, self.fsync)

    def _holds_all_files(self, folder: Path) -> bool:
        for name, file in self.plan.files.items():
            path = folder / name
            if not folders.is_file(path) or folders.size_of(path) != file.nbytes:
                return False
        return True

    def is_intact(self) -> bool:
        """Whether the plan's files are staged at their full size, and nothing else is."""
        if not folders.is_folder(self.journals) or not self._holds_all_files(self.data):
            return False
        return folders.count_files(self.data) == len(self.plan.files)

    def was_renamed(self, record: JobRecord) -> bool:
        """Whether a stopped run got past the one rename that makes a new DST."""
        if not record.sealed or record.target_existed or folders.exists(self.data):
            return False
        return self._holds_all_files(self.target)

    def clear(self) -> None:
        """Throws away what a stopped run wrote. The record goes first, so that no later run trusts the rest."""
        for path in (self._job_file, self.journals, self.data):
            changes.remove(path)

    def clear_old(self) -> None:
        """Throws away the files that a stopped run took out of the target."""
        changes.remove(self.old)

    # The result.

    def create(self) -> None:
        """Makes every file of the plan, empty and at its full size."""
        changes.make_folder(self.journals, PRIVATE_FOLDER)
        changes.make_folder(self.data, self.access.modes_in(self.root).folder)
        if folders.exists(self.target):
            stand_in_for(self.data, self.target)
        modes = self.access.modes_in(self.data)
        for name in self.plan.folders():
            changes.make_folder(self.data / name, modes.folder)
        store = open_store()
        for name, file in self.plan.files.items():
            store.begin(f"{self.data}/{name}", file.nbytes, modes.file)

    def narrow_modes(self) -> None:
        """Makes the staged files no more readable than the source, which may have been made private since."""
        modes = self.access.modes_in(self.data)
        for folder in self.data_folders():
            narrow(folder, modes.folder)
        for name in self.plan.files:
            narrow(self.data / name, modes.file)

    def publish(self) -> None:
        """Moves the result into place, and turns the markers beside the target to it.

        One rename makes a new DST. An existing one stays itself: old markers go out first, new ones in last.
        """
        if not folders.exists(self.data):  # a stopped run got past the rename
            if self.fsync:
                sync(self.target.parent)
            write_pointers(self._pointers(), self.fsync)
            return
        set_aside = []
        if folders.exists(self.target):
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

    def _pointers(self) -> list[Pointer]:
        pointers = []
        for name, content in self.plan.beside.items():
            mode = self.access.modes_in(self.root).file
            pointers.append(Pointer(self.target.parent / name, content, mode, self._temporary))
        return pointers

    def remove(self) -> None:
        """Removes the staging folder, and releases the locks."""
        for path in (self._job_file, self.old, self.journals, self.data):
            changes.remove(path)
        self.locks.close()  # NFS keeps a folder while a file in it is open
        changes.discard_folder(self.root)
