"""config.json to an Architecture and back, by a family's table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.models.huggingface import ACTIVATIONS, FAMILIES, Family

_FIELDS = {field.name for field in fields(Architecture)}
_ROTARY = {"rope_theta": "rotary_base", "partial_rotary_factor": "rotary_fraction"}  # transformers 5 nests these


def family_of(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise CheckpointError(f"The architecture '{kind}' is not supported. We know {choices(FAMILIES)}.")
    return FAMILIES[kind]


def is_tied(config: Mapping[str, Any]) -> bool:
    """Whether the config is known to tie the head to the embedding."""
    family = FAMILIES.get(str(config.get("model_type")))
    return bool(config.get("tie_word_embeddings", family and family.keys["tied"][1]))


def sliding_window(config: Mapping[str, Any], family: Family) -> int | None:
    """How many tokens back the attention looks, if the config limits that."""
    if not config.get("use_sliding_window", family.model_type != "qwen2"):
        return None
    window: int | None = config.get("sliding_window", 4096 if family.model_type == "mistral" else None)
    return window


def dropout(config: Mapping[str, Any], family: Family) -> dict[str, float]:
    """The model's dropout, by the trainers' names for it."""
    rates = {"attention_dropout": 0.0, "hidden_dropout": 0.0}
    return rates | {name: float(config.get(key, default) or 0) for name, (key, default) in family.dropout.items()}


def _refuse_extras(config: Mapping[str, Any], family: Family, max_positions: int) -> None:
    found = [f"{key} = {config[key]}" for key, value in family.neutral.items() if config.get(key, value) != value]
    for key in ("rope_scaling", "rope_parameters"):
        rope = config.get(key) or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            found.append(f"the rotary scaling '{kind}' ({key})")
    window = sliding_window(config, family)
    if window and window < max_positions:
        found.append(f"a sliding window of {window} tokens (sliding_window)")
    if config.get("quantization_config"):
        found.append("quantised weights (quantization_config)")
    if config.get("auto_map"):
        found.append("modelling code of its own (auto_map)")
    if found:
        raise CheckpointError(
            f"No trainer here can express this model, which has {some(found)}. It is not approximated."
        )


def to_architecture(config: Mapping[str, Any], family: Family, strict: bool = True) -> Architecture:
    """Without `strict`, only the sizes can be relied on."""
    config = {**config, **{new: config[old] for old, new in family.older_keys.items() if config.get(old) is not None}}
    values = {key: allowed[0] for key, allowed in family.limits.items() if key in _FIELDS and len(allowed) == 1}
    values |= {name: config.get(key, default) for name, (key, default) in family.keys.items()}
    if values["positions"] == "rotary":
        nested = {key: config[key] for key in _ROTARY if config.get(key)}
        nested |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        values |= {name: nested[key] for key, name in _ROTARY.items() if nested.get(key)}
    values["activation"] = ACTIVATIONS.get(values["activation"], values["activation"])
    if not strict:  # whether the MLP is gated follows from the family, whatever its activation
        values["activation"] = family.limits["activation"][0]
    values["kv_heads"] = values.get("kv_heads") or values["heads"]
    values["head_dim"] = values.get("head_dim") or values["hidden"] // values["heads"]
    values["ffn"] = values.get("ffn") or 4 * values["hidden"]
    architecture = Architecture(**values)
    if not strict:
        return architecture
    _refuse_extras(config, family, architecture.max_positions)
    if beyond := architecture.beyond(family.limits):
        raise CheckpointError(f"The {family.model_type} table cannot express {some(beyond)}.")
    return architecture


def family_for(architecture: Architecture) -> Family:
    gaps = {kind: architecture.beyond(family.limits) for kind, family in FAMILIES.items()}
    closest = min(gaps, key=lambda kind: len(gaps[kind]))
    if gaps[closest]:
        raise CheckpointError(
            f"No transformers family can express this model. The closest, {closest}, lacks {some(gaps[closest])}. "
            "--format safetensors gives its weights under their own names."
        )
    return FAMILIES[closest]


def from_architecture(architecture: Architecture, family: Family) -> dict[str, Any]:
    """With the flat rotary keys, which transformers 4 and 5 both read."""
    config: dict[str, Any] = {"architectures": [family.architecture], "model_type": family.model_type}
    spelling = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}
    for name, (key, _) in family.keys.items():
        value = getattr(architecture, name)
        config[key] = spelling.get(value, value) if name == "activation" else value
    return config
