"""Undoes what DeepSpeed's AutoEP does to a model of transformers: it stacks the experts and renames the router.

The result has a tensor for each expert, under the names of the published models. transformers 4 and 5 both load those.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.stacks import Member
from megatron_ext.core.tensors import shard
from megatron_ext.models.hf_config import Config

_FIRST_STACK = "experts.w1"
_ROUTER = {
    "router.gate.weight": "gate.weight",
    "router.e_score_correction_bias": "gate.e_score_correction_bias",
}
_SHARED = re.compile(r"shared_experts(?P<gate>_gate)?\.(?P<tensor>.+)")
_USE_SAFETENSORS = "--format safetensors gives the weights under AutoEP's own names."


class _Names(NamedTuple):
    """What a family's files call the parts of an MoE layer."""

    module: str
    projections: Mapping[str, str]  # by AutoEP's stack
    shared: str = "shared_experts"


_PROJECTIONS = {"experts.w1": "gate_proj", "experts.w2": "down_proj", "experts.w3": "up_proj"}
_FAMILIES = {
    "mixtral": _Names("block_sparse_moe", {"experts.w1": "w1", "experts.w2": "w2", "experts.w3": "w3"}),
    "qwen2_moe": _Names("mlp", _PROJECTIONS, shared="shared_expert"),
    "qwen3_moe": _Names("mlp", _PROJECTIONS),
    "deepseek_v2": _Names("mlp", _PROJECTIONS),
    "deepseek_v3": _Names("mlp", _PROJECTIONS),
}


def restored(entries: dict[str, Entry], config: Config) -> dict[str, Entry]:
    """The entries with AutoEP's layers as transformers saves them. Refuses layers whose names we do not know."""
    layers = [name.removesuffix(_FIRST_STACK) for name in entries if name.endswith(f".{_FIRST_STACK}")]
    layers = [layer for layer in layers if f"{layer}router.gate.weight" in entries]
    if not layers:
        return entries
    family = _FAMILIES.get(str(config.get("model_type")))
    if family is None or config.get("auto_map") or not all(layer.endswith(".mlp.") for layer in layers):
        raise CheckpointError(
            "AutoEP has renamed this model's experts, and we know transformers' names only for "
            f"{choices(_FAMILIES)}. {_USE_SAFETENSORS}"
        )

    result = {}
    for name, entry in entries.items():
        block, _, key = name.partition(".mlp.")
        if f"{block}.mlp." not in layers:
            result[name] = entry
            continue
        for new_key, new_entry in _in_layer(name, key, entry, family).items():
            result[f"{block}.{family.module}.{new_key}"] = new_entry
    return result


def _in_layer(name: str, key: str, entry: Entry, family: _Names) -> dict[str, Entry]:
    """What becomes of the entry under `key` in one of AutoEP's layers."""
    if projection := family.projections.get(key):
        stack = shard(entry.value, entry.placement)
        matrices = {}
        for number in range(stack.shape[0]):
            matrices[f"experts.{number}.{projection}.weight"] = Entry.of(Member(stack, number))
        return matrices
    if key in _ROUTER:
        return {_ROUTER[key]: entry}
    if key.replace("gate.", "router.", 1) in _ROUTER:  # the router has a second name
        return {}
    if shared := _SHARED.fullmatch(key):
        return {f"{family.shared}{shared['gate'] or ''}.{shared['tensor']}": entry}
    raise CheckpointError(f"transformers has no place for AutoEP's {name}. {_USE_SAFETENSORS}")
