"""The hidden folder beside the target in which output grows until it is whole."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_ext.containers.files import read_json, sync
from megatron_ext.errors import CheckpointError, size_text
from megatron_ext.executor.resources import file_systems
from megatron_ext.planner.plan import Plan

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


@dataclass
class Staging:
    target: Path
    plan: Plan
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

    @cached_property
    def is_local(self) -> bool:
        """Whether the file system is known to be ext4 or XFS."""
        return file_systems([self.root]) <= {"ext4", "xfs"}

    def _sync(self, path: Path) -> None:
        if self.fsync:
            sync(path)

    def _replace(self, path: Path, content: bytes) -> None:
        temporary = self.root / "next"
        temporary.write_bytes(content)
        self._sync(temporary)
        os.replace(temporary, path)
        self._sync(path.parent)

    def check_target(self, overwrite: bool) -> None:
        if self.target.exists() and not self.target.is_dir():
            raise CheckpointError(f"DST {self.target} is a file. Choose a folder.")
        if os.path.ismount(self.target):
            raise CheckpointError(f"DST {self.target} is a mount point. Choose a folder inside it.")
        if not overwrite and self.target.exists() and any(self.target.iterdir()):
            raise CheckpointError(f"DST {self.target} exists. Choose another, or pass --overwrite.")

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
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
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
        self._replace(self.root / "job.json", json.dumps({"version": VERSION, **identity, "sealed": sealed}).encode())

    def is_intact(self) -> bool:
        return self.journals.is_dir() and all(
            (self.data / name).is_file() and (self.data / name).stat().st_size == file.nbytes
            for name, file in self.plan.files.items()
        )

    def clear(self) -> None:
        for name in ("job.json", "journal", "data", "old"):
            _remove(self.root / name)

    def create(self) -> None:
        self.journals.mkdir()
        for folder in self.folders():
            folder.mkdir(parents=True, exist_ok=True)
        for name, file in self.plan.files.items():
            with open(f"{self.data}/{name}", "xb", buffering=0) as handle:
                # Reserving blocks nearly halves the cost of writing. Other file systems may do it by writing them.
                if self.is_local and file.nbytes > 1 << 20:
                    os.posix_fallocate(handle.fileno(), 0, file.nbytes)
                    handle.write(b"\0")  # or the header shares a large page with data, which writeback cannot free
                else:
                    handle.truncate(file.nbytes)

    def folders(self) -> list[Path]:
        """Parents first."""
        names = {""}
        for name in self.plan.files:
            while (name := name.rpartition("/")[0]) not in names:
                names.add(name)
        return [self.data / name for name in sorted(names)]

    def publish(self) -> None:
        """One rename, if it can be. Into a folder that is in use: old markers out first, new ones in last."""
        if self.data.exists() and self.target.exists() and any(self.target.iterdir()):
            staged = sorted(os.listdir(self.data), key=lambda name: name in self.plan.markers)
            ours = {name.split("/")[0] for name in self.plan.files}
            stale = [n for n in os.listdir(self.target) if n not in ours and re.fullmatch(self.plan.replaces, n)]
            (self.root / "old").mkdir(exist_ok=True)
            for name in [*reversed(staged), *stale]:
                with suppress(FileNotFoundError):
                    os.rename(self.target / name, self.root / "old" / name)
            for name in staged:
                os.rename(self.data / name, self.target / name)
            self._sync(self.target)
        elif self.data.exists():
            os.rename(self.data, self.target)
        self._sync(self.target.parent)
        for name, content in self.plan.beside.items():
            self._replace(self.target.parent / name, content)

    def remove(self) -> None:
        for name in ("old", "journal", "data", "job.json"):
            _remove(self.root / name)
        self.locks.close()  # NFS keeps a folder while a file in it is open
        shutil.rmtree(self.root, ignore_errors=True)
