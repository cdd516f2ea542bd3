"""A model's weights alone, under Hugging Face's file names: safetensors or torch, in one file or sharded."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.containers import safetensors, torch_read
from megatron_ext.containers.files import read_json
from megatron_ext.containers.records import View
from megatron_ext.errors import CheckpointError, DamagedError, some
from megatron_ext.formats import result_kinds
from megatron_ext.formats.checkpoint import WEIGHT, Checkpoint, Kind, Parameter, Topology
from megatron_ext.formats.folder import Location
from megatron_ext.formats.modules import Modules, StateDict, views_of
from megatron_ext.placement import WHOLE, Opaque, Placement
from megatron_ext.planner.plan import Plan
from megatron_ext.release import Release
from megatron_ext.tensors import Stored, Tensor, Value

_NAMES = {"safetensors": ("model", "safetensors"), "torch": ("pytorch_model", "bin")}
_ENTRY_FILES = [f"{stem}.{suffix}{index}" for stem, suffix in _NAMES.values() for index in ("", ".index.json")]
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def is_one(path: Path) -> bool:
    return path.suffix in SUFFIXES if path.is_file() else any((path / name).exists() for name in _ENTRY_FILES)


def _load(path: Path, check_crc: bool) -> dict[str, View]:
    if path.suffix == ".safetensors":
        return safetensors.load(path)
    saved = torch_read.load(path, check_crc)
    views = views_of(saved)
    if objects := [name for name, holds in StateDict.emptied(saved).objects.items() if holds]:
        raise CheckpointError(f"{some(objects)} in {path} is not a plain tensor: quantised or sparse. Save it as one.")
    return views


def shard_files(path: Path) -> tuple[list[Path], dict[str, str]]:
    """The files, the index last if there is one, and the file of each tensor by that index."""
    if path.is_dir():
        entry = next((path / name for name in _ENTRY_FILES if (path / name).exists()), None)
        if entry is None:
            raise CheckpointError(f"{path} has no model.safetensors, pytorch_model.bin or index of them.")
        path = entry
    if path.suffix != ".json":
        return [path], {}
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(isinstance(name, str) for name in homes.values()):
        raise DamagedError(f"{path} has no weight_map. Download it again.")
    if outside := [name for name in homes.values() if "/" in name or name == ".." or not name.isprintable()]:
        raise DamagedError(f"The index {path} names {outside[0]!r}, which is no file beside it. Download it again.")
    return [*(path.parent / name for name in dict.fromkeys(homes.values())), path], homes


def read(path: Path, check_crc: bool = True) -> tuple[dict[str, Tensor], list[Path]]:
    """The tensors of a file or a model's folder, and the files that were read."""
    files, homes = shard_files(path)
    tensors: dict[str, Tensor] = {}
    for file in files[:-1] if homes else files:
        views = _load(file, check_crc)
        if twice := [name for name in views if name in tensors]:
            raise DamagedError(f"{some(twice)} is in {file} and in another shard. Download the model again.")
        tensors |= {name: Stored(view) for name, view in views.items()}
    if lost := [name for name in homes if name not in tensors]:
        raise DamagedError(f"{files[-1]} lists {some(lost)}, which no shard holds. Download the model again.")
    if not tensors:
        raise CheckpointError(f"{path} holds no tensors. Give a state_dict.")
    return tensors, files


def as_checkpoint(path: Path, check_crc: bool) -> Checkpoint:
    tensors, files = read(path, check_crc)
    parameters = {
        name: Parameter(Kind.UNTRAINED, Opaque((tensor.shape,)), {WEIGHT: [[{WHOLE: tensor}]]})
        for name, tensor in tensors.items()
    }
    modules = Modules(StateDict.of(parameters))
    return Checkpoint(
        Location(path), "state_dict", Release.recorded(None), Topology(), parameters, modules, files=tuple(files)
    )


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor to write. The same entry under two names is a tie."""

    value: Value
    placement: Placement

    @staticmethod
    def of(tensor: Tensor) -> Entry:
        return Entry({WHOLE: tensor}, Opaque((tensor.shape,)))

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel * tensor.dtype.itemsize for tensor in self.value.values())


def write(plan: Plan, entries: Mapping[str, Entry], container: str, max_shard_bytes: int) -> None:
    """Tied names share a storage in a torch file. safetensors cannot share, so there each is a copy."""
    shards: list[dict[str, Entry]] = [{}]
    home: dict[Entry, int] = {}
    nbytes = total = 0
    for name, entry in entries.items():
        if container == "torch" and entry in home:
            shards[home[entry]][name] = entry
            continue
        if shards[-1] and nbytes + entry.nbytes > max_shard_bytes:
            shards.append({})
            nbytes = 0
        shards[-1][name], home[entry] = entry, len(shards) - 1
        nbytes, total = nbytes + entry.nbytes, total + entry.nbytes
    stem, suffix = _NAMES[container]
    weight_map: dict[str, str] = {}
    for number, held in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.{suffix}" if len(shards) > 1 else f"{stem}.{suffix}"
        weight_map |= dict.fromkeys(held, file)
        if container == "torch":
            views = {entry: plan.shard(entry.value, entry.placement) for entry in dict.fromkeys(held.values())}
            plan.save(file, OrderedDict((name, views[entry]) for name, entry in held.items()))
        else:
            plan.add(file, safetensors.archive({n: plan.shard(e.value, e.placement) for n, e in held.items()}))
    if len(shards) > 1:
        file = f"{stem}.{suffix}.index.json"
        plan.write(file, json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2) + "\n")
    plan.markers.append(file)
    plan.replaces = result_kinds.exported_model
