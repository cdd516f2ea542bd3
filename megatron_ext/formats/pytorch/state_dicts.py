"""The two state_dicts that a job is to load, with a lazy tensor for each of their tensors."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.parameter import Kind
from megatron_ext.core.tensors import Tensor
from megatron_ext.models import module_state
from megatron_ext.trainers import torch_optimizer


def model_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Each weight from its master, which FSDP and autocast keep in the model itself. Tied names have one tensor."""
    by_owner = {name: parameter.whole(parameter.best) for name, parameter in checkpoint.parameters.items()}
    return {name: by_owner[checkpoint.aliases.get(name, name)] for name in checkpoint.state_dict_names()}


def model(checkpoint: Checkpoint) -> OrderedDict[str, Any]:
    """The model's state_dict, with its entries that are no tensors."""
    return module_state.nested({**model_tensors(checkpoint), **checkpoint.outline.object_values})


def optimizer_entries(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """What the optimizer keeps for each parameter that has had an update."""
    entries = {}
    for group in checkpoint.groups[0]:
        for name in group.names:
            parameter = checkpoint.parameters[name]
            entry = {key: torch_optimizer.saved_scalar(scalar) for key, scalar in parameter.scalars.items()}
            entry |= {state: parameter.whole(state) for state in parameter.moments}
            if entry and parameter.kind == Kind.TRAINABLE:
                entries[name] = entry
    return entries


def param_groups(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Each group's settings, with its members' names under 'params'."""
    groups = []
    for group in checkpoint.groups[0]:
        settings = torch_optimizer.for_torch(group.settings or {})
        groups.append({**torch_optimizer.saved_settings(settings), "params": list(group.names)})
    return groups


def numbered(entries: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The state_dict of an optimizer that goes by positions. torch 2.6 and later keep the names beside them."""
    names = [name for group in groups for name in group["params"]]
    position = {name: position for position, name in enumerate(names)}
    numbered_groups = []
    for group in groups:
        members = group["params"]
        numbered_groups.append({**group, "params": [position[name] for name in members], "param_names": members})
    return {"state": {position[name]: entry for name, entry in entries.items()}, "param_groups": numbered_groups}
