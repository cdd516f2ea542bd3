"""The hidden folder beside the target in which output grows until it is whole."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import shutil
import stat
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_ext.core.errors import CheckpointError, size_text
from megatron_ext.core.plan import Plan
from megatron_ext.storage.access import PRIVATE_FILE, PRIVATE_FOLDER, Access, narrow
from megatron_ext.storage.destination import Destination
from megatron_ext.storage.files import read_json, sync
from megatron_ext.storage.mounts import file_systems

VERSION = 1  # of job.json and of the journal beside it


def check_apart(target: Path, sources: Sequence[Path], parents: Sequence[Path] = ()) -> None:
    """The target may lie inside `parents` (save directories), but may not be or hold anything that is read."""
    for source in map(Path.resolve, (*sources, *parents)):
        if source.is_relative_to(target) or (target.exists() and source.exists() and target.samefile(source)):
            raise CheckpointError(f"DST {target} is or holds the source {source}. Choose another DST.")
    for source in map(Path.resolve, sources):
        if target.is_relative_to(source):
            raise CheckpointError(f"DST {target} lies inside the source {source}. Choose another DST.")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _move_into(staged: Path, target: Path) -> None:
    """One rename, unless the target is a folder that holds other files."""
    if not (staged.is_dir() and target.is_dir()):
        os.rename(staged, target)
        return
    for name in os.listdir(staged):
        _move_into(staged / name, target / name)


@dataclass
class Staging:
    target: Path
    plan: Plan
    sources: Sequence[Path]
    fsync: bool
    locks: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def root(self) -> Path:
        return self.target.with_name(f".{self.target.name}.partial")

    @cached_property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def journals(self) -> Path:
        return self.root / "journal"

    @property
    def old(self) -> Path:
        """Takes the earlier result's files. It exists from the moment at which an existing DST is first changed."""
        return self.root / "old"

    @cached_property
    def access(self) -> Access:
        return Access(self.sources, self.target)

    @cached_property
    def destination(self) -> Destination:
        return Destination(self.target, self.plan)

    @cached_property
    def is_local(self) -> bool:
        """Whether the file system is known to be ext4 or XFS."""
        return file_systems([self.root]) <= {"ext4", "xfs"}

    def _sync(self, path: Path) -> None:
        if self.fsync:
            sync(path)

    def _replace(self, path: Path, content: bytes, mode: int) -> None:
        temporary = self.root / "next"
        temporary.unlink(missing_ok=True)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(content)
        self._sync(temporary)
        os.replace(temporary, path)
        self._sync(path.parent)

    def make_root(self) -> None:
        """Only its owner can enter it, whatever the modes of the files that grow inside."""
        if self.root.is_symlink():
            raise CheckpointError(f"{self.root} is a link, and the result is made under that name. Move it away.")
        self.root.mkdir(PRIVATE_FOLDER, exist_ok=True)
        narrow(self.root, PRIVATE_FOLDER)

    def space_problem(self) -> str | None:
        folder = next(parent for parent in self.target.parents if parent.exists())
        staged = self.data.rglob("*") if self.data.is_dir() else ()
        needed = self.plan.nbytes - sum(path.stat().st_blocks * 512 for path in staged if path.is_file())
        free = shutil.disk_usage(folder).free
        if needed <= free:
            return None
        return f"{size_text(needed)} must be written, but {folder} has {size_text(free)} free."

    def lock(self, name: str, mode: int) -> None:
        """Held until `locks` is closed or the process dies."""
        path = self.root / name
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        self.locks.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(descriptor), os.stat(path))
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise CheckpointError(
                    f"The file system of {self.target} has no locks, so a second run could not be kept out. "
                    "Make sure that there is none, and pass --no-lock."
                ) from error
            held = False
        if not held:
            raise CheckpointError(f"Another run is writing {self.target}. Wait for it, or choose another DST.")
        if name == "writers" and mode == fcntl.LOCK_EX:  # only a test that no rank of an older run is left
            fcntl.flock(descriptor, fcntl.LOCK_UN)

    def state(self) -> dict[str, Any] | None:
        path = self.root / "job.json"
        return read_json(path) if path.exists() else None

    def set_state(self, identity: dict[str, str], sealed: bool) -> None:
        state = {"version": VERSION, **identity, "sealed": sealed, "target_existed": self.target.exists()}
        self._replace(self.root / "job.json", json.dumps(state).encode(), PRIVATE_FILE)

    def _holds_all_files(self, folder: Path) -> bool:
        return all(
            (folder / name).is_file() and (folder / name).stat().st_size == file.nbytes
            for name, file in self.plan.files.items()
        )

    def is_intact(self) -> bool:
        """Whether the plan's files are staged at their full size, and nothing else is."""
        if not self.journals.is_dir() or not self._holds_all_files(self.data):
            return False
        return sum(len(files) for _, _, files in os.walk(self.data)) == len(self.plan.files)

    def was_renamed(self, state: dict[str, Any]) -> bool:
        """Whether a stopped run got past the one rename that makes a new DST."""
        if not state.get("sealed") or state.get("target_existed") or self.data.exists():
            return False
        return self._holds_all_files(self.target)

    def clear(self) -> None:
        for name in ("job.json", "journal", "data"):
            _remove(self.root / name)

    def clear_old(self) -> None:
        _remove(self.old)

    def _stand_in_for_target(self) -> None:
        """New files then get the group and the default ACL that they would get in the existing DST."""
        status = self.target.stat()
        with suppress(OSError):  # a group that the user is not in, or a file system without owners
            if status.st_mode & stat.S_ISGID:
                os.chown(self.data, -1, status.st_gid)
        with suppress(OSError):
            shutil.copystat(self.target, self.data)
            self.data.chmod(PRIVATE_FOLDER | status.st_mode & stat.S_ISGID)

    def create(self) -> None:
        """Makes every file of the plan, empty and at its full size."""
        self.journals.mkdir(PRIVATE_FOLDER)
        self.data.mkdir(self.access.modes_in(self.root).folder)
        if self.target.exists():
            self._stand_in_for_target()
        modes = self.access.modes_in(self.data)
        for name in self.plan.folders():
            (self.data / name).mkdir(modes.folder)
        for name, file in self.plan.files.items():
            descriptor = os.open(f"{self.data}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, modes.file)
            try:
                # Reserving blocks nearly halves the cost of writing. Other file systems may do it by writing them.
                if self.is_local and file.nbytes > 1 << 20:
                    os.posix_fallocate(descriptor, 0, file.nbytes)
                    os.write(descriptor, b"\0")  # or the header shares a large page with data, which is never freed
                else:
                    os.ftruncate(descriptor, file.nbytes)
            finally:
                os.close(descriptor)

    def narrow_modes(self) -> None:
        """For a run that is continued: its source may have been made private since."""
        modes = self.access.modes_in(self.data)
        for folder in self.folders():
            narrow(folder, modes.folder)
        for name in self.plan.files:
            narrow(self.data / name, modes.file)

    def folders(self) -> list[Path]:
        """Parents first."""
        return [self.data, *(self.data / name for name in self.plan.folders())]

    def _take_out_earlier_result(self) -> None:
        self.old.mkdir(PRIVATE_FOLDER, exist_ok=True)
        replaced = self.destination.replaced()
        for name in replaced:
            os.rename(self.target / name, self.old / uuid.uuid4().hex)
        folders = {folder for name in replaced for folder in Path(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds files of the user's
                (self.target / folder).rmdir()

    def publish(self) -> None:
        """One rename makes a new DST. An existing one stays itself: old markers go out first, new ones in last."""
        if self.data.exists() and self.target.exists():
            self._take_out_earlier_result()
            for name in sorted(os.listdir(self.data), key=lambda name: name in self.plan.markers):
                _move_into(self.data / name, self.target / name)
            for merged in self.folders():
                if merged.exists():
                    self._sync(self.target / merged.relative_to(self.data))
        elif self.data.exists():
            os.rename(self.data, self.target)
        self._sync(self.target.parent)
        for name, content in self.plan.beside.items():
            self._replace(self.target.parent / name, content, self.access.modes_in(self.root).file)

    def remove(self) -> None:
        for name in ("job.json", "old", "journal", "data"):
            _remove(self.root / name)
        self.locks.close()  # NFS keeps a folder while a file in it is open
        shutil.rmtree(self.root, ignore_errors=True)
