"""Lays out the saves whose tensors lie whole in torch or safetensors files."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from megatron_ext.containers import torch_write, weight_files
from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.checkpoint import Checkpoint, Wrapper
from megatron_ext.core.plan import Plan
from megatron_ext.core.tensors import Tensor
from megatron_ext.formats.pytorch import layout, nesting, state_dicts
from megatron_ext.formats.pytorch.layout import Keys, TorchLayout
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.wrappers import schedulers

WEIGHTS = "pytorch_model.bin"
_ONE_FILE_BYTES = 1 << 62


def _planned(plan: Plan, value: Any) -> Any:
    """With a tensor of the target in place of each lazy one. Those that were one stay one."""
    views = {}

    def planned(inner: Any) -> Any:
        if isinstance(inner, Tensor):
            if inner not in views:
                views[inner] = plan.tensor(inner)
            return views[inner]
        if type(inner) in (dict, OrderedDict):
            return type(inner)((key, planned(item)) for key, item in inner.items())
        if type(inner) is list:
            return [planned(item) for item in inner]
        return inner

    return planned(value)


def save(plan: Plan, name: str, value: Any) -> None:
    """Plans a torch file of a value that may have lazy tensors in its dicts and lists."""
    torch_write.save(plan, name, _planned(plan, value))


def _named_optimizer(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"state": state_dicts.optimizer_entries(checkpoint), "param_groups": state_dicts.param_groups(checkpoint)}


def _numbered_optimizer(checkpoint: Checkpoint) -> dict[str, Any]:
    return state_dicts.numbered(state_dicts.optimizer_entries(checkpoint), state_dicts.param_groups(checkpoint))


def _client_state(checkpoint: Checkpoint) -> dict[str, Any]:
    further = checkpoint.native.further_tensors if isinstance(checkpoint.native, TorchLayout) else {}
    if not further:
        return dict(checkpoint.client_state)
    client_state: dict[str, Any] = nesting.nested(
        dict(nesting.flattened(dict(checkpoint.client_state), ())) | {**further}
    )
    return client_state


def write_full(plan: Plan, checkpoint: Checkpoint) -> None:
    """Plans what Trainer and Accelerate load under FULL_STATE_DICT, with FSDP1 and FSDP2 alike."""
    checkpoint = torch_optimizer.with_state_for_all(checkpoint)
    save(plan, layout.FULL_MODEL, state_dicts.model(checkpoint))
    plan.markers.append(layout.FULL_MODEL)
    if checkpoint.optimizer:
        save(plan, layout.FULL_OPTIMIZER, _named_optimizer(checkpoint))


def _lightning_file(checkpoint: Checkpoint, keys: Keys) -> dict[str, Any]:
    """The optimizer's entries go by names, which torch takes as it takes numbers.

    Lightning's FSDP strategies load this file too, and would take a number for a position in model.parameters().
    """
    is_fabrics = layout.is_fabrics(checkpoint)
    content = _client_state(checkpoint)
    content[".".join(map(str, keys.model)) if is_fabrics else "state_dict"] = state_dicts.model(checkpoint)
    if checkpoint.optimizer and is_fabrics:
        content[".".join(map(str, keys.optimizer))] = _named_optimizer(checkpoint)
    elif checkpoint.optimizer:
        content["optimizer_states"] = [_named_optimizer(checkpoint)]
    return content


def write_unsharded(plan: Plan, checkpoint: Checkpoint, keys: Keys) -> None:
    """Plans what one process loads, or each rank under DDP."""
    if checkpoint.wrapper == Wrapper.LIGHTNING:
        save(plan, layout.LIGHTNING_FILE, _lightning_file(checkpoint, keys))
        plan.markers.append(layout.LIGHTNING_FILE)
        return

    has_only_tensors = all(isinstance(value, Tensor) for value in state_dicts.model(checkpoint).values())
    if checkpoint.wrapper == Wrapper.TRAINER and has_only_tensors:
        entries = {name: Entry.of(tensor) for name, tensor in state_dicts.model_tensors(checkpoint).items()}
        weight_files.write(plan, entries, "safetensors", _ONE_FILE_BYTES)
    else:
        save(plan, WEIGHTS, state_dicts.model(checkpoint))
        plan.markers.append(WEIGHTS)
    if checkpoint.optimizer:
        name = layout.FULL_OPTIMIZER if checkpoint.wrapper == Wrapper.ACCELERATE else layout.OPTIMIZER
        save(plan, name, _numbered_optimizer(checkpoint))
    if checkpoint.wrapper is None and checkpoint.progress.scheduler is not None:
        save(plan, schedulers.file_name(None), checkpoint.progress.scheduler)
    if client_state := _client_state(checkpoint):
        save(plan, layout.CLIENT_STATE, client_state)
