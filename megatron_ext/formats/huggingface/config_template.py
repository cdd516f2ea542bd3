"""The config.json of a model that is named by its roles. An earlier config is its template, if that still fits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.geometry import Box
from megatron_ext.core.tensors import Value, Zeros
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.models import hf_config
from megatron_ext.models.family import Family
from megatron_ext.models.hf_config import Config
from megatron_ext.trainers.tokenizer_files import TOKEN_IDS


@dataclass(frozen=True)
class Fit:
    """How well a template describes a model."""

    template: Config
    family: Family  # the template's
    architecture: Architecture  # the model's, without the biases of zeros that the template does not have
    differences: list[str]  # what the model has instead, such as 'tied = False'. Empty if the template fits


def _is_zero(value: Value) -> bool:
    with Reader() as reader:
        for tensor in value.values():
            windows = piecewise.windows(Box.whole(tensor.shape))
            if piecewise.gap([tensor, Zeros(tensor.shape, tensor.dtype)], windows, reader).largest:
                return False
    return True


def compare(template: Config, architecture: Architecture, values: Mapping[str, Value]) -> Fit:
    """Compares a template with a model, whose `values` are by neutral name.

    The vocabulary may differ, and so may the longest context unless the positions are learned.
    """
    family = hf_config.family_of(template)
    described = replace(hf_config.to_architecture(template, family), vocabulary=architecture.vocabulary)
    if architecture.positions != "learned":
        described = replace(described, max_positions=architecture.max_positions)

    described_shapes = family.shapes(described)
    added = [name for name in values if name not in described_shapes]
    if added and all(name.endswith(".bias") and _is_zero(values[name]) for name in added):  # by import, for Qwen2
        architecture = replace(
            architecture,
            qkv_bias=described.qkv_bias,
            output_bias=described.output_bias,
            mlp_bias=described.mlp_bias,
        )
        added = []

    differences = []
    for name, value in asdict(architecture).items():
        if value != getattr(described, name):
            differences.append(f"{name} = {value}")
    if not differences:  # two families may agree in all settings, and differ in their rows
        differences = added + [f"no {name}" for name in described_shapes if name not in values]
    return Fit(template, family, architecture, differences)


def _drop_short_window(config: dict[str, Any], architecture: Architecture, family: Family) -> None:
    """Where the trainer attended to its whole context."""
    window = hf_config.sliding_window(config, family)
    if window and window < architecture.max_positions and not architecture.sliding_window:
        config["sliding_window"] = None


def updated(template: Config, architecture: Architecture, family: Family) -> dict[str, Any]:
    """A template that fits, with the model's class and the sizes in which the two may differ."""
    derived = hf_config.from_architecture(architecture, family)
    config = {**dict.fromkeys(TOKEN_IDS), **template}
    config["architectures"] = derived["architectures"]
    config.pop("auto_map", None)  # the code that it names does not go along
    for size in ("vocabulary", "max_positions"):
        if size in family.keys:
            key = family.keys[size].name
            config[key] = derived[key]
    _drop_short_window(config, architecture, family)
    return config


def new(template: Config, architecture: Architecture, family: Family) -> dict[str, Any]:
    """A config made from the architecture. Of a template that does not fit, it keeps the special tokens' ids."""
    config = {key: template.get(key) for key in TOKEN_IDS}
    config.update(hf_config.from_architecture(architecture, family))
    _drop_short_window(config, architecture, family)
    return config
