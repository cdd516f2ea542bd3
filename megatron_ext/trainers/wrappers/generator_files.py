"""The files in which Trainer and Accelerate keep each rank's random generators, for a new number of ranks."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read, torch_write
from megatron_ext.core.plan import Plan
from megatron_ext.storage.files import copy_file
from megatron_ext.trainers.wrappers import rng

_FILE_NAME = re.compile(r"rng_state(_(?P<trainer_rank>\d+))?\.pth|random_states_(?P<accelerate_rank>\d+)\.pkl")
_TRAINER_CPU, _TRAINER_GPU = "cpu", "cuda"
_ACCELERATE_CPU, _ACCELERATE_GPU = "torch_manual_seed", "torch_cuda_manual_seed"
_TORCH_GENERATORS = (_TRAINER_CPU, _TRAINER_GPU, _ACCELERATE_CPU, _ACCELERATE_GPU)


def is_generator_file(path: Path) -> bool:
    """Whether a file, by its name, holds a rank's generators."""
    return _FILE_NAME.fullmatch(path.name) is not None


def write(plan: Plan, paths: Iterable[Path], ranks: int, prefix: str = "") -> None:
    """Plans a file for each of `ranks` ranks from the saved ones, which are among `paths`.

    A rank that existed keeps its file. If the saved ranks were seeded alike the new ones are too, and if they were
    not, each new one gets a stream of its own.
    """
    saved = _in_rank_order(paths)
    if not saved:
        return
    state_to_reseed = None
    if ranks > len(saved):
        state_to_reseed = _state_if_ranks_differ(saved)
    for rank in range(ranks):
        name = prefix + _file_name(saved[0], rank, ranks)
        if rank < len(saved) or state_to_reseed is None:
            copy_file(plan, name, saved[rank % len(saved)])
        else:
            torch_write.save(plan, name, _reseeded(state_to_reseed, rank))


def _in_rank_order(paths: Iterable[Path]) -> list[Path]:
    by_rank = {}
    for path in paths:
        if match := _FILE_NAME.fullmatch(path.name):
            rank = int(match["trainer_rank"] or match["accelerate_rank"] or 0)
            by_rank[rank] = path
    return [by_rank[rank] for rank in sorted(by_rank)]


def _file_name(saved: Path, rank: int, ranks: int) -> str:
    """The name that the library which wrote `saved` looks for."""
    if saved.suffix == ".pkl":
        return f"random_states_{rank}.pkl"
    if ranks == 1:
        return "rng_state.pth"
    return f"rng_state_{rank}.pth"


def _state_if_ranks_differ(saved: list[Path]) -> dict[str, Any] | None:
    """The first rank's state, unless the second has the same CPU generator, or there is no second."""
    states: list[dict[str, Any]] = [torch_read.load(path) for path in saved[:2]]
    cpu_generators = {rng.content(state.get(_TRAINER_CPU, state.get(_ACCELERATE_CPU))) for state in states}
    if len(cpu_generators) < 2:
        return None
    return states[0]


def _reseeded(state: dict[str, Any], rank: int) -> dict[str, Any]:
    """With new streams for torch's generators. Python's and NumPy's stay as they are."""
    new_state = dict(state)
    for key in _TORCH_GENERATORS:
        if key in state:
            new_state[key] = rng.reseeded(state[key], rank)
    return new_state
