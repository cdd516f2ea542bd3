"""megatron_ext.json: what the universal format has no place for. With it, converting back loses nothing.

Folders of version 1 must keep opening, so its keys and the words for kinds and optimizers are fixed.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.containers.torch_objects import checked_shape
from megatron_ext.core import limits
from megatron_ext.core.dtypes import BY_NAME, DType
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.side_files import MANIFEST
from megatron_ext.storage.files import read_json

VERSION = 1


@dataclass(frozen=True)
class TensorEntry:
    """A parameter or buffer that has a folder under zero/."""

    kind: Kind
    dtype: DType  # the model's, whatever the files hold
    shard_shapes: list[Shape]  # by TP rank, at the degree of the model files
    states: list[str] | None = None  # the optimizer's. None if there is no manifest to list them


@dataclass(frozen=True)
class Manifest:
    """A manifest as it was read."""

    tensors: dict[str, TensorEntry]  # in the model's order
    modules: Modules  # the layers and experts. The `module` lies in the model files
    aliases: dict[str, str]
    placeholders: dict[str, DType]
    excluded: tuple[str, ...] | None
    form: Form | None  # None if there is no optimizer state
    zero_stage: int | None
    ep: int  # an expert's folder holds a tensor of each of these ranks
    addends: int  # a bias that TP ranks add up is stored as one of this many equal shares


def text_for(checkpoint: DeepSpeedCheckpoint) -> str:
    """The manifest of a checkpoint that is about to be written."""
    tp = checkpoint.topology.tp
    modules = checkpoint.native.modules
    form = checkpoint.native.zero.form
    fields = {
        "version": VERSION,
        "optimizer": form.value if form else None,
        "zero_stage": checkpoint.native.zero_stage,
        "layers": [[index, layer.prefix, layer.names] for index, layer in modules.layers.items()],
        "tp_in_layer_names": modules.tp_in_names,
        "experts": [[layer, number, expert.names] for (layer, number), expert in modules.experts.items()],
        "aliases": checkpoint.aliases,
        "unsaved": {name: dtype.name for name, dtype in checkpoint.placeholders.items()},
        "excluded": checkpoint.excluded,
        "tensors": {name: _tensor_fields(parameter, tp) for name, parameter in checkpoint.parameters.items()},
        "ep": checkpoint.topology.ep,
        "addends": tp,
    }
    return json.dumps(fields, separators=(",", ":")) + "\n"


def _tensor_fields(parameter: Parameter, tp: int) -> dict[str, Any]:
    return {
        "kind": parameter.kind.value,
        "dtype": parameter.dtype().name,
        "shapes": [parameter.placement.shard_shape(tp_rank, tp) for tp_rank in range(tp)],
        "states": [state for state in parameter.states if state != WEIGHT],
    }


def read(path: Path) -> Manifest:
    """Reads a manifest, and refuses one of another version."""
    fields = read_json(path)
    if fields.get("version") != VERSION:
        raise CheckpointError(f"{MANIFEST} has version {fields.get('version')}. Upgrade megatron-ext to read it.")
    return Manifest(
        tensors={name: _tensor_entry(tensor) for name, tensor in fields["tensors"].items()},
        modules=_modules(fields),
        aliases=fields["aliases"],
        placeholders={name: BY_NAME[dtype] for name, dtype in fields["unsaved"].items()},
        excluded=None if fields["excluded"] is None else tuple(fields["excluded"]),
        form=Form(fields["optimizer"]) if fields["optimizer"] else None,
        ep=_checked_degree(fields.get("ep", 1)),
        addends=_checked_degree(fields.get("addends", 1)),
        zero_stage=fields["zero_stage"],
    )


def _tensor_entry(fields: dict[str, Any]) -> TensorEntry:
    return TensorEntry(
        kind=Kind(fields["kind"]),
        dtype=BY_NAME[fields["dtype"]],
        shard_shapes=[checked_shape(shape) for shape in fields["shapes"]],
        states=fields["states"],
    )


def _modules(fields: dict[str, Any]) -> Modules:
    layers = {}
    for index, prefix, names in fields["layers"]:
        layers[int(index)] = StateDict.of(names, prefix)
    experts = {}
    for layer, number, names in fields["experts"]:
        experts[int(layer), int(number)] = StateDict.of(names)
    return Modules(layers=layers, experts=experts, tp_in_names=fields["tp_in_layer_names"])


def _checked_degree(degree: Any) -> int:
    if type(degree) is not int or not 1 <= degree <= limits.RANKS:
        raise DamagedError(f"{MANIFEST} gives a degree that cannot be. Convert the checkpoint again.")
    return degree
