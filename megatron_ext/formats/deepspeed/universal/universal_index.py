"""What a universal checkpoint holds: from our manifest, or for DeepSpeed's own output from its model files."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from megatron_ext.containers.records import Global
from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.containers.torch_objects import checked_shape
from megatron_ext.core import limits
from megatron_ext.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, DType
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed import weights
from megatron_ext.formats.deepspeed.folder import ABSENT, Listing
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.side_files import MANIFEST
from megatron_ext.formats.deepspeed.universal.universal_write import MANIFEST_VERSION
from megatron_ext.formats.deepspeed.weights import TIED_MODULES, Weights
from megatron_ext.formats.deepspeed.zero import config
from megatron_ext.formats.deepspeed.zero.read import stage_number
from megatron_ext.formats.protocol import Hints
from megatron_ext.storage.files import read_json
from megatron_ext.trainers.megatron import detect, naming
from megatron_ext.trainers.megatron.model import Model


@dataclass(frozen=True)
class Entry:
    """A folder under zero/."""

    kind: Kind
    dtype: DType
    shapes: list[Shape]  # of the shards, at the TP degree of the model files
    states: list[str] | None = None


@dataclass(frozen=True)
class Index:
    entries: dict[str, Entry]
    weights: Weights  # with the tensors that only the model files hold
    form: Form | None
    zero_stage: int | None
    ours: bool
    ep: int = 1  # an expert's folder holds a tensor of each of these ranks
    addends: int = 1  # a bias that TP ranks add up is stored as one of this many equal shares


def _family(modules: Modules, ranks: Ranks) -> Model | None:
    if modules.module:
        return detect.from_names(modules.module.names, ranks.args)
    model = detect.from_layers({index: list(layer.tree) for index, layer in modules.layers.items()}, ranks.args)
    prefixes = {layer.prefix for layer in modules.layers.values()}
    return model if model and model.naming.embedding in prefixes else None


def _from_manifest(manifest: dict[str, Any], ranks: Ranks) -> Index:
    if manifest.get("version") != MANIFEST_VERSION:
        raise CheckpointError(f"{MANIFEST} has version {manifest.get('version')}. Upgrade megatron-ext to read it.")
    entries = {
        name: Entry(Kind(e["kind"]), BY_NAME[e["dtype"]], list(map(checked_shape, e["shapes"])), e["states"])
        for name, e in manifest["tensors"].items()
    }
    module = ranks.first.get("module")
    modules = Modules(
        StateDict.emptied(module) if isinstance(module, dict) else None,
        {int(index): StateDict.of(names, prefix) for index, prefix, names in manifest["layers"]},
        {(int(layer), int(number)): StateDict.of(names) for layer, number, names in manifest["experts"]},
        manifest["tp_in_layer_names"],
    )
    found = Weights(modules, _family(modules, ranks), {}, manifest["aliases"], order=list(entries))
    found.placeholders = {name: BY_NAME[dtype] for name, dtype in manifest["unsaved"].items()}
    found.excluded = None if manifest["excluded"] is None else tuple(manifest["excluded"])
    form = manifest["optimizer"] and Form(manifest["optimizer"])
    ep, addends = manifest.get("ep", 1), manifest.get("addends", 1)
    if any(type(degree) is not int or not 1 <= degree <= limits.RANKS for degree in (ep, addends)):
        raise DamagedError(f"{MANIFEST} gives a degree that cannot be. Convert the checkpoint again.")
    return Index(entries, found, form, manifest["zero_stage"], True, ep, addends)


def _precision(ranks: Ranks) -> DType:
    if isinstance(stated := ranks.args.get("params_dtype"), Global) and stated.name in BY_NAME:
        return BY_NAME[stated.name]
    for key, dtype in (("fp16", FLOAT16), ("bf16", BFLOAT16), ("bfloat16", BFLOAT16)):
        if section(ranks.config, key).get("enabled") is True or ranks.args.get(key) is True:
            return dtype
    if not ranks.config and "fp16" not in ranks.args:
        raise CheckpointError("The model's precision is not recorded. Give --arg fp16=true, bf16=true or fp16=false.")
    return FLOAT32


def _pipeline(names: list[str], ranks: Ranks) -> Weights:
    """DeepSpeed keeps no layer files, so the layers are put together from the parameters' names."""
    held: dict[str, list[str]] = {}
    for name in names:
        held.setdefault(".".join(name.split(".")[: 1 + name.startswith(TIED_MODULES)]) + ".", []).append(name)
    layers = {int(p[:-1]): StateDict.of(own, p) for p, own in held.items() if re.fullmatch(r"\d{1,6}\.", p, re.ASCII)}
    tied = {ABSENT - i: StateDict.of(held[p], p) for i, p in enumerate(held) if p.startswith(TIED_MODULES)}
    found = Weights(Modules(layers=tied | dict(sorted(layers.items()))), None)
    for at in (0, 1) if list(tied) == [ABSENT] else (None,):
        modules = Modules(layers=dict(sorted((layers if at is None else {at: tied[ABSENT], **layers}).items())))
        if model := _family(modules, ranks):
            ordered = {
                i: StateDict.of(sorted(s.names, key=model.table_position), s.prefix) for i, s in modules.layers.items()
            }
            found = Weights(Modules(layers=ordered), model)
    found.order = [name for layer in found.modules.layers.values() for name in layer.names]
    lost = [name for files in ranks.states.values() for name in files[0].get("buffer_names") or ()]
    if found.model and found.model.naming.skeleton:
        wanted = naming.indices(found.model.naming.skeleton, found.model.naming.layers).with_files(found.model.tied)
        lost += [f"{index}.*" for index in sorted(wanted - set(found.modules.layers))]
    found.excluded = tuple(dict.fromkeys(lost)) or None
    return found


def read(listing: Listing, ranks: Ranks, state: dict[str, Any], hints: Hints) -> Index:
    """`state` is zero/optimizer_state.pt."""
    if (listing.folder / MANIFEST).exists():
        return _from_manifest(read_json(listing.folder / MANIFEST), ranks)
    if "num_experts" in ranks.first:
        raise CheckpointError("DeepSpeed's converter does not keep MoE experts apart. Use the original checkpoint.")
    shapes: dict[str, dict[int, Shape]] = {}
    for (_, tp_rank), files in ranks.states.items():
        for group in weights.shape_lists(files[0].get("param_shapes")):
            for name, shape in group.items():
                shapes.setdefault(name, {})[tp_rank] = shape
    if not shapes:
        raise CheckpointError(f"The model files in {listing.folder} have no param_shapes. Use the original save.")
    form = Form.ZERO3 if ranks.stage3 else Form.ZERO if "loss_scaler" in state else Form.BF16
    stage = config.stage(ranks, form, stage_number(state.get("zero_stage")))
    if isinstance(ranks.first.get("module"), dict):
        found = weights.read(listing, ranks, {name: by_rank[0] for name, by_rank in shapes.items()}, stage, hints)
    else:
        found = _pipeline(list(shapes), ranks)
    dtypes = found.placeholders | {name: shards[0].dtype for name, shards in found.shards.items()}
    entries = {}
    for name, by_rank in shapes.items():
        dtype = dtypes[name] if name in dtypes else _precision(ranks)
        entries[name] = Entry(Kind.TRAINABLE, dtype, [by_rank[rank] for rank in range(ranks.topology.tp)])
    return Index(entries, found, form, stage, False)
