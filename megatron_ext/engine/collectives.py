"""Connects the ranks that share one command. All that they need from each other is an all-gather."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.engine.launcher import Launch
from megatron_ext.engine.mailbox import over_files

AllGather = Callable[[Any], list[Any]]  # takes this rank's value, and gives those of all ranks, in order
_POLL_SECONDS = 0.005


def connect(launch: Launch, target: Path) -> AbstractContextManager[AllGather]:
    """Gives an all-gather over the ranks that write `target`, whose parent must exist.

    Every rank must make the same calls of it. Values are JSON data, so a tuple may come back as a list.
    """
    if launch.kind == "mpi":
        return _over_mpi(launch)
    if launch.kind == "slurm":
        return over_files(launch, target)
    return nullcontext(lambda value: [value])


@contextmanager
def _over_mpi(launch: Launch) -> Iterator[AllGather]:
    try:
        import mpi4py

        mpi4py.rc.finalize = False  # a rank that fails alone must exit, not wait for the others
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CheckpointError(
            "Running under mpirun needs mpi4py and an MPI library: install megatron-ext[mpi], or pass --alone."
        ) from error
    if MPI.COMM_WORLD.Get_size() != launch.world_size:
        raise CheckpointError("mpi4py uses another MPI than this mpirun. Launch with that MPI's own mpirun.")

    def all_gather(value: Any) -> list[Any]:
        barrier = MPI.COMM_WORLD.Ibarrier()
        while not barrier.Test():  # a blocking call would spin on a CPU that the others need, and miss signals
            time.sleep(_POLL_SECONDS)
        return list(MPI.COMM_WORLD.allgather(value))

    yield all_gather
    MPI.Finalize()
