"""Lays out the DCP folders that FSDP loads at any number of ranks."""

from __future__ import annotations

from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.containers.dcp.index_read import KeyPath
from megatron_ext.containers.dcp.write import FolderWriter
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.checkpoint import Checkpoint, Wrapper
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.plan import Plan
from megatron_ext.core.tensors import Tensor, held
from megatron_ext.formats.pytorch import layout, nesting, state_dicts
from megatron_ext.formats.pytorch.layout import Keys, TorchLayout
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.peft import names as peft_names


def _add(writer: FolderWriter, path: KeyPath, value: Any) -> None:
    for inner_path, inner in nesting.flattened(value, path):
        if writer.has(inner_path):
            key = ".".join(map(str, inner_path))
            raise CheckpointError(f"Two entries would be named {key}. Choose another --model-key or --optimizer-key.")
        if view := as_view(inner):
            inner = held(view)
        if isinstance(inner, Tensor):
            writer.add_tensor(inner_path, inner)
        else:
            writer.add_blob(inner_path, inner)


def _groups_for_any_job(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """With the keys that a job has only if it has a scheduler, or names its parameters. Others pass over them."""
    groups = state_dicts.param_groups(checkpoint)
    for group in groups:
        if "lr" in group:
            group.setdefault("initial_lr", group["lr"])
        group["param_names"] = list(group["params"])
    return groups


def _add_optimizer(writer: FolderWriter, checkpoint: Checkpoint, keys: Keys) -> None:
    entries = state_dicts.optimizer_entries(checkpoint)
    groups = _groups_for_any_job(checkpoint)
    if not keys.is_flat:
        _add(writer, keys.optimizer, {"state": entries, "param_groups": groups})
        return
    flat = {}
    for name, entry in entries.items():
        flat.update({f"state.{name}.{state}": value for state, value in entry.items()})
    for group in groups:
        del group["param_names"]
        for name in group.pop("params"):
            flat.update({f"param_groups.{name}.{key}": value for key, value in group.items()})
    _add(writer, keys.optimizer, flat)


def _write_for_accelerate(plan: Plan, checkpoint: Checkpoint, ranks: int) -> None:
    """Two folders, as Accelerate has them, and Trainer through it."""
    writer = FolderWriter(plan, f"{layout.SHARDED_MODEL}/", ranks)
    model = state_dicts.model(checkpoint)
    # Trainer asks for an adapter's tensors without the adapter's name, and Accelerate with it. Both share the data.
    _add(writer, Keys.model, model | {peft_names.name_in_file(name): value for name, value in model.items()})
    writer.finish()
    if checkpoint.optimizer is None:
        return

    # Under FSDP1, Accelerate asks a sharded save for the groups' settings alone, and so goes on without the moments.
    # With the groups in one blob, as torch 2.3 wrote them, it stops at a missing key instead. FSDP2 loads either.
    writer = FolderWriter(plan, f"{layout.SHARDED_OPTIMIZER}/", ranks)
    _add(writer, (*Keys.optimizer, "state"), state_dicts.optimizer_entries(checkpoint))
    writer.add_blob((*Keys.optimizer, "param_groups"), state_dicts.param_groups(checkpoint))
    writer.finish()


def write(plan: Plan, checkpoint: Checkpoint, keys: Keys, ranks: int) -> None:
    """Plans the model, the optimizer and the client state. A wrapper's other files are not among them."""
    checkpoint = torch_optimizer.with_state_for_all(checkpoint)
    if checkpoint.wrapper in (Wrapper.TRAINER, Wrapper.ACCELERATE):
        _write_for_accelerate(plan, checkpoint, ranks)
        return

    writer = FolderWriter(plan, "", ranks)
    _add(writer, keys.model, state_dicts.model(checkpoint))
    if checkpoint.optimizer:
        _add_optimizer(writer, checkpoint, keys)
    if isinstance(checkpoint.native, TorchLayout):
        for path, tensor in checkpoint.native.further_tensors.items():
            _add(writer, path, tensor)
    if checkpoint.wrapper == Wrapper.LIGHTNING:
        torch_write.save(plan, layout.LIGHTNING_STATE, dict(checkpoint.client_state))
    else:
        for key in (*keys.model[:1], *keys.optimizer[:1]):
            if not isinstance(checkpoint.client_state.get(str(key), {}), dict):
                raise CheckpointError(
                    f"The client state has {key!r} too. Choose another --model-key or --optimizer-key."
                )
        _add(writer, (), dict(checkpoint.client_state))
        if checkpoint.progress.scheduler is not None:
            _add(writer, keys.scheduler, checkpoint.progress.scheduler)
    writer.finish()
