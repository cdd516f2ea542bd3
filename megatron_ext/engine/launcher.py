"""Finds this process's place among the ranks that mpirun or srun started, from its environment."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Literal

from megatron_ext.storage.descriptors import is_socket


@dataclass(frozen=True)
class Launch:
    """This process's place among those that share one command. By default it is alone."""

    kind: Literal["alone", "mpi", "slurm"] = "alone"
    rank: int = 0
    world_size: int = 1
    ranks_on_node: int = 1


def environment_number(*names: str, default: int = 0) -> int:
    """The value of the first of these variables that holds a whole number."""
    for name in names:
        value = os.environ.get(name, "")
        if value.isdigit():
            return int(value)
    return default


def _is_child_of_a_rank() -> bool:
    """A program that a rank runs inherits its variables, but not its socket to the launcher."""
    return "PMI_FD" in os.environ and not is_socket(environment_number("PMI_FD"))


def detect_launch() -> Launch:
    """How this process was launched. The only rank of a launch counts as alone."""
    if _is_child_of_a_rank():
        return Launch()
    mpi_ranks_on_node = environment_number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if mpi_ranks_on_node:
        return _under_mpirun(mpi_ranks_on_node)
    return _under_srun()


def _under_mpirun(ranks_on_node: int) -> Launch:
    world_size = environment_number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    if world_size <= 1:
        return Launch()
    rank = environment_number("OMPI_COMM_WORLD_RANK", "PMI_RANK")
    return Launch("mpi", rank, world_size, ranks_on_node)


def _under_srun() -> Launch:
    """SLURM_NTASKS is set throughout an allocation; only the tasks of an srun have the step's variables."""
    world_size = environment_number("SLURM_STEP_NUM_TASKS")
    is_interactive = "SLURM_PTY_PORT" in os.environ
    if world_size <= 1 or is_interactive:
        return Launch()
    nodes = environment_number("SLURM_STEP_NUM_NODES", default=1)
    return Launch("slurm", environment_number("SLURM_PROCID"), world_size, math.ceil(world_size / nodes))
