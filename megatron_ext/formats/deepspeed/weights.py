"""Reads the model's own tensors: from layer files, from `module`, from expert files, from stage 3's fragments."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from megatron_ext.containers.state_dicts import StateDict, views_of
from megatron_ext.containers.torch_objects import as_view, checked_shape
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.tensors import Flat, Stored, Stripes, Tensor
from megatron_ext.core.views import View
from megatron_ext.engine.measure import same_saved, same_views
from megatron_ext.formats.deepspeed import belonging, experts, folder, never_saved
from megatron_ext.formats.deepspeed.folder import ABSENT, Listing
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.ranks import Ranks, load_dict
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.protocol import Hints
from megatron_ext.models.module_state import is_module_state
from megatron_ext.trainers.megatron import detect, naming
from megatron_ext.trainers.megatron.model import Model

TIED_MODULES = "tied_modules."
Shapes = dict[str, Shape]


@dataclass
class Weights:
    modules: Modules
    model: Model | None
    shards: dict[str, list[Tensor]] = field(default_factory=dict)  # by TP rank, in the model's order
    aliases: dict[str, str] = field(default_factory=dict)
    placeholders: dict[str, DType] = field(default_factory=dict)  # saved without their values
    order: list[str] = field(default_factory=list)
    excluded: tuple[str, ...] | None = None
    by_dp_rank: dict[str, list[list[Tensor]]] = field(default_factory=dict)  # [DP rank][TP rank], where they differ
    mismatched: list[str] = field(default_factory=list)  # frozen weights whose two copies disagree


def shape_lists(param_shapes: Any) -> list[Shapes]:
    """param_shapes in either of its forms. Empty if there is none."""
    lists = [param_shapes] if isinstance(param_shapes, dict) else param_shapes or []
    return [{str(name): checked_shape(shape) for name, shape in shapes.items()} for shapes in lists]


def _by_rank(trees: list[Any], prefix: str, paths: list[str]) -> dict[str, list[Tensor]]:
    views = [views_of(tree, prefix) for tree in trees]
    for path, found in zip(paths, views):
        odd = [n for n in {**views[0], **found} if n not in found or n not in views[0]]
        odd += [n for n in found if n in views[0] and found[n].dtype != views[0][n].dtype]
        if odd:
            raise DamagedError(f"{path} and {paths[0]} differ in {some(odd)}. Restore both from one save.")
    return {name: [Stored(found[name]) for found in views] for name in views[0]}


def _tied_prefix(index: int, views: dict[str, View], recorded: Shapes) -> str | None:
    """A tied module is saved under its layer's number, but trained as tied_modules.<key>."""
    if any(f"{index}.{key}" in recorded for key in views):
        return None
    prefixes = sorted({".".join(n.split(".")[:2]) + "." for n in recorded if n.startswith(TIED_MODULES)})
    shapes = {key: view.shape for key, view in views.items()}
    fitting = [
        prefix
        for prefix in prefixes
        if all(shapes.get(n[len(prefix) :]) == shape for n, shape in recorded.items() if n.startswith(prefix))
    ]
    if len(fitting) > 1:
        raise CheckpointError(f"Layer {index} could be any of the tied modules {some(fitting)}. It is not supported.")
    return fitting[0] if fitting else None


def _check_ties(views: dict[int, dict[str, View]], prefixes: dict[int, str]) -> None:
    """A frozen layer has no name in the optimizer either, and may have the shapes of a tied module."""
    first: dict[str, int] = {}
    for index, prefix in prefixes.items():
        other = views[first.setdefault(prefix, index)]
        if other is not views[index] and not any(
            k in other and same_views(v, other[k]) for k, v in views[index].items()
        ):
            raise CheckpointError(
                f"Layers {first[prefix]} and {index} differ, and either could be {prefix[:-1]}. If one is frozen, "
                "save once with it unfrozen. If they are tied, restore both files from one save."
            )


def _check_width(views: dict[int, dict[str, View]], ranks: Ranks) -> None:
    """Without model files, only the attention's width can tell that the last TP ranks' files are gone."""
    for key, view in (item for own in views.values() for item in own.items()):
        if key.endswith("attention.dense.weight") and view.shape[1] * ranks.topology.tp != view.shape[0]:
            raise DamagedError(
                f"{key} is {list(view.shape)} in {ranks.topology.tp} TP ranks, so the layer files of other ranks are "
                "missing. Restore them or, if the heads do not fill the hidden size, give --arg kv_channels=N."
            )


def _from_layer_files(listing: Listing, ranks: Ranks, recorded: Shapes, hints: Hints) -> Weights:
    named = not any(rank == ABSENT for _, rank in listing.layers)
    tp_ranks = list(range(ranks.topology.tp)) if named else [ABSENT]
    present = {index for index, _ in listing.layers}

    def refuse_missing(indices: set[int]) -> None:
        wanted = [(index, rank) for index in sorted(indices) for rank in tp_ranks]
        listing.refuse_missing([folder.layer_file(*key) for key in wanted if key not in listing.layers])

    numbered = {int(found[1]) for name in recorded if (found := re.match(r"(\d{1,6})\.", name, re.ASCII))}
    refuse_missing(present | numbered)
    trees = {i: [load_dict(listing.layers[i, rank], hints) for rank in tp_ranks] for i in sorted(present)}
    views = {index: views_of(files[0]) for index, files in trees.items()}
    model = detect.from_layers(views, ranks.args)
    prefixes = {index: _tied_prefix(index, views[index], recorded) or f"{index}." for index in trees}
    _check_ties(views, prefixes)
    if model and not ranks.states and "kv_channels" not in ranks.args:
        _check_width(views, ranks)
    if model and model.naming.skeleton:
        at = naming.indices(model.naming.skeleton, model.naming.layers)
        refuse_missing(at.with_files(model.tied))
        if not any(name.startswith((TIED_MODULES, f"{at.embedding}.")) for name in recorded):  # perhaps frozen
            prefixes[at.embedding] = model.naming.embedding
        elif prefixes[at.embedding] != model.naming.embedding:
            refuse_missing(at.with_files(False) if model.tied else set())
            model = None
    layers = {index: StateDict.emptied(files[0], prefixes[index]) for index, files in trees.items()}
    weights = Weights(Modules(layers=layers, tp_in_names=named), model)
    for index in sorted(trees, key=lambda index: not prefixes[index].startswith(TIED_MODULES)):
        paths = [str(listing.layers[index, rank]) for rank in tp_ranks]
        weights.shards = _by_rank(trees[index], prefixes[index], paths) | weights.shards
        weights.order += layers[index].names
    weights.order = list(dict.fromkeys(weights.order))
    if lost := sorted(name for name in recorded if name not in weights.shards):
        raise DamagedError(f"No layer file in {listing.folder} holds {some(lost)}. Restore the missing file.")
    weights.excluded = never_saved.recorded(weights.order, ranks)
    return weights


def _view(tensor: Tensor) -> View:
    assert isinstance(tensor, Stored)
    return tensor.view


def _aliases(shards: dict[str, list[Tensor]], stated: Any, recorded: set[str], stage3: bool) -> dict[str, str]:
    """Tied names share their bytes in `module`. shared_params says so too, where the release fills it in."""
    same: dict[Any, list[str]] = {}
    for name, tensors in shards.items():
        view = _view(tensors[0])
        if view.numel or stage3:
            same.setdefault((view.storage, view.offset, view.shape, view.strides), []).append(name)
    aliases: dict[str, str] = {}
    for (_, _, shape, _), names in same.items():
        known = [name for name in names if name in recorded]
        if len(known) == 1 or not (known or (stage3 and shape in ((0,), (1,)))):
            aliases |= {name: (known or names)[0] for name in names if name != (known or names)[0]}
    for alias, name in stated.items() if isinstance(stated, dict) else ():
        fits = alias in shards and name in shards and shards[alias][0].shape == shards[name][0].shape
        if fits and alias not in recorded and name not in aliases and (stage3 or shards[name][0].numel):
            aliases[alias] = name
    return {alias: name for alias, name in aliases.items() if name not in aliases}


def _check_expert(key: tuple[int, int], state_dicts: dict[tuple[int, int], StateDict], path: Path) -> None:
    """The keys in an expert's file name that expert, in the MoE layer that the layer's first file names."""
    layer, number = key
    first_layers = {experts.layer_of(name) for name in state_dicts.get((layer, 0), state_dicts[key]).names}
    for name in filter(experts.is_expert, state_dicts[key].names):
        if experts.number_of(name) != number or experts.layer_of(name) not in first_layers:
            raise DamagedError(
                f"{path} holds {name}, which is another expert than its name says, or of another layer than the "
                "first expert's file. Restore the files under their own names, from one save."
            )


def _add_experts(weights: Weights, listing: Listing, ranks: Ranks, hints: Hints) -> dict[tuple[int, int], StateDict]:
    tp, counts = ranks.topology.tp, ranks.first.get("num_experts")
    wanted = {(key[0], key[1]) for key in listing.experts}
    if isinstance(counts, list):
        wanted |= {(layer, number) for layer, count in enumerate(counts) for number in range(min(count, 1 << 16))}
    if wanted and tp > 1 and ranks.args.get("enable_expert_tensor_parallelism") is False:
        raise CheckpointError("MoE with TP above 1 is read only if it ran with --enable-expert-tensor-parallelism.")
    keys = [(*key, rank) for key in sorted(wanted) for rank in range(tp)]
    listing.refuse_missing([folder.expert_file(*key) for key in keys if key not in listing.experts])
    state_dicts = {}
    by_layer: dict[str, list[str]] = {}
    for key in sorted(wanted):
        paths: list[Path] = [listing.experts[(*key, rank)] for rank in range(tp)]
        trees = [load_dict(path, hints) for path in paths]
        state_dicts[key] = StateDict.emptied(trees[0])
        _check_expert(key, state_dicts, paths[0])
        weights.shards |= _by_rank(trees, "", list(map(str, paths)))
        for name in state_dicts[key].names:
            by_layer.setdefault(experts.layer_of(name) or "", []).append(name)
    for layer, names in by_layer.items():  # experts follow their gate
        after = max((i for i, name in enumerate(weights.order) if name.startswith(layer)), default=len(weights.order))
        weights.order[after + 1 : after + 1] = names
    return state_dicts


def _take_placeholders(weights: Weights, ranks: Ranks, recorded: Shapes) -> None:
    """In stage 3 `module` has placeholders for parameters: empty, or of one element up to 0.5.10."""
    buffers = ranks.first.get("buffer_names") or ()
    frozen = section(ranks.first, "frozen_param_shapes")
    for name, tensors in list(weights.shards.items()):
        hollow = tensors[0].shape == (0,) or (tensors[0].shape == (1,) and not ranks.release.since((0, 6, 0)))
        if name in recorded or name in frozen or (hollow and name not in buffers and not is_module_state(name)):
            weights.placeholders[name] = weights.shards.pop(name)[0].dtype


def _take_fragments(weights: Weights, ranks: Ranks) -> None:
    """Stage 3 keeps a fragment of each frozen parameter in every rank's model file."""
    for (_, tp_rank), files in ranks.states.items():
        frozen = (shape_lists(files[0].get("frozen_param_shapes")) or [{}])[0]
        largest = max(frozen, key=lambda name: prod(frozen[name]), default=None)
        for name, shape in frozen.items():
            views = [as_view((state.get("frozen_param_fragments") or {}).get(name)) for state in files]
            width = -(-prod(shape) // len(files))
            fragments = [view for view in views if view and view.numel == width and view.contiguous]
            if len(fragments) == len(files) and fragments[0].dtype == weights.placeholders.get(
                name, fragments[0].dtype
            ):
                if name == largest:
                    labels = [folder.model_file(tp_rank, dp_rank) for dp_rank in range(len(files))]
                    belonging.check_partitions_differ(fragments, labels)
                tensor: Tensor = Flat(shape, fragments[0].dtype, Stripes(fragments, 0, width))
            elif views[0] and views[0].shape == shape:
                tensor = Stored(views[0])
            else:
                raise DamagedError(f"The fragments of frozen {name} are quantised, or do not make up {list(shape)}.")
            weights.shards[name] = [*weights.shards.get(name, [])[:tp_rank], tensor]
            weights.placeholders.pop(name, None)


def _take_dp_replicas(weights: Weights, ranks: Ranks) -> None:
    """In stage 3 every DP rank saves and loads buffers of its own, such as BatchNorm's statistics."""
    tp, dp = ranks.topology.tp, ranks.topology.dp
    for name, tensors in weights.shards.items():
        if not tensors[0].numel:
            continue
        others = [[ranks.states[0, t][d]["module"].get(name) for t in range(tp)] for d in range(1, dp)]
        pairs = [(_view(tensor), view) for views in others for tensor, view in zip(tensors, views)]
        if any(view is None or (view.shape, view.dtype) != (first.shape, first.dtype) for first, view in pairs):
            raise DamagedError(f"The ranks' model files differ in the shape or type of {name}. Restore one whole save.")
        if not all(same_saved(first, view) for first, view in pairs):
            weights.by_dp_rank[name] = [tensors]
            for views in others:
                weights.by_dp_rank[name].append([Stored(view) for view in views])


def _mismatched_fragments(weights: Weights, ranks: Ranks) -> list[str]:
    """Stage 2 saves a frozen weight twice, and loads the fragment last. Experts' fragments have local names."""
    mismatched = []
    for (_, tp_rank), files in ranks.states.items():
        for name, fragment in section(files[0], "frozen_param_fragments").items():
            view = as_view(fragment)
            if view and name in weights.shards and not experts.is_expert(name):
                weight = _view(weights.shards[name][tp_rank])
                if (view.shape, view.dtype) == (weight.shape, weight.dtype) and not same_saved(weight, view):
                    mismatched.append(name)
    return mismatched


def _wrapped(saved: Collection[str], known: set[str]) -> dict[str, str]:
    """torch's checkpoint_wrapper takes its own name out of the state_dict's keys, and not out of the optimizer's."""
    pairs = ((name.replace("_checkpoint_wrapped_module.", ""), name) for name in sorted(known) if name not in saved)
    return {key: name for key, name in pairs if key in saved and key not in known}


def read(listing: Listing, ranks: Ranks, recorded: Shapes, zero_stage: int | None, hints: Hints) -> Weights:
    """`recorded` holds what the optimizer is known to train, with TP rank 0's shapes."""
    if not isinstance(ranks.first.get("module"), dict):
        if not listing.layers:
            raise DamagedError(f"{listing.folder} is a pipeline's save with no layer_* files. Restore them.")
        return _from_layer_files(listing, ranks, recorded, hints)
    tp = ranks.topology.tp
    trees = [ranks.states[0, rank][0]["module"] for rank in range(tp)]
    shards = _by_rank(trees, "", [folder.model_file(rank) for rank in range(tp)])
    module = StateDict.emptied(trees[0])
    known = {*recorded, *(ranks.first.get("frozen_param_shapes") or ())}
    wrapped = _wrapped(shards, known)
    shards = {wrapped.get(name, name): tensors for name, tensors in shards.items()}
    aliases = _aliases(shards, ranks.first.get("shared_params"), known, ranks.stage3)
    aliases |= {key: aliases.get(name, name) for key, name in wrapped.items()}
    order = [wrapped.get(name, name) for name in module.names]
    shards = {name: tensors for name, tensors in shards.items() if name not in aliases}
    weights = Weights(Modules(), detect.from_names(module.names, ranks.args), shards, aliases, order=order)
    weights.modules = Modules(module, experts=_add_experts(weights, listing, ranks, hints))
    if ranks.stage3:
        _take_placeholders(weights, ranks, recorded)
        _take_dp_replicas(weights, ranks)
        _take_fragments(weights, ranks)
    else:
        weights.mismatched = _mismatched_fragments(weights, ranks)
        for name in never_saved.saved_in_part({name: tensors[0].shape for name, tensors in weights.shards.items()}):
            weights.placeholders[name] = weights.shards.pop(name)[0].dtype
    weights.excluded = never_saved.excluded({*weights.order, *module.names}, module.module_names, ranks, zero_stage)
    return weights
