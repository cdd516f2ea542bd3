"""Whether each file of a save is where it was written: no rank twice, and no two files swapped."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ext.containers import torch_read
from megatron_ext.core.dtypes import bits
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.tensors import Stored
from megatron_ext.core.views import View
from megatron_ext.engine.piecewise import same_views
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import folder, run_state
from megatron_ext.formats.deepspeed.ranks import Ranks

_RESTORE = "Restore the files under their own names, from one save."
_STATE_FILES = r"(fp32|exp_avg|exp_avg_sq)\.pt"  # of a universal checkpoint
_SAMPLE_ELEMENTS = 256
_FEW_VALUES = 8  # a partition with no more distinct values may be a norm's initial ones and zeros


def saved_as(path: Path, known_names: str = folder.ANY_FILE) -> str | None:
    """The name under which a file was written, if it is a known one: torch.save names the zip's folder after it."""
    stem = torch_read.zip_folder_name(path)
    if stem is None:
        return None
    name = f"{stem}.pt"
    return name if re.fullmatch(known_names, name) else None


def _numbers_in(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?<=_)\d+", name)]


def _misplaced(path: Path, original_name: str) -> DamagedError:
    return DamagedError(f"{path} was written as {original_name}: it is a copy, or two files are swapped. {_RESTORE}")


def check_ranks(paths: Sequence[Path]) -> None:
    """Refuses a file that was written by another rank, or for another expert, than its name says."""
    for path in paths:
        original_name = saved_as(path)
        if original_name is not None and _numbers_in(original_name) != _numbers_in(path.name):
            raise _misplaced(path, original_name)


def check_states(paths: Iterable[Path]) -> None:
    """Refuses a universal checkpoint's file that was written as another state of its parameter."""
    for path in paths:
        original_name = saved_as(path, _STATE_FILES)
        if original_name is not None and original_name != path.name:
            raise _misplaced(path, original_name)


def check_recorded_ranks(ranks: Ranks) -> None:
    """Refuses a model file whose Megatron arguments say that a rank in another place saved it.

    They tell nothing if another tool has since changed the topology, or given all files the same arguments.
    """
    topology = ranks.topology
    recorded_ranks = {}
    for place, states in ranks.states.items():
        args = run_state.args_of(states[0])
        if args.get("world_size") == topology.gpus:
            recorded_ranks[place] = args.get("rank")
    if len(set(recorded_ranks.values())) < 2:
        return
    ranks_per_stage = topology.tp * topology.dp
    for (stage, tp_rank), rank in recorded_ranks.items():
        if type(rank) is not int:
            continue
        if rank // ranks_per_stage != stage or rank % topology.tp != tp_rank:
            raise DamagedError(
                f"The model file of mp_rank_{stage * topology.tp + tp_rank:02d} was saved by rank {rank}, which had "
                f"another place: it is a copy, or two files are swapped. {_RESTORE}"
            )


class _LayerFile(NamedTuple):
    path: Path
    original_index: int


def check_layers(layers: folder.FilesByNumbers) -> None:
    """Refuses layer files that changed their order or their TP rank. They may be renumbered for another trainer."""
    by_tp_rank: dict[int, list[_LayerFile]] = {}
    for (_, tp_rank), path in sorted(layers.items()):
        original_name = saved_as(path)
        if original_name is None:
            continue
        numbers = _numbers_in(original_name)  # the layer, and then the TP rank if the name has one
        expected_tp_rank = 0 if tp_rank == folder.ABSENT else tp_rank
        if len(numbers) > 1 and numbers[1] != expected_tp_rank:
            raise DamagedError(f"{path} was written as {original_name}, by another TP rank. {_RESTORE}")
        by_tp_rank.setdefault(tp_rank, []).append(_LayerFile(path, numbers[0]))
    for files in by_tp_rank.values():
        _check_order(files)


def _check_order(files: list[_LayerFile]) -> None:
    for earlier, later in pairwise(files):
        if later.original_index <= earlier.original_index:
            raise DamagedError(
                f"{earlier.path} and {later.path.name} were written as layers {earlier.original_index} and "
                f"{later.original_index}: one is a copy, or they are swapped. {_RESTORE} "
                "If you meant it, write them again with torch.save."
            )


def check_partitions_differ(partitions: Sequence[View], labels: Sequence[str]) -> None:
    """Refuses two DP ranks that hold the same part of a tensor. Parts that are nearly constant may rightly be alike."""
    first_rank_by_sample: dict[bytes, int] = {}
    with Reader() as reader:
        for rank, partition in enumerate(partitions):
            if not partition.numel:
                continue
            first_elements = (0, min(partition.numel, _SAMPLE_ELEMENTS))
            sample = bits(Stored(partition).sample(reader, [first_elements]))
            if len(np.unique(sample)) <= _FEW_VALUES:
                continue
            first_rank = first_rank_by_sample.setdefault(sample.tobytes(), rank)
            if first_rank != rank and same_views(partition, partitions[first_rank]):
                raise DamagedError(
                    f"{labels[rank]} and {labels[first_rank]} hold the same partition: one is a copy. {_RESTORE}"
                )
