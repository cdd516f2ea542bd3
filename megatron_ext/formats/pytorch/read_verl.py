"""Reads verl's files, of which each rank has one for the model, one for the optimizer and one for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import Record
from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.tensors import Chain, Flat, Same, Stored, Tensor
from megatron_ext.engine.piecewise import read_checked
from megatron_ext.formats.pytorch import dtensors, finding
from megatron_ext.formats.pytorch.dtensors import Shard
from megatron_ext.formats.pytorch.layout import GENERATORS, Form, RankFiles, TorchLayout
from megatron_ext.formats.pytorch.saved import Saved, SavedOptimizer
from megatron_ext.models import module_order
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE

MODEL, OPTIMIZER, REST = "model", "optim", "extra_state"


def file_name(kind: str, rank: int, ranks: int) -> str:
    """Each rank loads only the files that bear its own numbers."""
    return f"{kind}_world_size_{ranks}_rank_{rank}.pt"


def _files_by_kind(folder: Path) -> dict[str, list[Path]]:
    """Those of every rank, for each kind that was saved."""
    matches = [match for path in folders.entries(folder) if (match := finding.RANK_FILE.fullmatch(path.name))]
    world_sizes = sorted({int(match["ranks"]) for match in matches})
    if len(world_sizes) > 1:
        raise CheckpointError(f"{folder} has files for {some(world_sizes)} ranks: saves are mixed. Keep one's.")
    (ranks,) = world_sizes
    if ranks > limits.RANKS:
        raise CheckpointError(f"{folder} is of {ranks} ranks, over the limit of {limits.RANKS}.")
    kinds = dict.fromkeys([MODEL, *(match["kind"] for match in matches)])
    files = {kind: [folder / file_name(kind, rank, ranks) for rank in range(ranks)] for kind in kinds}
    missing = [path.name for paths in files.values() for path in paths if not folders.exists(path)]
    if missing:
        raise DamagedError(f"{some(missing, 12)} is missing from {folder}. {RESTORE}")
    return files


def _loaded(paths: Sequence[Path], check_crc: bool) -> Iterator[Any]:
    """One at a time. torch.save records a file's name inside it, so that files which were swapped show."""
    for path in paths:
        saved_as = finding.RANK_FILE.fullmatch(f"{torch_read.zip_folder_name(path)}.pt")
        if saved_as and saved_as[0] != path.name:
            raise DamagedError(f"{path} was saved as {saved_as[0]}: files were swapped or renamed. {RESTORE}")
        yield torch_read.load(path, check_crc)


def _read_model(saved: Saved, paths: Sequence[Path], check_crc: bool) -> Record | None:
    """Gives one of its DTensors."""
    example = None
    shards: dict[str, list[Shard]] = {}
    for path, state_dict in zip(paths, _loaded(paths, check_crc)):
        for name, value in state_dict.items():
            if shard := dtensors.shard_of(value):
                shards.setdefault(name, []).append(shard)
                if shard.dim == 0 and example is None:
                    example = value
            elif isinstance(value, Record) and "ShardedTensor" in str(value.maker):
                raise CheckpointError(f"{path} holds ShardedTensors. Save it from FSDP with a device mesh.")
            elif value is not None:
                saved.objects.setdefault(name, value)

    for name, its_shards in shards.items():
        if len(its_shards) != len(paths):
            raise DamagedError(f"Only some model files in {paths[0].parent} have {name}: saves are mixed. {RESTORE}")
        saved.tensors[name], *saved.replicas[name] = dtensors.joined(name, its_shards)
        if its_shards[0].dim is not None:
            saved.sharded.add(name)
    saved.is_in_order = True
    return example


def _one_copy(label: str, copies: Sequence[Tensor]) -> Tensor:
    if len(copies) == 1:
        return copies[0]
    return Same(copies, f"The ranks' copies of {label} differ: files of two saves are mixed. {RESTORE}")


def _agreed_count(label: str, shards: Sequence[Shard], folder: Path) -> Tensor:
    crcs = {shard.local.storage.crc or read_checked(shard.local).tobytes() for shard in shards}
    if len(crcs) > 1:
        raise DamagedError(f"The ranks in {folder} differ in {label}: files of two saves are mixed. {RESTORE}")
    return Stored(shards[0].local)


def _read_optimizer(paths: Sequence[Path], replicas: int, check_crc: bool) -> tuple[SavedOptimizer, bool]:
    """Also gives whether its entries are FSDP1's flat units, of which each rank has a plain piece."""
    optimizer = SavedOptimizer({}, [], [])
    shards: dict[tuple[int, str], list[Shard]] = {}
    for rank, state_dict in enumerate(_loaded(paths, check_crc)):
        if rank == 0:
            optimizer = SavedOptimizer.of(state_dict)
        for position, entry in state_dict["state"].items():
            for state, value in entry.items():
                if shard := dtensors.shard_of(value):
                    shards.setdefault((position, state), []).append(shard)

    has_flat_units = False
    for (position, state), its_shards in shards.items():
        label = f"{state} of the optimizer's entry {position}"
        _, shape, dim = its_shards[0]
        if not shape:
            value = _agreed_count(label, its_shards, paths[0].parent)
        elif dim is None and len(shape) == 1:
            has_flat_units = True
            whole_shape = (sum(shard.local.numel for shard in its_shards) // replicas,)
            pieces = [Shard(shard.local, whole_shape, 0) for shard in its_shards]
            value = _one_copy(label, dtensors.joined(label, pieces))
        else:
            value = _one_copy(label, dtensors.joined(label, its_shards))
        optimizer.entries.setdefault(position, {})[state] = value
    return optimizer, has_flat_units


def units_of(names: Sequence[str]) -> list[list[str]]:
    """The parameters of each module that verl wraps in FSDP1: the root, and then each layer."""
    units: dict[str | None, list[str]] = {None: []}
    for name in names:
        units.setdefault(module_order.layer_of(name), []).append(name)
    return [unit for unit in units.values() if unit]


def _part_of_unit(unit: Tensor, shape: Shape, start: int) -> Tensor:
    if isinstance(unit, Same):
        return Same([_part_of_unit(copy, shape, start) for copy in unit.copies], unit.complaint)
    assert isinstance(unit, Flat) and isinstance(unit.line, Chain)
    return Flat(shape, unit.dtype, unit.line, start)


def by_parameter(optimizer: SavedOptimizer, shapes: Mapping[str, Shape], ranks: int) -> SavedOptimizer | None:
    """FSDP1's optimizer with an entry for each of these parameters. None unless the units' lengths fit them.

    A unit is its parameters end to end, padded to a multiple of the ranks that share it.
    """
    units = units_of(list(shapes))
    if optimizer.members != [list(range(len(units)))]:
        return None
    entries: dict[Any, dict[str, Any]] = {}
    for position, names in enumerate(units):
        numel = sum(prod(shapes[name]) for name in names)
        for state, value in optimizer.entries.get(position, {}).items():
            is_moment = isinstance(value, Tensor) and len(value.shape) == 1
            if is_moment and value.numel != numel + -numel % ranks:
                return None
            start = 0
            for name in names:
                entries.setdefault(name, {})[state] = _part_of_unit(value, shapes[name], start) if is_moment else value
                start += prod(shapes[name])
    return replace(optimizer, entries=entries, members=[list(shapes)], names=None)


def replicas_in(saved: Saved) -> int:
    """How many sets of ranks have each saved the whole model. More than one under HSDP."""
    return min((1 + len(saved.replicas[name]) for name in saved.sharded), default=saved.ranks or 1)


def read(folder: Path, check_crc: bool) -> Saved:
    """The save in a folder such as global_step_3/actor."""
    files = _files_by_kind(folder)
    saved = Saved(TorchLayout(Form.BY_RANK), [path for paths in files.values() for path in paths])
    saved.ranks = len(files[MODEL])
    example = _read_model(saved, files[MODEL], check_crc)

    has_flat_units = False
    if OPTIMIZER in files:
        optimizer, has_flat_units = _read_optimizer(files[OPTIMIZER], replicas_in(saved), check_crc)
        saved.optimizers = [optimizer]
    generators = []
    for rank, rest in enumerate(_loaded(files.get(REST, []), check_crc)):
        if GENERATORS in rest:
            generators.append(rest[GENERATORS])
        if rank == 0:
            saved.scheduler = rest.pop("lr_scheduler", None)
            saved.client_state = rest
    if generators:
        saved.client_state[GENERATORS] = generators

    rank_files = RankFiles(example, has_flat_units)
    saved.layout = TorchLayout(Form.BY_RANK, optimizer_files=tuple(files.get(OPTIMIZER, ())), rank_files=rank_files)
    return saved
