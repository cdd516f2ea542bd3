"""Connects the ranks that share one command over MPI. All that they need from each other is an all-gather."""

from __future__ import annotations

import atexit
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.engine.launcher import Launch

AllGather = Callable[[Any], list[Any]]  # takes this rank's value, and gives those of all ranks, in order
_POLL_SECONDS = 0.005


def alone(value: Any) -> list[Any]:
    """The all-gather of one process."""
    return [value]


@contextmanager
def connect(launch: Launch) -> Iterator[AllGather | None]:
    """Gives an all-gather, of which every rank must make the same calls. None if the tasks have no MPI."""
    if launch.kind == "alone":
        yield alone
        return
    mpi = _started_mpi(launch)
    if mpi is None:
        yield None
        return

    def all_gather(value: Any) -> list[Any]:
        barrier = mpi.COMM_WORLD.Ibarrier()
        while not barrier.Test():  # a blocking call would spin on a CPU that the others need, and miss signals
            time.sleep(_POLL_SECONDS)
        return list(mpi.COMM_WORLD.allgather(value))

    atexit.unregister(_finalize)  # a rank that fails alone must exit, not wait for the others
    yield all_gather
    atexit.register(_finalize)


def _finalize() -> None:
    from mpi4py import MPI

    if not MPI.Is_finalized():
        MPI.Finalize()


def _interface_of(library_version: str) -> str:
    """The one by which this MPI starts. MPICH and its heirs give their build options with their version."""
    if "Open MPI" in library_version or "-pmix" in library_version or "=pmix" in library_version:
        return "pmix"
    return "pmi"


def _started_mpi(launch: Launch) -> Any:
    """mpi4py's module, if it connects the ranks of this launch. Those of srun can do without."""
    if launch.kind != "mpirun" and launch.pmi is None:
        return None
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if launch.kind == "srun":
            return None
        raise CheckpointError(
            "Running under mpirun needs mpi4py and an MPI library: install megatron-ext[mpi], or pass --alone."
        ) from error
    if not MPI.Is_initialized():
        if launch.kind == "srun" and launch.pmi != _interface_of(MPI.Get_library_version()):
            return None  # it would abort the process
        MPI.Init_thread()
    if MPI.COMM_WORLD.Get_size() == launch.world_size:
        return MPI
    if launch.kind == "srun":
        atexit.register(_finalize)
        return None
    raise CheckpointError("mpi4py uses another MPI than this mpirun. Launch with that MPI's own mpirun.")
