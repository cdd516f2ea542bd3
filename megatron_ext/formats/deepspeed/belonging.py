"""Whether each file of a save is where it was written: no rank twice, and no two files swapped."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from megatron_ext.core.dtypes import bits
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.tensors import Stored
from megatron_ext.core.views import View
from megatron_ext.engine.measure import same_views
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import folder, run_state
from megatron_ext.formats.deepspeed.ranks import Ranks

_RESTORE = "Restore the files under their own names, from one save."
_ZIP_HEADER = struct.Struct("<4s22xH2x")  # signature, and the length of the first entry's name
_SAMPLE = 256  # elements
_FEW_VALUES = 8  # a partition with no more distinct values may be a norm's initial ones and zeros


def saved_as(path: Path, known_names: str = folder.ANY_FILE) -> str | None:
    """The name under which a file was written, if it is a known one: torch.save names the zip's folder after it."""
    with path.open("rb") as file:
        header = file.read(_ZIP_HEADER.size)
        if len(header) < _ZIP_HEADER.size:
            return None
        signature, length = _ZIP_HEADER.unpack(header)
        name = file.read(length).partition(b"/")[0].decode(errors="replace") + ".pt"
    return name if signature == b"PK\x03\x04" and re.fullmatch(known_names, name) else None


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?<=_)\d+", name)]


def check_ranks(paths: Sequence[Path]) -> None:
    """Refuses a file that was written by another rank, or for another expert, than its name says."""
    for path in paths:
        original = saved_as(path)
        if original and _numbers(original) != _numbers(path.name):
            raise DamagedError(f"{path} was written as {original}: it is a copy, or two files are swapped. {_RESTORE}")


def check_states(paths: Iterable[Path]) -> None:
    """Refuses a universal checkpoint's file that was written as another state of its parameter."""
    for path in paths:
        original = saved_as(path, r"(fp32|exp_avg|exp_avg_sq)\.pt")
        if original not in (None, path.name):
            raise DamagedError(f"{path} was written as {original}: it is a copy, or two files are swapped. {_RESTORE}")


def check_recorded_ranks(ranks: Ranks) -> None:
    """Megatron's arguments say which rank saved them, unless another tool has since changed the topology."""
    topology = ranks.topology
    saved = {place: run_state.args_of(files[0]) for place, files in ranks.states.items()}
    numbers = {place: args.get("rank") for place, args in saved.items() if args.get("world_size") == topology.gpus}
    if len(set(numbers.values())) < 2:
        return
    for (stage, tp_rank), number in numbers.items():
        if type(number) is int and (number // (topology.tp * topology.dp), number % topology.tp) != (stage, tp_rank):
            raise DamagedError(
                f"The model file of mp_rank_{stage * topology.tp + tp_rank:02d} was saved by rank {number}, which had "
                f"another place: it is a copy, or two files are swapped. {_RESTORE}"
            )


def check_layers(layers: dict[tuple[int, ...], Path]) -> None:
    """Layers may be renumbered for another trainer, as long as they keep their order and their TP rank."""
    by_tp_rank: dict[int, list[tuple[int, Path]]] = {}
    for (_, tp_rank), path in sorted(layers.items()):
        original = saved_as(path)
        if original is None:
            continue
        index, *written_by = _numbers(original)
        if written_by and written_by[0] != max(tp_rank, 0):
            raise DamagedError(f"{path} was written as {original}, by another TP rank. {_RESTORE}")
        by_tp_rank.setdefault(tp_rank, []).append((index, path))
    for files in by_tp_rank.values():
        for (index, path), (next_index, next_path) in pairwise(files):
            if next_index <= index:
                raise DamagedError(
                    f"{path} and {next_path.name} were written as layers {index} and {next_index}: one is a copy, or "
                    f"they are swapped. {_RESTORE} If you meant it, write them again with torch.save."
                )


def check_partitions_differ(partitions: Sequence[View], labels: Sequence[str]) -> None:
    """Refuses two DP ranks that hold the same part of a tensor. Parts that are nearly constant may rightly be alike."""
    seen: dict[bytes, int] = {}
    with Reader() as reader:
        for rank, view in enumerate(partitions):
            if not view.numel:
                continue
            sample = bits(Stored(view).sample(reader, [(0, min(view.numel, _SAMPLE))]))
            if len(np.unique(sample)) <= _FEW_VALUES:
                continue
            other = seen.setdefault(sample.tobytes(), rank)
            if other != rank and same_views(view, partitions[other]):
                raise DamagedError(
                    f"{labels[rank]} and {labels[other]} hold the same partition: one is a copy. {_RESTORE}"
                )
