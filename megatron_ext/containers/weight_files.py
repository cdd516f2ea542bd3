"""A model's weights alone, under Hugging Face's file names: safetensors or torch, in one file or sharded."""

from __future__ import annotations

import json
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.containers import numpy_objects, safetensors, torch_read, torch_write
from megatron_ext.containers.records import walk
from megatron_ext.containers.state_dicts import StateDict, leaves, views_of
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.placement import WHOLE, Opaque, Placement
from megatron_ext.core.plan import Plan
from megatron_ext.core.tensors import InMemory, Stored, Tensor, Value
from megatron_ext.storage.files import read_json

_NAMES = {"safetensors": ("model", "safetensors"), "torch": ("pytorch_model", "bin")}
_ENTRY_FILES = [f"{stem}.{suffix}{index}" for stem, suffix in _NAMES.values() for index in ("", ".index.json")]
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def is_one(path: Path) -> bool:
    return path.suffix in SUFFIXES if path.is_file() else any((path / name).exists() for name in _ENTRY_FILES)


def _load(path: Path, check_crc: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file's tensors, with NumPy's arrays among them, and its other entries, such as a step count."""
    if path.suffix == ".safetensors":
        return {name: Stored(view) for name, view in safetensors.load(path).items()}, {}
    saved = torch_read.load(path, check_crc)
    views, holds_tensors = views_of(saved), StateDict.emptied(saved).objects
    tensors: dict[str, Tensor] = {}
    others = {}
    for name, value in leaves(saved, ""):
        if name in views:
            tensors[name] = Stored(views[name])
        elif (array := numpy_objects.as_array(value)) is not None:
            tensors[name] = InMemory(array)
        elif holds_tensors.get(name):
            raise CheckpointError(f"{name} in {path} is not a plain tensor: quantised or sparse. Save it as one.")
        elif any(numpy_objects.is_numpy(inner) for inner, _ in walk(value)):
            raise CheckpointError(f"{name} in {path} is not a plain array of numbers. Save it as a tensor.")
        else:
            others[name] = value
    return tensors, others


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


def whole_model(path: Path) -> Path:
    """The index that lists this file, if it is one shard of a model. Any other path is the whole already."""
    if not path.is_file() or path.suffix == ".json":
        return path
    for index in sorted(path.parent.glob("*.index*.json")):
        homes = read_json(index).get("weight_map")
        if isinstance(homes, dict) and path.name in homes.values():
            return index
    if (numbered := re.search(r"-\d+-of-0*(\d+)\.", path.name)) and numbered[1] != "1":
        raise CheckpointError(
            f"{path} is one shard of {numbered[1]}, and no index beside it lists it. "
            "Give the model's folder, with all its shards and their index."
        )
    return path


def read(path: Path, check_crc: bool = True) -> tuple[dict[str, Tensor], list[Path]]:
    """The tensors of a file or a model's folder, and the files that were read."""
    tensors, _, files = read_all(path, check_crc)
    return tensors, files


def read_all(path: Path, check_crc: bool) -> tuple[dict[str, Tensor], dict[str, Any], list[Path]]:
    """The tensors of a file or a model's folder, its other entries, and the files that were read."""
    files, homes = shard_files(path)
    tensors: dict[str, Tensor] = {}
    others: dict[str, Any] = {}
    for file in files[:-1] if homes else files:
        own_tensors, own_others = _load(file, check_crc)
        if twice := [name for name in own_tensors if name in tensors]:
            raise DamagedError(f"{some(twice)} is in {file} and in another shard. Download the model again.")
        tensors |= own_tensors
        others |= own_others
    if lost := [name for name in homes if name not in tensors]:
        raise DamagedError(f"{files[-1]} lists {some(lost)}, which no shard holds. Download the model again.")
    if not tensors:
        raise CheckpointError(f"{path} holds no tensors. Give a state_dict.")
    return tensors, others, files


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
            torch_write.save(plan, file, OrderedDict((name, views[entry]) for name, entry in held.items()))
        else:
            plan.add(file, safetensors.archive({n: plan.shard(e.value, e.placement) for n, e in held.items()}))
    if len(shards) > 1:
        file = f"{stem}.{suffix}.index.json"
        plan.write(file, json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2) + "\n")
    plan.markers.append(file)
