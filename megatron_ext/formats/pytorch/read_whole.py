"""Reads the saves whose tensors lie whole in torch or safetensors files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read, weight_files
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.pytorch import layout
from megatron_ext.formats.pytorch.layout import Form, Keys, TorchLayout
from megatron_ext.formats.pytorch.saved import Saved, SavedOptimizer
from megatron_ext.storage import folders
from megatron_ext.trainers.model_folder import ADAPTER_WEIGHTS

_MODEL_KEYS = ("state_dict", "model")  # that of Lightning's Trainer, and the usual one under Fabric


def _weights_in(folder: Path, form: Form) -> Path:
    if form == Form.FULL:
        return folder / layout.FULL_MODEL
    if weight_files.is_weights_path(folder):
        return folder
    return folder / ADAPTER_WEIGHTS


def _is_optimizers(value: Any) -> bool:
    """Whether it is an optimizer's state_dict."""
    return isinstance(value, dict) and isinstance(value.get("param_groups"), list)


def read_folder(folder: Path, form: Form, check_crc: bool) -> Saved:
    """A model's weight files, and an optimizer's file beside them."""
    weights = weight_files.read_all(_weights_in(folder, form), check_crc)
    optimizer_files = [folder / name for name in (layout.OPTIMIZER, layout.FULL_OPTIMIZER)]
    optimizer_files = [path for path in optimizer_files if folders.exists(path)]
    if len(optimizer_files) > 1:
        raise CheckpointError(
            f"{folder} holds both {layout.OPTIMIZER} and {layout.FULL_OPTIMIZER}: two saves are mixed. Move one away."
        )

    saved = Saved(TorchLayout(form, optimizer_files=tuple(optimizer_files)), [*weights.files, *optimizer_files])
    saved.tensors = weights.tensors
    for name, value in weights.objects.items():
        saved.take_object(name, value)
    saved.is_in_order = len(weights.files) == 1 and weights.files[0].suffix != ".safetensors"  # which sorts by name
    for path in optimizer_files:
        state_dict = torch_read.load(path, check_crc)
        if not _is_optimizers(state_dict):
            raise CheckpointError(f"{path} has no param_groups. Save optimizer.state_dict() itself under that name.")
        saved.optimizers.append(SavedOptimizer.of(state_dict))
    return saved


def read_lightning_file(path: Path, check_crc: bool) -> Saved:
    """The one file that Lightning saves of a model that is not sharded, or of which it has gathered the shards."""
    content: dict[str, Any] = torch_read.load(path, check_crc)
    model_keys = [key for key in _MODEL_KEYS if isinstance(content, dict) and isinstance(content.get(key), dict)]
    if not model_keys:
        raise CheckpointError(f"{path} has no state_dict, as Lightning's Trainer saves it. Give such a file.")
    keys = None
    optimizers = content.pop("optimizer_states", [])
    if layout.LIGHTNING_VERSION not in content:  # under Fabric the job chooses the keys
        optimizer_keys = [key for key, value in content.items() if _is_optimizers(value)]
        optimizers += [content.pop(key) for key in optimizer_keys]
        keys = Keys((model_keys[0],), tuple(optimizer_keys[:1]) or Keys.optimizer)

    saved = Saved(TorchLayout(Form.UNSHARDED, keys, optimizer_files=(path,)), [path])
    saved.take_state_dict(content.pop(model_keys[0]))
    saved.optimizers = [SavedOptimizer.of(state_dict) for state_dict in optimizers]
    saved.client_state = content
    return saved
