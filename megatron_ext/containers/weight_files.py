"""A model's weights alone, under Hugging Face's file names: safetensors or torch, in one file or sharded."""

from __future__ import annotations

import json
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.containers import numpy_objects, safetensors, torch_read, torch_write
from megatron_ext.containers.records import walk
from megatron_ext.containers.state_dicts import StateDict, leaves, views_of
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.placement import WHOLE, Opaque, Placement
from megatron_ext.core.plan import Plan
from megatron_ext.core.tensors import InMemory, Stored, Tensor, Value
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class _FileNames:
    """What transformers calls the files of one container."""

    stem: str
    extension: str

    @property
    def single(self) -> str:
        return f"{self.stem}.{self.extension}"

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"

    def shard(self, number: int, count: int) -> str:
        return f"{self.stem}-{number:05d}-of-{count:05d}.{self.extension}"


_FILE_NAMES = {"safetensors": _FileNames("model", "safetensors"), "torch": _FileNames("pytorch_model", "bin")}


class ShardFiles(NamedTuple):
    """The files of a model."""

    files: list[Path]  # the index comes last, if there is one
    weight_map: dict[str, str]  # the file of each tensor, by the index. Empty if there is none


class Weights(NamedTuple):
    """What the files of a model hold."""

    tensors: dict[str, Tensor]  # NumPy's arrays are among them
    objects: dict[str, Any]  # the other entries, such as a step count
    files: list[Path]  # those that were read


def _first_file(folder: Path) -> Path | None:
    """The file that a loader starts from: all the weights, or their index."""
    for names in _FILE_NAMES.values():
        for name in (names.single, names.index):
            if folders.exists(folder / name):
                return folder / name
    return None


def is_weights_path(path: Path) -> bool:
    """Whether the path is a file of weights, or a model's folder."""
    if folders.is_file(path):
        return path.suffix in SUFFIXES
    return _first_file(path) is not None


def shard_files(path: Path) -> ShardFiles:
    """The files of the model that a folder, an index or a single file stands for."""
    if folders.is_folder(path):
        first_file = _first_file(path)
        if first_file is None:
            raise CheckpointError(f"{path} has no model.safetensors, pytorch_model.bin or index of them.")
        path = first_file
    if path.suffix != ".json":
        return ShardFiles([path], {})
    weight_map = _read_weight_map(path)
    shards = [path.parent / name for name in dict.fromkeys(weight_map.values())]
    return ShardFiles([*shards, path], weight_map)


def _read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    holds_names = isinstance(weight_map, dict) and all(isinstance(name, str) for name in weight_map.values())
    if not weight_map or not holds_names:
        raise DamagedError(f"{index} has no weight_map. Download it again.")
    for name in weight_map.values():
        if "/" in name or name == ".." or not name.isprintable():
            raise DamagedError(f"The index {index} names {name!r}, which is no file beside it. Download it again.")
    return dict(weight_map)


def whole_model(path: Path) -> Path:
    """The index that lists this file, if it is one shard of a model. Any other path is the whole already."""
    if not folders.is_file(path) or path.suffix == ".json":
        return path
    for index in folders.matching(path.parent, "*.index*.json"):
        weight_map = read_json(index).get("weight_map")
        if isinstance(weight_map, dict) and path.name in weight_map.values():
            return index
    numbered = re.search(r"-\d+-of-0*(?P<count>\d+)\.", path.name)
    if numbered and numbered["count"] != "1":
        raise CheckpointError(
            f"{path} is one shard of {numbered['count']}, and no index beside it lists it. "
            "Give the model's folder, with all its shards and their index."
        )
    return path


def read(path: Path, check_crc: bool = True) -> tuple[dict[str, Tensor], list[Path]]:
    """The tensors of a file or a model's folder, and the files that were read."""
    weights = read_all(path, check_crc)
    return weights.tensors, weights.files


def read_all(path: Path, check_crc: bool) -> Weights:
    """All that a file or a model's folder holds."""
    files, weight_map = shard_files(path)
    weights = Weights({}, {}, files)
    shard_paths = files[:-1] if weight_map else files
    for shard_path in shard_paths:
        shard = _read_file(shard_path, check_crc)
        repeated = [name for name in shard.tensors if name in weights.tensors]
        if repeated:
            raise DamagedError(f"{some(repeated)} is in {shard_path} and in another shard. Download the model again.")
        weights.tensors.update(shard.tensors)
        weights.objects.update(shard.objects)
    missing = [name for name in weight_map if name not in weights.tensors]
    if missing:
        raise DamagedError(f"{files[-1]} lists {some(missing)}, which no shard holds. Download the model again.")
    if not weights.tensors:
        raise CheckpointError(f"{path} holds no tensors. Give a state_dict.")
    return weights


def _read_file(path: Path, check_crc: bool) -> Weights:
    weights = Weights({}, {}, [path])
    if path.suffix == ".safetensors":
        for name, view in safetensors.load(path).items():
            weights.tensors[name] = Stored(view)
        return weights
    saved = torch_read.load(path, check_crc)
    views = views_of(saved)
    holds_tensor_data = StateDict.emptied(saved).objects
    for name, value in leaves(saved, ""):
        if name in views:
            weights.tensors[name] = Stored(views[name])
        elif (array := numpy_objects.as_array(value)) is not None:
            weights.tensors[name] = InMemory(array)
        elif holds_tensor_data.get(name):
            raise CheckpointError(f"{name} in {path} is not a plain tensor: quantised or sparse. Save it as one.")
        elif any(numpy_objects.is_numpy(inner) for inner, _ in walk(value)):
            raise CheckpointError(f"{name} in {path} is not a plain array of numbers. Save it as a tensor.")
        else:
            weights.objects[name] = value
    return weights


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor to write. The same entry under two names is a tie."""

    value: Value
    placement: Placement

    @staticmethod
    def of(tensor: Tensor) -> Entry:
        """The entry of a tensor that is not fused from parts."""
        return Entry({WHOLE: tensor}, Opaque((tensor.shape,)))

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return sum(tensor.numel * tensor.dtype.itemsize for tensor in self.value.values())


@dataclass
class _Shard:
    """What one file is to hold."""

    entries: dict[str, Entry]
    nbytes: int = 0


def write(plan: Plan, entries: Mapping[str, Entry], container: str, max_shard_bytes: int) -> None:
    """Plans a model's files in a container, "safetensors" or "torch", with an index if there are several.

    Tied names share a storage in a torch file. safetensors cannot share, so there each is a copy.
    """
    names = _FILE_NAMES[container]
    is_torch = container == "torch"
    add_file = _add_torch_file if is_torch else _add_safetensors_file
    shards = _into_shards(entries, max_shard_bytes, shares_ties=is_torch)
    if len(shards) == 1:
        add_file(plan, names.single, shards[0].entries)
        plan.markers.append(names.single)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file_name = names.shard(number, len(shards))
        add_file(plan, file_name, shard.entries)
        weight_map.update(dict.fromkeys(shard.entries, file_name))
    index = {"metadata": {"total_size": sum(shard.nbytes for shard in shards)}, "weight_map": weight_map}
    plan.write(names.index, json.dumps(index, indent=2) + "\n")
    plan.markers.append(names.index)


def _into_shards(entries: Mapping[str, Entry], max_shard_bytes: int, shares_ties: bool) -> list[_Shard]:
    """Fills one shard after another. A tensor over the limit gets a shard to itself."""
    shards = [_Shard({})]
    shard_of: dict[Entry, _Shard] = {}
    for name, entry in entries.items():
        if shares_ties and entry in shard_of:
            shard_of[entry].entries[name] = entry
            continue
        shard = shards[-1]
        if shard.entries and shard.nbytes + entry.nbytes > max_shard_bytes:
            shard = _Shard({})
            shards.append(shard)
        shard.entries[name] = entry
        shard.nbytes += entry.nbytes
        shard_of[entry] = shard
    return shards


def _add_torch_file(plan: Plan, file_name: str, entries: dict[str, Entry]) -> None:
    distinct_entries = dict.fromkeys(entries.values())
    views = {entry: plan.shard(entry.value, entry.placement) for entry in distinct_entries}
    state_dict = OrderedDict((name, views[entry]) for name, entry in entries.items())
    torch_write.save(plan, file_name, state_dict)


def _add_safetensors_file(plan: Plan, file_name: str, entries: dict[str, Entry]) -> None:
    views = {name: plan.shard(entry.value, entry.placement) for name, entry in entries.items()}
    plan.add(file_name, safetensors.archive(views))
