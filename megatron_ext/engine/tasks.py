"""What the tasks of a launch leave for each other in the staging folder. None of them waits for an answer.

tasks/
    LAUNCH.RANK.lock    this task has come. It is locked while the task lives, which keeps other launches out
    LAUNCH.RANK.done    the batches that it has written or checked
    LAUNCH.RANK.failed  why it never can
    LAUNCH.publisher/   taken by the one task that publishes
    LAUNCH.remade       a staged file was lost and made anew, so what is done must be checked again
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.engine.launcher import Launch
from megatron_ext.storage import changes, folders, locks
from megatron_ext.storage.access import PRIVATE_FILE, PRIVATE_FOLDER
from megatron_ext.storage.files import read_own

_LEADER = "leader.lock"  # of rank 0, where ranks are in step. Of two such runs that start at once, one gets it
_SECONDS_TO_COME = 300
_POLL_SECONDS = 0.2


class Tasks:
    """This task's view of the others of its launch, all of which write `target`."""

    def __init__(self, folder: Path, target: Path, launch: Launch, is_in_step: bool) -> None:
        self._folder = folder
        self._target = target
        self._launch = launch
        self.is_leader = is_in_step and launch.rank == 0
        self._is_in_step = is_in_step
        self._lock_name = _LEADER if self.is_leader else self._name("lock")
        self.locks = locks.Locks()

    def _name(self, kind: str) -> str:
        return f"{self._launch.name}.{self._launch.rank}.{kind}"

    def _names(self) -> list[str]:
        """Listing the folder makes NFS look again, where asking for one name may not."""
        try:
            return folders.names_in(self._folder)
        except FileNotFoundError:  # the run has ended
            return []

    def _ranks(self, *kinds: str) -> set[int]:
        ranks = set()
        for name in self._names():
            launch_name, *rest = name.split(".")
            if launch_name == self._launch.name and rest[-1] in kinds:
                ranks.add(int(rest[0]))
        return ranks

    def _write(self, name: str, content: bytes) -> None:
        temporary = self._folder / self._name("next")
        changes.replace_file(self._folder / name, content, PRIVATE_FILE, temporary, fsync=False)

    # Coming.

    def come(self, lock: bool) -> None:
        """Shows that this task lives, and refuses if one of another launch does."""
        self.locks.close()
        try:
            changes.make_folder(self._folder, PRIVATE_FOLDER, exist_ok=True)
            if lock:
                self._lock()
            else:
                changes.write_file(self._folder / self._lock_name, b"", PRIVATE_FILE)
        except FileNotFoundError:  # `has_come` tells
            return
        except locks.NoLocksError as error:
            raise CheckpointError(
                f"The file system of {self._target} has no locks, so a second run could not be kept out. "
                "Make sure that there is none, and pass --no-lock."
            ) from error

    def has_come(self, lock: bool) -> bool:
        """False if the staging folder was thrown away while this task came."""
        if lock:
            return self.locks.holds(self._folder / self._lock_name)
        return self._lock_name in self._names()

    def _lock(self) -> None:
        path = self._folder / self._lock_name
        if not self.locks.take(path) or any(self._is_held_by_another_launch(name) for name in self._names()):
            raise CheckpointError(f"Another run is writing {self._target}. Wait for it, or choose another DST.")

    def _is_held_by_another_launch(self, name: str) -> bool:
        is_of_this_launch = name.startswith(f"{self._launch.name}.") or (name == _LEADER and self._is_in_step)
        if is_of_this_launch or not name.endswith(".lock"):
            return False
        return locks.is_held(self._folder / name)

    def check_all_came(self) -> None:
        """Refuses to end well while tasks that were started with this one do not write the same folder."""
        deadline = time.monotonic() + _SECONDS_TO_COME
        while self._launch.rank in (present := self._ranks("lock")) and len(present) < self._launch.world_size:
            if time.monotonic() > deadline:
                absent = sorted(set(range(self._launch.world_size)) - present)
                raise CheckpointError(
                    f"{self._target} is not finished: of this srun's tasks, {some(absent)} did not begin on it. All "
                    "must run the same command, with a DST that all nodes see. If they are not to share, pass --alone."
                )
            time.sleep(_POLL_SECONDS)

    # Ending.

    def is_done(self) -> bool:
        """Whether an earlier attempt of this same task has finished its share."""
        return self._name("done") in self._names()

    def record_done(self, batch_indices: Iterable[int]) -> None:
        """Vouches for these batches. Their files must have been closed."""
        changes.remove_file(self._folder / self._name("failed"))
        self._write(self._name("done"), json.dumps(sorted(batch_indices)).encode())

    def record_failure(self, error: str) -> None:
        """Ends this task with an error that the same command would meet again."""
        self._write(self._name("failed"), json.dumps(error).encode())

    def record_remade(self) -> None:
        """Takes back what all tasks have vouched for."""
        self._write(f"{self._launch.name}.remade", b"")

    def failure(self) -> str | None:
        """The error of the first task that has failed."""
        for rank in sorted(self._ranks("failed")):
            return str(json.loads(read_own(self._folder / f"{self._launch.name}.{rank}.failed")))
        return None

    def done_batches(self) -> set[int]:
        """Those that the tasks vouch for."""
        if f"{self._launch.name}.remade" in self._names():
            return set()
        indices = set()
        for rank in self._ranks("done"):
            indices.update(json.loads(read_own(self._folder / f"{self._launch.name}.{rank}.done")))
        return indices

    def is_last(self) -> bool:
        """Whether all tasks have ended, and this one is to publish. It holds for one task, also on a retry."""
        if len(self._ranks("done", "failed")) < self._launch.world_size:
            return False
        claim = self._folder / uuid.uuid4().hex
        publisher = self._folder / f"{self._launch.name}.publisher"
        try:
            changes.make_folder(claim, PRIVATE_FOLDER)
            changes.write_file(claim / str(self._launch.rank), b"", PRIVATE_FILE)
            changes.rename_folder_if_first(claim, publisher)
            return folders.names_in(publisher) == [str(self._launch.rank)]
        except FileNotFoundError:  # another has published already
            return False
