"""What a universal checkpoint holds: from our manifest or, for the converter's output, from its model files."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.containers.records import Global
from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed import weights
from megatron_ext.formats.deepspeed.folder import ABSENT, Listing
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.side_files import MANIFEST
from megatron_ext.formats.deepspeed.universal import manifest
from megatron_ext.formats.deepspeed.universal.manifest import Manifest, TensorEntry
from megatron_ext.formats.deepspeed.weights import TIED_MODULES, Weights
from megatron_ext.formats.deepspeed.zero import config
from megatron_ext.formats.deepspeed.zero.saved_optimizer import stage_number
from megatron_ext.formats.protocol import Hints
from megatron_ext.storage import folders
from megatron_ext.trainers.megatron import detect, naming
from megatron_ext.trainers.megatron.model import Model

_NUMBERED_LAYER = re.compile(r"\d{1,6}\.", re.ASCII)
_PRECISION_SWITCHES = {"fp16": FLOAT16, "bf16": BFLOAT16, "bfloat16": BFLOAT16}
_EMBEDDING_INDICES = (0, 1)  # where the Megatron trainers have it in their pipelines


@dataclass(frozen=True)
class Contents:
    """What is known of a universal folder before any file under zero/NAME/ is opened."""

    tensors: dict[str, TensorEntry]  # those with a folder under zero/
    weights: Weights  # the model's structure, with the tensors that only the model files hold
    form: Form | None  # None if there is no optimizer state
    zero_stage: int | None
    has_manifest: bool  # we wrote it, and not the converter
    ep: int = 1  # an expert's folder holds a tensor of each of these ranks
    addends: int = 1  # a bias that TP ranks add up is stored as one of this many equal shares


def read_contents(listing: Listing, ranks: Ranks, optimizer_file: dict[str, Any], hints: Hints) -> Contents:
    """Finds out what the folder holds. `optimizer_file` is what zero/optimizer_state.pt has."""
    manifest_path = listing.folder / MANIFEST
    if folders.exists(manifest_path):
        return _from_manifest(manifest.read(manifest_path), ranks)
    return _from_model_files(listing, ranks, optimizer_file, hints)


def _from_manifest(saved: Manifest, ranks: Ranks) -> Contents:
    modules = saved.modules
    module = ranks.first.get("module")
    if isinstance(module, dict):
        modules = replace(modules, module=StateDict.emptied(module))
    model_weights = Weights(
        modules,
        _detected_model(modules, ranks),
        aliases=saved.aliases,
        placeholders=saved.placeholders,
        order=list(saved.tensors),
        excluded=saved.excluded,
    )
    return Contents(
        saved.tensors,
        model_weights,
        saved.form,
        saved.zero_stage,
        has_manifest=True,
        ep=saved.ep,
        addends=saved.addends,
    )


def _detected_model(modules: Modules, ranks: Ranks) -> Model | None:
    if modules.module:
        return detect.from_names(modules.module.names, ranks.args)
    keys_by_layer = {index: list(layer.tree) for index, layer in modules.layers.items()}
    model = detect.from_layers(keys_by_layer, ranks.args)
    prefixes = {layer.prefix for layer in modules.layers.values()}
    if model and model.naming.embedding in prefixes:
        return model
    return None


def _from_model_files(listing: Listing, ranks: Ranks, optimizer_file: dict[str, Any], hints: Hints) -> Contents:
    if "num_experts" in ranks.first:
        raise CheckpointError("DeepSpeed's converter does not keep MoE experts apart. Use the original checkpoint.")
    shapes = _shapes_by_tp_rank(ranks)
    if not shapes:
        raise CheckpointError(f"The model files in {listing.folder} have no param_shapes. Use the original save.")
    form = _optimizer_form(ranks, optimizer_file)
    zero_stage = config.stage(ranks, form, stage_number(optimizer_file.get("zero_stage")))

    if isinstance(ranks.first.get("module"), dict):
        first_shapes = {name: by_tp_rank[0] for name, by_tp_rank in shapes.items()}
        model_weights = weights.read(listing, ranks, first_shapes, zero_stage, hints)
    else:
        model_weights = _pipeline_from_names(list(shapes), ranks)

    tensors = {}
    for name, by_tp_rank in shapes.items():
        dtype = _dtype_of(name, model_weights, ranks)
        shard_shapes = [by_tp_rank[tp_rank] for tp_rank in range(ranks.topology.tp)]
        tensors[name] = TensorEntry(Kind.TRAINABLE, dtype, shard_shapes)
    return Contents(tensors, model_weights, form, zero_stage, has_manifest=False)


def _shapes_by_tp_rank(ranks: Ranks) -> dict[str, dict[int, Shape]]:
    """The shards' shapes of each trained parameter."""
    shapes: dict[str, dict[int, Shape]] = {}
    for (_stage, tp_rank), model_files in ranks.states.items():
        for group in weights.shape_lists(model_files[0].get("param_shapes")):
            for name, shape in group.items():
                shapes.setdefault(name, {})[tp_rank] = shape
    return shapes


def _optimizer_form(ranks: Ranks, optimizer_file: dict[str, Any]) -> Form:
    if ranks.stage3:
        return Form.ZERO3
    if "loss_scaler" in optimizer_file:
        return Form.ZERO
    return Form.BF16


def _dtype_of(name: str, model_weights: Weights, ranks: Ranks) -> DType:
    if name in model_weights.shards:
        return model_weights.shards[name][0].dtype
    if name in model_weights.placeholders:
        return model_weights.placeholders[name]
    return _configured_precision(ranks)


def _configured_precision(ranks: Ranks) -> DType:
    stated = ranks.args.get("params_dtype")
    if isinstance(stated, Global) and stated.name in BY_NAME:
        return BY_NAME[stated.name]
    for switch, dtype in _PRECISION_SWITCHES.items():
        if section(ranks.config, switch).get("enabled") is True or ranks.args.get(switch) is True:
            return dtype
    if not ranks.config and "fp16" not in ranks.args:
        raise CheckpointError("The model's precision is not recorded. Give --arg fp16=true, bf16=true or fp16=false.")
    return FLOAT32


def _pipeline_from_names(names: list[str], ranks: Ranks) -> Weights:
    """The converter keeps no layer files, so the layers are put together from the parameters' names."""
    numbered: dict[int, StateDict] = {}
    tied: dict[int, StateDict] = {}  # their names do not tell their layer, so their indices count down from ABSENT
    for position, (prefix, layer_names) in enumerate(_names_by_prefix(names).items()):
        if _NUMBERED_LAYER.fullmatch(prefix):
            numbered[int(prefix.removesuffix("."))] = StateDict.of(layer_names, prefix)
        elif prefix.startswith(TIED_MODULES):
            tied[ABSENT - position] = StateDict.of(layer_names, prefix)

    pipeline = Weights(Modules(layers=tied | _sorted_by_index(numbered)), None)
    for layers in _possible_megatron_layers(numbered, tied):
        if model := _detected_model(Modules(layers=layers), ranks):
            pipeline = Weights(_in_model_order(layers, model), model)

    for layer in pipeline.modules.layers.values():
        pipeline.order.extend(layer.names)
    if dropped := _dropped_by_converter(pipeline, ranks):
        pipeline.excluded = dropped
    return pipeline


def _names_by_prefix(names: list[str]) -> dict[str, list[str]]:
    """A layer's prefix is like '3.', and a tied module's like 'tied_modules.embed.'."""
    by_prefix: dict[str, list[str]] = {}
    for name in names:
        depth = 2 if name.startswith(TIED_MODULES) else 1
        prefix = ".".join(name.split(".")[:depth]) + "."
        by_prefix.setdefault(prefix, []).append(name)
    return by_prefix


def _sorted_by_index(layers: dict[int, StateDict]) -> dict[int, StateDict]:
    return {index: layers[index] for index in sorted(layers)}


def _possible_megatron_layers(numbered: dict[int, StateDict], tied: dict[int, StateDict]) -> list[dict[int, StateDict]]:
    """A single tied module that comes first may be the embedding, at either of its indices."""
    if list(tied) != [ABSENT]:
        return [_sorted_by_index(numbered)]
    return [_sorted_by_index({index: tied[ABSENT], **numbered}) for index in _EMBEDDING_INDICES]


def _in_model_order(layers: dict[int, StateDict], model: Model) -> Modules:
    """param_shapes has the names in the order of the optimizer's groups."""
    ordered = {}
    for index, layer in layers.items():
        ordered[index] = StateDict.of(sorted(layer.names, key=model.table_position), layer.prefix)
    return Modules(layers=ordered)


def _dropped_by_converter(pipeline: Weights, ranks: Ranks) -> tuple[str, ...]:
    """The buffers, and the layers that the model must have and of which nothing was trained."""
    dropped: list[str] = []
    for model_files in ranks.states.values():
        dropped.extend(model_files[0].get("buffer_names") or ())
    model = pipeline.model
    if model and model.naming.skeleton:
        expected = naming.indices(model.naming.skeleton, model.naming.layers).with_files(model.tied)
        for index in sorted(expected - set(pipeline.modules.layers)):
            dropped.append(f"{index}.*")
    return tuple(dict.fromkeys(dropped))
