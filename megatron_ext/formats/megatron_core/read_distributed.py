"""Reads a save with --ckpt-format torch_dist."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.containers.dcp import members
from megatron_ext.containers.dcp.read import Folder
from megatron_ext.core import stacks
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.geometry import Box, Shape
from megatron_ext.core.notes import Note
from megatron_ext.core.tensors import Mosaic, Tensor
from megatron_ext.formats.megatron_core import keys, layout
from megatron_ext.formats.megatron_core.buffers import Buckets, BufferPlace
from megatron_ext.formats.megatron_core.layout import Args, Sharding
from megatron_ext.formats.megatron_core.saved import Saved, args_in, optimizers_in
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE, read_json

_COMMON_KEY = "common_state/shard_0_1"
_OF_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_OF_RANK = r"(chained_(?P<chain>\d+)\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\."
_RANK_ENTRY = re.compile(rf"{_OF_RANK}(?P<entry>optimizer|grad_scaler)/shard_0_1")
_BUCKET = re.compile(rf"{_OF_RANK}gbuf_idx_(?P<buffer>\d+)\.dtype_.*\.bucket_idx_(?P<bucket>\d+)\.(?P<state>\w+)")
_ROUTER = ".mlp.router.weight"
_HALF = re.compile(r"(?P<name>.*linear_fc1\.(weight|bias))_w")  # the gate. The other half ends in _v


def _object(folder: Folder, key: str) -> Any:
    (value,) = folder.blob(key)
    return value


def _open(path: Path, check_crc: bool) -> Folder:
    if not folders.exists(path / layout.METADATA):
        raise DamagedError(f"{path} has no {layout.METADATA}, which Megatron writes last. {RESTORE}")
    backend = read_json(path / layout.METADATA).get("sharded_backend")
    if backend != "torch_dist":
        raise CheckpointError(
            f"{path} is in the format '{backend}'. Load it with the Megatron that wrote it, and save it with "
            "--ckpt-format torch_dist."
        )
    return Folder(path, check_crc)


def _common(folder: Folder, check_crc: bool, files: list[Path]) -> dict[str, Any]:
    path = folder.path / layout.COMMON
    if folders.exists(path):
        files.append(path)
        return dict(torch_read.load(path, check_crc))
    if _COMMON_KEY not in folder.index.blobs:
        raise DamagedError(f"{layout.COMMON} is missing from {folder.path}. {RESTORE}")
    return dict(_object(folder, _COMMON_KEY))


def _by_name(tensors: Mapping[tuple[int, ...], Tensor], key: str) -> dict[str, Tensor]:
    return {keys.name_at(key, position): tensor for position, tensor in tensors.items()}


def _under_usual_names(tensors: dict[str, Tensor], model_names: Collection[str]) -> dict[str, Tensor]:
    """With singleton_local_shards, each half of a gated MLP's first layer has a key of its own. See also local_key."""
    for match in list(filter(None, map(_HALF.fullmatch, tensors))):
        name = match["name"]
        tensors[name] = stacks.joined([tensors.pop(f"{name}_w"), tensors.pop(f"{name}_v")])
    for router in [name for name in model_names if name.endswith(_ROUTER)]:
        for leaf in ("weight", "bias"):
            name = f"{router.removesuffix(_ROUTER)}.pre_mlp_layernorm.{leaf}"
            if keys.local_key(name) in tensors:
                tensors.setdefault(name, tensors.pop(keys.local_key(name)))
    return tensors


def _from_pieces(folder: Folder, key: str, shape: Shape, axes: int) -> dict[tuple[int, ...], Tensor]:
    """In fully_sharded_model_space a tensor is a grid of equal pieces, each of them flat along one more axis."""
    *grid, piece_numel = folder.index.tensors[key].shape
    piece_shape = tuple(size // cuts for size, cuts in zip(shape[axes:], grid[axes:]))
    if len(grid) != len(shape) or prod(grid) * piece_numel != prod(shape) or piece_numel != prod(piece_shape):
        raise DamagedError(f"{key} in {folder.path} does not fit its weight of shape {list(shape)}. {RESTORE}")

    pieces = members.unstacked(folder, key, len(grid))
    dtype = folder.index.tensors[key].dtype
    tensors: dict[tuple[int, ...], Tensor] = {}
    for position in product(*map(range, grid[:axes])):
        sources = []
        for cell in product(*map(range, grid[axes:])):
            whole = Box.whole(piece_shape)
            tile = whole.moved(whole.start, tuple(index * size for index, size in zip(cell, piece_shape)))
            sources.append((pieces[(*position, *cell)].run(piece_shape), [(tile, whole.start)]))
        tensors[position] = Mosaic(shape[axes:], dtype, sources)
    return tensors


def _read_model_space(saved: Saved, folder: Folder) -> None:
    by_state: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for match in filter(None, map(keys.MODEL_SPACE.fullmatch, folder.index.tensors)):
        key = match["key"]
        if key not in folder.index.tensors:
            raise DamagedError(f"The optimizer in {folder.path} has {key}, which the model lacks. {RESTORE}")
        shape = folder.index.tensors[key].shape
        if folder.index.tensors[match[0]].shape == shape:
            by_state[match["state"]] |= _by_name(members.unstacked(folder, match[0], keys.stacked_axes(key)), key)
        else:
            saved.sharding = Sharding.MODEL_SPACE
            by_state[match["state"]] |= _by_name(_from_pieces(folder, match[0], shape, keys.stacked_axes(key)), key)

    if by_state and saved.sharding is None:
        is_plain = "param" not in by_state or "fp32_param" in by_state
        saved.sharding = Sharding.PLAIN if is_plain else Sharding.FULL
    for state, tensors in by_state.items():
        for name, tensor in _under_usual_names(tensors, saved.weights).items():
            saved.states.setdefault(name, {})["param" if state in keys.MASTER_STATES else state] = [[tensor]]


def _read_buckets(saved: Saved, folder: Folder) -> None:
    found: dict[BufferPlace, dict[int, dict[str, members.Member]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_BUCKET.fullmatch, folder.index.tensors)):
        place = BufferPlace(match["chain"] not in (None, "0"), int(match["rank"]), int(match["buffer"]))
        found[place][int(match["bucket"])][match["state"]] = members.unstacked(folder, match[0], 0)[()]
        saved.sharding = Sharding.BUCKETS
    for place, buckets in found.items():
        saved.buffers[place] = Buckets([buckets[number] for number in sorted(buckets)])
    for match in filter(None, map(_RANK_ENTRY.fullmatch, folder.index.blobs)):
        saved.optimizers.append({match["entry"]: _object(folder, match[0])})


def read(path: Path, given_args: Args, check_crc: bool) -> Saved:
    """The index, the common state and the optimizer's groups."""
    folder = _open(path, check_crc)
    files = [*folder.files, path / layout.METADATA]
    common = _common(folder, check_crc, files)
    saved = Saved(common, args_in(common, given_args), files, optimizers=list(optimizers_in(common.get("optimizer"))))

    weights: dict[str, Tensor] = {}
    model_keys = [key for key in folder.index.tensors if not _OF_OPTIMIZER.match(key)]
    for key in model_keys:
        weights |= _by_name(members.unstacked(folder, key, keys.stacked_axes(key)), key)
    saved.weights = {name: [[tensor]] for name, tensor in _under_usual_names(weights, weights).items()}
    saved.stacks_layers = not any(re.search(r"\bdecoder\.layers\.\d", key) for key in model_keys)

    _read_model_space(saved, folder)
    _read_buckets(saved, folder)
    of_optimizer = filter(_OF_OPTIMIZER.match, folder.index.tensors)
    unread = [key for key in of_optimizer if not keys.MODEL_SPACE.fullmatch(key) and not _BUCKET.fullmatch(key)]
    if unread or (saved.sharding is None and any(map(_OF_OPTIMIZER.match, folder.index.blobs))):
        saved.unusable = Note.of("sharding-type-unknown", keys=some(unread or folder.index.blobs, 1))

    objects = {key: partial(_object, folder, key) for key in folder.index.blobs if not _OF_OPTIMIZER.match(key)}
    saved.generators = {key: value for key, value in objects.items() if key.startswith("rng_state/")}
    of_this_job = ("rng_state/", "rerun_state_machine_state/", _COMMON_KEY)
    saved.objects = {key: value for key, value in objects.items() if not key.startswith(of_this_job)}
    return saved
