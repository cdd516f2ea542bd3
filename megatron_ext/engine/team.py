"""The processes that share one command. All that they need from each other is an all-gather."""

from __future__ import annotations

import json
import os
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megatron_ext.core.errors import CheckpointError
from megatron_ext.storage.access import PRIVATE_FOLDER, open_private

Exchange = Callable[[Any], list[Any]]
_SILENCE_SECONDS = 300


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    kind: Literal["alone", "mpi", "slurm"] = "alone"
    rank: int = 0
    size: int = 1
    neighbours: int = 1  # ranks on this node


def _number(*names: str, default: int = 0) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), default)


def _is_connected() -> bool:
    """A program that a rank runs inherits its variables, but not its socket to the launcher."""
    try:
        return "PMI_FD" not in os.environ or stat.S_ISSOCK(os.fstat(_number("PMI_FD")).st_mode)
    except OSError:
        return False


def detect() -> Launch:
    """SLURM_NTASKS is set throughout an allocation; only the tasks of an srun have the step's variables."""
    if not _is_connected():
        return Launch()
    neighbours = _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if neighbours:
        size = _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        rank = _number("OMPI_COMM_WORLD_RANK", "PMI_RANK")
        return Launch("mpi", rank, size, neighbours) if size > 1 else Launch()
    size = _number("SLURM_STEP_NUM_TASKS")
    if size > 1 and "SLURM_PTY_PORT" not in os.environ:
        nodes = _number("SLURM_STEP_NUM_NODES", default=1)
        return Launch("slurm", _number("SLURM_PROCID"), size, -(-size // nodes))
    return Launch()


@contextmanager
def _over_mpi(launch: Launch) -> Iterator[Exchange]:
    try:
        import mpi4py

        mpi4py.rc.finalize = False  # a rank that fails alone must exit, not wait for the others
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CheckpointError(
            "Running under mpirun needs mpi4py and an MPI library: install megatron-ext[mpi], or pass --alone."
        ) from error
    if MPI.COMM_WORLD.Get_size() != launch.size:
        raise CheckpointError("mpi4py uses another MPI than this mpirun. Launch with that MPI's own mpirun.")

    def exchange(value: Any) -> list[Any]:
        waiting = MPI.COMM_WORLD.Ibarrier()
        while not waiting.Test():  # a blocking call would spin on a CPU that the others need, and miss signals
            time.sleep(0.005)
        return list(MPI.COMM_WORLD.allgather(value))

    yield exchange
    MPI.Finalize()


def _write_private(path: Path, text: str) -> None:
    with open(path, "w", opener=open_private) as file:
        file.write(text)


def _patience_seconds() -> int:
    given = os.environ.get("MEGATRON_EXT_RANK_TIMEOUT", "").strip()
    if not given:
        return _SILENCE_SECONDS
    if not given.isdecimal() or int(given) == 0:
        raise CheckpointError(f"MEGATRON_EXT_RANK_TIMEOUT takes a whole number of seconds, such as 600, not '{given}'.")
    return int(given)


class _Mailbox:
    """Under srun the ranks meet in the shared file system, which needs no PMI plug-in to match an MPI."""

    def __init__(self, folder: Path, launch: Launch) -> None:
        self.folder, self.launch, self.round = folder, launch, 0
        self.stop = threading.Event()
        self.patience_seconds = _patience_seconds()

    def beat(self) -> None:
        while True:
            with suppress(OSError):
                _write_private(self.folder / f"alive.{self.launch.rank}", str(time.time()))
            if self.stop.wait(1):
                return

    def post(self, value: Any) -> None:
        self.round += 1
        temporary = self.folder / f"next.{self.launch.rank}"
        _write_private(temporary, json.dumps(value))
        os.replace(temporary, self.folder / f"{self.round}.{self.launch.rank}")

    def collect(self, rank: int) -> Any:
        patience = self.patience_seconds
        pulse, heard, pause = "", time.monotonic(), 0.005
        name = f"{self.round}.{rank}"
        while not (self.folder / name).exists() and name not in os.listdir(self.folder):  # NFS caches misses
            with suppress(OSError):
                if (latest := (self.folder / f"alive.{rank}").read_text()) != pulse:
                    pulse, heard = latest, time.monotonic()
            if time.monotonic() - heard > patience:
                raise CheckpointError(
                    f"Rank {rank} has been silent for {patience} s. Run the same command again to continue. "
                    "If the ranks are meant to run different commands, pass --alone."
                )
            time.sleep(pause)
            pause = min(0.5, pause * 1.5)
        return json.loads((self.folder / name).read_text())

    def exchange(self, value: Any) -> list[Any]:
        self.post(value)
        return [self.collect(rank) for rank in range(self.launch.size)]


@contextmanager
def _over_files(launch: Launch, target: Path) -> Iterator[Exchange]:
    step = "-".join(str(_number(name)) for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"))
    prefix = f".{target.name}.ranks-"
    mailbox = _Mailbox(target.with_name(prefix + step), launch)
    mailbox.folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
    heart = threading.Thread(target=mailbox.beat, daemon=True)
    heart.start()
    try:
        yield mailbox.exchange
    finally:
        mailbox.stop.set()
        heart.join()
    mailbox.post(None)
    if launch.rank == 0:
        for rank in range(launch.size):
            mailbox.collect(rank)
        finished = not target.with_name(f".{target.name}.partial").exists()
        for folder in target.parent.iterdir():
            if folder == mailbox.folder or (finished and folder.name.startswith(prefix)):
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def join(launch: Launch, target: Path) -> Iterator[Exchange]:
    """Every rank must make the same calls of the exchange. Values are JSON data. The target's parent must exist."""
    if launch.kind == "alone":
        yield lambda value: [value]
    else:
        with _over_mpi(launch) if launch.kind == "mpi" else _over_files(launch, target) as exchange:
            yield exchange
