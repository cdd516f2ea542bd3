"""Finds this process's place among the tasks that mpirun, srun or a job array started, from its environment."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from typing import Literal

from megatron_ext.core.errors import CheckpointError
from megatron_ext.storage import processes
from megatron_ext.storage.descriptors import is_socket


@dataclass(frozen=True)
class Launch:
    """This process's place among those that share one command. By default it is alone."""

    kind: Literal["alone", "mpirun", "srun", "array"] = "alone"
    rank: int = 0
    world_size: int = 1
    ranks_on_node: int = 1
    name: str = ""  # SLURM's numbers for it, which all its tasks have and no other launch has
    pmi: Literal["pmi", "pmix"] | None = None  # the interface by which srun lets MPI start
    starts_together: bool = False  # whether all its tasks are known to have been started


def _number(*names: str, default: int = 0) -> int:
    """The value of the first of these variables that holds a whole number."""
    for name in names:
        value = os.environ.get(name, "")
        if value.isdigit():
            return int(value)
    return default


def detect_launch(distributed: bool = True, array: bool = False) -> Launch:
    """How this process was launched. The only rank of a launch counts as alone."""
    if array:
        return _in_array(_under_srun() if distributed else Launch())
    if not distributed or _is_child_of_a_rank():
        return Launch()
    if ranks_on_node := _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        return _under_mpirun(ranks_on_node)
    if "PALS_RANKID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ:  # Cray's mpiexec
        return _under_mpirun(_number("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE", default=1))
    return _under_srun()


def _is_child_of_a_rank() -> bool:
    """A program that a rank runs inherits its variables, but not its socket to the launcher."""
    if "PMI_FD" not in os.environ or is_socket(_number("PMI_FD")):
        return False
    return "MPI_LOCALNRANKS" in os.environ or _is_pmi_of_this_step()


def _under_mpirun(ranks_on_node: int) -> Launch:
    world_size = _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    if world_size <= 1:
        return Launch()
    rank = _number("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID")
    return Launch("mpirun", rank, world_size, ranks_on_node)


def _under_srun() -> Launch:
    """SLURM_NTASKS is set throughout an allocation; only the tasks of an srun have the step's variables."""
    world_size = _number("SLURM_STEP_NUM_TASKS")
    if world_size <= 1 or not _is_task_of_this_step():
        return Launch()
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID", "SLURM_STEPID")
    pmi: Literal["pmi", "pmix"] | None = None
    if os.environ.get("PMIX_NAMESPACE") == f"slurm.pmix.{job}.{step}":
        pmi = "pmix"
    elif _is_pmi_of_this_step():
        pmi = "pmi"
    return Launch(
        "srun",
        _number("SLURM_PROCID"),
        world_size,
        ranks_on_node=math.ceil(world_size / max(1, _number("SLURM_STEP_NUM_NODES"))),
        name=f"step-{job}-{_number('SLURM_RESTART_COUNT')}-{step}",
        pmi=pmi,
        starts_together="SLURM_TASK_PID" in os.environ,
    )


def _is_task_of_this_step() -> bool:
    """A job that is submitted from a step inherits that step's variables, and so does a command in `srun --pty`."""
    if _number("SLURM_PROCID", default=-1) not in range(_number("SLURM_STEP_NUM_TASKS")):
        return False
    if "SLURM_PTY_PORT" in os.environ and _number("SLURM_PROCID") == 0 and processes.has_terminal():
        return False
    starter = processes.title_of_parent(_number("SLURM_TASK_PID"))  # such as 'slurmstepd: [123.batch]'
    return not starter.endswith((".batch]", ".interactive]"))


def _is_pmi_of_this_step() -> bool:
    """Whether srun has set up PMI-2 or Cray's PMI for this task."""
    is_same_size = _number("PMI_SIZE", default=-1) == _number("SLURM_STEP_NUM_TASKS")
    return is_same_size and _number("PMI_RANK", default=-1) == _number("SLURM_PROCID")


def _in_array(step: Launch) -> Launch:
    """The launch that is all tasks of the job array, each of which may run a `step` of several."""
    count = _number("SLURM_ARRAY_TASK_COUNT")
    if not count:
        raise CheckpointError("--array is for the tasks of a SLURM job array. Submit with 'sbatch --array=0-7'.")
    first, last = _number("SLURM_ARRAY_TASK_MIN"), _number("SLURM_ARRAY_TASK_MAX")
    stride = max(1, _number("SLURM_ARRAY_TASK_STEP"))
    numbers = range(first, last + 1, stride)
    if len(numbers) != count or _number("SLURM_ARRAY_TASK_ID") not in numbers:
        raise CheckpointError(
            f"--array needs evenly spaced task numbers, and this array has {count} from {first} to {last}. "
            f"Submit it with --array=0-{count - 1}: any number of tasks continues a stopped run."
        )
    return replace(
        step,
        kind="array",
        rank=numbers.index(_number("SLURM_ARRAY_TASK_ID")) * step.world_size + step.rank,
        world_size=count * step.world_size,
        name=f"array-{_number('SLURM_ARRAY_JOB_ID')}",
        pmi=None,
        starts_together=False,
    )
