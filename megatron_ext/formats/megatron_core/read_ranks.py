"""Reads a save with --ckpt-format torch, which has a folder for each rank of TP, PP and EP."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.containers import torch_read
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.geometry import Shape, with_dim
from megatron_ext.core.notes import Note
from megatron_ext.core.placement import Sliced
from megatron_ext.core.tensors import Stored, Tensor, merge, shard
from megatron_ext.formats.megatron_core import finding, keys, layout, placements
from megatron_ext.formats.megatron_core.buffers import BufferPlace, Coalesced
from megatron_ext.formats.megatron_core.layout import Args, Sharding
from megatron_ext.formats.megatron_core.saved import Saved, args_in, optimizers_in
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE
from megatron_ext.trainers.megatron import core_names

_SAVE_ANEW = "Load it with the Megatron that wrote it, and save it with --ckpt-format torch_dist."
_MODEL = re.compile(r"model\d*")
_IN_LAYER = re.compile(r"decoder\.layers\.(?P<layer>\d+)\.(?P<rest>.+)")
_SEQUENTIAL_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(?P<expert>\d+)\.(?P<rest>.+)")
_GROUPED_EXPERT = re.compile(r"mlp\.experts\.(?P<rest>linear_fc[12]\.(weight|bias))(?P<expert>\d+)")


class _Rank(NamedTuple):
    stage: int
    ep: int
    tp: int


def _rank_folders(path: Path, args: Args) -> dict[_Rank, Path]:
    tp, pp, ep = (layout.count(args, f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert"))
    paths = {}
    for rank in map(_Rank._make, product(range(pp), range(ep), range(tp))):
        name = f"mp_rank_{rank.tp:02d}" + f"_{rank.stage:03d}" * (pp > 1) + f"_{rank.ep:03d}" * (ep > 1)
        paths[rank] = path / name
    if missing := [folder.name for folder in paths.values() if not folders.exists(folder / layout.RANK_MODEL)]:
        raise DamagedError(f"{some(missing)} in {path} has no {layout.RANK_MODEL}. {RESTORE}")
    if len(finding.rank_folders(path)) != len(paths):
        raise DamagedError(f"{path} has more ranks than its TP{tp} PP{pp} EP{ep}: two saves are mixed. {RESTORE}")
    return paths


def _global_name(name: str, first_layer: int, first_expert: int, chunk: Mapping[str, Any]) -> str:
    """A rank counts its own layers and experts from 0, and Megatron's local layers have their norms apart."""
    in_layer = _IN_LAYER.fullmatch(name)
    if in_layer is None:
        return name
    rest = in_layer["rest"].replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
    if f"decoder.layers.{in_layer['layer']}.mlp.linear_fc1.weight" in chunk:
        rest = rest.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    if expert := _SEQUENTIAL_EXPERT.fullmatch(rest) or _GROUPED_EXPERT.fullmatch(rest):
        rest = f"mlp.experts.{first_expert + int(expert['expert'])}.{expert['rest']}"
    return f"decoder.layers.{first_layer + int(in_layer['layer'])}.{rest}"


def _shards(files: Mapping[_Rank, dict[str, Any]], args: Args) -> dict[str, dict[int, list[Tensor]]]:
    """By name and stage, each TP rank's tensor. All EP ranks have the dense ones, and the first rank's are taken."""
    ep = layout.count(args, "expert_model_parallel_size")
    experts_per_rank = layout.count(args, "num_experts") // ep
    chunk_keys = [key for key in files[_Rank(0, 0, 0)] if _MODEL.fullmatch(key)]
    stages = range(layout.count(args, "pipeline_model_parallel_size"))

    shards: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    first_layer = 0
    for chunk_key, stage in product(chunk_keys, stages):
        for rank in (rank for rank in files if rank.stage == stage):
            chunk = files[rank][chunk_key]
            for local_name, value in chunk.items():
                name = _global_name(local_name, first_layer, rank.ep * experts_per_rank, chunk)
                view = as_view(value)
                if view and not name.endswith(keys.EXTRA_STATE) and (rank.ep == 0 or keys.is_expert(name)):
                    shards[name][stage].append(Stored(view))
        in_layers = filter(None, map(_IN_LAYER.fullmatch, files[_Rank(stage, 0, 0)][chunk_key]))
        first_layer += len({match["layer"] for match in in_layers})
    if not args.get("untie_embeddings_and_output_weights") and core_names.HEAD in shards:
        shards[core_names.EMBEDDING].update(shards.pop(core_names.HEAD))
    return shards


def _read_weights(saved: Saved, files: Mapping[_Rank, dict[str, Any]]) -> None:
    tp = layout.count(saved.args, "tensor_model_parallel_size")
    shards = _shards(files, saved.args)
    if unknown := [name for name in shards if tp > 1 and placements.split_of(name) is None]:
        raise CheckpointError(f"It is not known how {some(unknown)} is cut among the TP ranks. {_SAVE_ANEW}")

    shard_shapes = {name: next(iter(by_stage.values()))[0].shape for name, by_stage in shards.items()}
    shapes: dict[str, Shape] = {}
    for name, shape in shard_shapes.items():
        cut = placements.placement(name, shard_shapes, None)
        shapes[name] = with_dim(shape, cut.dim, shape[cut.dim] * tp) if isinstance(cut, Sliced) else shape

    for name, by_stage in shards.items():
        placement = placements.placement(name, shapes, None)
        saved.weights[name] = []
        for copies in by_stage.values():
            if len(copies) != tp or any(copy.shape != shard_shapes[name] for copy in copies):
                raise DamagedError(f"The ranks' shards of {name} do not fit each other: two saves are mixed. {RESTORE}")
            is_cut = isinstance(placement, Sliced)
            saved.weights[name].append([shard(merge(placement, copies), placement)] if is_cut else copies)


def _bucket_size(args: Args, rank: _Rank, number: int) -> int | None:
    """Only the first chunk of the first stage has several buckets, since only its reduction is in the way."""
    if not args.get("overlap_grad_reduce") or rank.stage or number:
        return None
    replicas = layout.count(args, "data_parallel_size") * layout.count(args, "context_parallel_size")
    return layout.count(args, "ddp_bucket_size", default=max(40_000_000, 1_000_000 * replicas))


def _read_buffers(saved: Saved, paths: Mapping[_Rank, Path], check_crc: bool) -> None:
    tp = layout.count(saved.args, "tensor_model_parallel_size")
    ep = layout.count(saved.args, "expert_model_parallel_size")
    saved.sharding = Sharding.BY_RANK
    for rank, folder in paths.items():
        path = folder / layout.RANK_OPTIMIZER
        if not folders.exists(path):
            raise DamagedError(f"{path} is missing. {RESTORE}")
        saved.files.append(path)
        content = torch_read.load(path, check_crc)
        for chain, optimizer in enumerate(content if isinstance(content, list) else [content]):
            if optimizer is None or (chain == 0 and rank.ep > 0):
                continue
            if not optimizer.get("buckets_coalesced"):
                saved.unusable = Note.of("sharding-type-unknown", keys=layout.RANK_OPTIMIZER)
                return
            rank_number = (rank.stage * ep + rank.ep if chain else rank.stage) * tp + rank.tp
            for number in (key for key in optimizer if type(key) is int):
                (states,) = optimizer[number].values()
                views = {state: view for state, value in states.items() if (view := as_view(value))}
                place = BufferPlace(chain > 0, rank_number, number)
                saved.buffers[place] = Coalesced(views, _bucket_size(saved.args, rank, number))


def read(path: Path, given_args: Args, check_crc: bool) -> Saved:
    """Every rank's index."""
    first_path = next(filter(folders.exists, (rank / layout.RANK_MODEL for rank in finding.rank_folders(path))))
    first = torch_read.load(first_path, check_crc)
    args = args_in(first, given_args)
    if any("language_model" in first[key] for key in first if _MODEL.fullmatch(key)):
        raise CheckpointError(
            f"{path} has one of Megatron-LM's legacy models. Its tools/checkpoint/convert.py makes a core model of it."
        )
    has_expert_tp = args.get("num_experts") and layout.expert_tp(args) != layout.count(
        args, "tensor_model_parallel_size"
    )
    if has_expert_tp or args.get("fp8"):
        raise CheckpointError(f"{path} has FP8 scales, or experts with a TP of their own, by rank. {_SAVE_ANEW}")

    paths = _rank_folders(path, args)
    model_paths = {rank: folder / layout.RANK_MODEL for rank, folder in paths.items()}
    files = {
        rank: first if each == first_path else torch_read.load(each, check_crc) for rank, each in model_paths.items()
    }
    if len({file.get("iteration") for file in files.values()}) > 1:
        raise DamagedError(f"The ranks in {path} are at different iterations: two saves are mixed. {RESTORE}")

    common = {key: value for key, value in first.items() if not _MODEL.fullmatch(key) and key != "rng_state"}
    saved = Saved(common, args, list(model_paths.values()), stacks_layers=args.get("moe_layer_freq") in (None, 1))
    _read_weights(saved, files)
    saved.optimizers = [each for file in files.values() for each in optimizers_in(file.get("optimizer"))]
    if saved.optimizers and args.get("use_distributed_optimizer"):
        _read_buffers(saved, paths, check_crc)
    elif saved.optimizers:
        saved.unusable = Note.of("sharding-type-unknown", keys=layout.RANK_MODEL)
    return saved
