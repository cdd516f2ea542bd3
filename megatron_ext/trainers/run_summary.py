"""A save in the words that its user has for it: the trainer, the model, its adapters, and what it lacks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.peft import config as peft_config

_TASK_IN_CLASS_NAME = re.compile(r"(For[A-Z]\w*|(LMHead)?Model)$")
_FIRST_LORA_MATRIX = re.compile(r".*\.(lora_A\.[^.]+\.weight|lora_embedding_A\.[^.]+|lora_weight_1\.weight)")


class Adapter(TypedDict):
    """The low-rank adapters that a run trains."""

    method: str  # "LoRA", "QLoRA", "DoRA" or "QDoRA"
    ranks: list[int]


class RunSummary(TypedDict):
    """What sets a save apart from others, as far as its files tell."""

    model: str | None  # such as "Qwen3", or else the name of the base model
    adapter: Adapter | None
    quantised_weights: bool
    frozen_weights_saved: bool


def summary(checkpoint: Checkpoint) -> RunSummary:
    """From the tensors' names and the configs beside them."""
    is_quantised = any(".quant_state." in name or name.endswith(".SCB") for name in checkpoint.parameters)
    return RunSummary(
        model=_model_name(checkpoint),
        adapter=_adapter(checkpoint, is_quantised),
        quantised_weights=is_quantised,
        frozen_weights_saved=not checkpoint.missing and checkpoint.excluded is None,
    )


def _adapter(checkpoint: Checkpoint, is_quantised: bool) -> Adapter | None:
    ranks = set()
    for name, parameter in checkpoint.parameters.items():
        is_on_fused_experts = re.search(r"\.experts\.(base_layer\.)*lora_A", name)  # its rows are of all experts
        if _FIRST_LORA_MATRIX.fullmatch(name) and parameter.ndim >= 2 and not is_on_fused_experts:
            ranks.add(parameter.placement.shard_shape(0, checkpoint.topology.tp)[0])
    if not ranks:
        return None
    method = "DoRA" if any(".lora_magnitude_vector." in name for name in checkpoint.parameters) else "LoRA"
    return Adapter(method=f"Q{method}" if is_quantised else method, ranks=sorted(ranks))


def _settings_in(path: Path | None) -> Mapping[str, Any]:
    """Empty if the file is absent or broken, since only a name depends on it."""
    if path is None or not folders.is_file(path):
        return {}
    try:
        return read_json(path)
    except CheckpointError:
        return {}


def _name_in(config: Mapping[str, Any]) -> str | None:
    classes = config.get("architectures")
    if isinstance(classes, list) and classes:
        return _TASK_IN_CLASS_NAME.sub("", str(classes[0]))
    model_type = config.get("model_type")
    return str(model_type) if model_type else None


def _model_name(checkpoint: Checkpoint) -> str | None:
    if name := _name_in(_settings_in(model_folder.find_config(checkpoint, None, None))):
        return name
    save = checkpoint.location.save or checkpoint.location.folder
    base = _settings_in(save / peft_config.CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base.isprintable() or not base:
        return None
    for folder in _places_of_base(base, save):
        if name := _name_in(_settings_in(folder / model_folder.CONFIG)):
            return name
    return base


def _places_of_base(base: str, save: Path) -> Iterator[Path]:
    """A relative path starts where the job ran, which is mostly a folder above its saves."""
    for folder in save.parents:
        yield folder / base
