"""An all-gather through a folder beside the target, for ranks under srun. It needs no PMI plug-in to match an MPI.

In round N, rank R writes its value to the file 'N.R', and waits for the files of all the others. Each rank also
rewrites 'alive.R' once a second, so that the others can tell a rank that is busy from one that has died.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.engine.launcher import Launch, environment_number
from megatron_ext.storage import changes, files, folders
from megatron_ext.storage.access import PRIVATE_FILE, PRIVATE_FOLDER
from megatron_ext.storage.publish import partial_path

_DEFAULT_TIMEOUT_SECONDS = 300
_HEARTBEAT_SECONDS = 1
_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.5


def _timeout_seconds() -> int:
    """How long a rank may show no heartbeat before the others give up."""
    given = os.environ.get("MEGATRON_EXT_RANK_TIMEOUT", "").strip()
    if not given:
        return _DEFAULT_TIMEOUT_SECONDS
    if not given.isdecimal() or int(given) == 0:
        raise CheckpointError(f"MEGATRON_EXT_RANK_TIMEOUT takes a whole number of seconds, such as 600, not '{given}'.")
    return int(given)


class _Mailbox:
    """One rank's use of the shared folder."""

    def __init__(self, folder: Path, launch: Launch) -> None:
        self.folder = folder
        self._launch = launch
        self._round = 0
        self._timeout_seconds = _timeout_seconds()

    def all_gather(self, value: Any) -> list[Any]:
        self.post(value)
        return self.collect()

    def post(self, value: Any) -> None:
        """Begins the next round with this rank's value."""
        self._round += 1
        rank = self._launch.rank
        content = json.dumps(value).encode()
        changes.replace_file(self._message(rank), content, PRIVATE_FILE, self.folder / f"next.{rank}", fsync=False)

    def collect(self) -> list[Any]:
        """Waits for the values that all ranks post in this round."""
        values = []
        for rank in range(self._launch.world_size):
            self._wait_for(rank)
            values.append(json.loads(files.read_own(self._message(rank))))
        return values

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Shows the other ranks that this one is alive, for as long as the block runs."""
        stop = threading.Event()
        thread = threading.Thread(target=self._beat_until, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _message(self, rank: int) -> Path:
        return self.folder / f"{self._round}.{rank}"

    def _heartbeat(self, rank: int) -> Path:
        return self.folder / f"alive.{rank}"

    def _beat_until(self, stop: threading.Event) -> None:
        while True:
            with suppress(OSError):
                changes.write_file(self._heartbeat(self._launch.rank), str(time.time()).encode(), PRIVATE_FILE)
            if stop.wait(_HEARTBEAT_SECONDS):
                return

    def _has_posted(self, rank: int) -> bool:
        message = self._message(rank)
        return folders.exists(message) or message.name in folders.names_in(self.folder)  # NFS caches misses

    def _wait_for(self, rank: int) -> None:
        last_beat = b""
        heard_at = time.monotonic()
        pause_seconds = _FIRST_PAUSE_SECONDS
        while not self._has_posted(rank):
            with suppress(OSError):
                beat = files.read_own(self._heartbeat(rank))
                if beat != last_beat:
                    last_beat = beat
                    heard_at = time.monotonic()
            if time.monotonic() - heard_at > self._timeout_seconds:
                raise CheckpointError(
                    f"Rank {rank} has been silent for {self._timeout_seconds} s. "
                    "Run the same command again to continue. "
                    "If the ranks are meant to run different commands, pass --alone."
                )
            time.sleep(pause_seconds)
            pause_seconds = min(_LONGEST_PAUSE_SECONDS, pause_seconds * 1.5)


def _folder_prefix(target: Path) -> str:
    return f".{target.name}.ranks-"


@contextmanager
def over_files(launch: Launch, target: Path) -> Iterator[Callable[[Any], list[Any]]]:
    """Gives an all-gather over the tasks of this job step. Rank 0 removes the folder when all have left."""
    step_numbers = [environment_number(name) for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")]
    folder = target.with_name(_folder_prefix(target) + "-".join(map(str, step_numbers)))
    mailbox = _Mailbox(folder, launch)
    changes.make_folder(folder, PRIVATE_FOLDER, exist_ok=True)
    with mailbox.beating():
        yield mailbox.all_gather
    mailbox.post(None)  # this rank needs the folder no more
    if launch.rank == 0:
        mailbox.collect()
        changes.discard_folder(folder)
        _discard_folders_of_killed_steps(target)


def _discard_folders_of_killed_steps(target: Path) -> None:
    if folders.exists(partial_path(target)):  # another run may be at work, and its ranks need theirs
        return
    for name in folders.names_in(target.parent):
        if name.startswith(_folder_prefix(target)):
            changes.discard_folder(target.parent / name)
