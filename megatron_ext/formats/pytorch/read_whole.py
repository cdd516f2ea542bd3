"""Reads the saves whose tensors lie whole in torch or safetensors files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read, weight_files
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.pytorch import layout
from megatron_ext.formats.pytorch.layout import Form, TorchLayout
from megatron_ext.formats.pytorch.saved import Saved, SavedOptimizer
from megatron_ext.storage import folders
from megatron_ext.trainers.model_folder import ADAPTER_WEIGHTS


def _weights_in(folder: Path, form: Form) -> Path:
    if form == Form.FULL:
        return folder / layout.FULL_MODEL
    if weight_files.is_weights_path(folder):
        return folder
    return folder / ADAPTER_WEIGHTS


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
    saved.objects = {name: value for name, value in weights.objects.items() if value is not None}
    saved.is_in_order = len(weights.files) == 1 and weights.files[0].suffix != ".safetensors"  # which sorts by name
    saved.optimizers = [SavedOptimizer.of(torch_read.load(path, check_crc)) for path in optimizer_files]
    return saved


def read_lightning_file(path: Path, check_crc: bool) -> Saved:
    """The one file that Lightning saves of a model that is not sharded, or of which it has gathered the shards."""
    content: dict[str, Any] = torch_read.load(path, check_crc)
    if not isinstance(content, dict) or not isinstance(content.get("state_dict"), dict):
        raise CheckpointError(f"{path} has no state_dict, as Lightning's Trainer saves it. Give such a file.")
    saved = Saved(TorchLayout(Form.UNSHARDED, optimizer_files=(path,)), [path])
    saved.take_state_dict(content.pop("state_dict"))
    saved.optimizers = [SavedOptimizer.of(state_dict) for state_dict in content.pop("optimizer_states", [])]
    saved.client_state = content
    return saved
