"""config.json to an Architecture and back, by a family's keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from megatron_ext.core.architecture import Architecture, RotaryScaling
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.models.family import Family
from megatron_ext.models.registry import FAMILIES

Config = Mapping[str, Any]  # the content of a config.json

_FIELDS = {field.name for field in fields(Architecture)}
# transformers' names for the activations that we call otherwise, and the one of them that we write.
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "silu": "swiglu"}
_WRITTEN_ACTIVATIONS = {"gelu_tanh": "gelu_new", "swiglu": "silu"}
_LLAMA3 = "llama3"
_ROTARY_FIELDS = {"rope_theta": "rotary_base", "partial_rotary_factor": "rotary_fraction"}


def family_of(config: Config) -> Family:
    """The family that a config names. Refuses one that we do not know."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(f"The architecture '{model_type}' is not supported. We know {choices(FAMILIES)}.")
    return FAMILIES[model_type]


def known_family(config: Config) -> Family | None:
    """The family that a config names, if we know it."""
    return FAMILIES.get(str(config.get("model_type")))


def family_in_memory(config: Config) -> Family | None:
    """The same, if its rows have the names of the model's own state_dict."""
    family = known_family(config)
    return None if family and family.has_experts else family


def is_tied(config: Config) -> bool:
    """Whether the config is known to tie the head to the embedding."""
    if "tie_word_embeddings" in config:
        return bool(config["tie_word_embeddings"])
    family = known_family(config)
    return family is not None and family.keys["tied"].default


def sliding_window(config: Config, family: Family) -> int | None:
    """How many tokens back the attention looks, if the config limits that."""
    if not config.get("use_sliding_window", family.sliding_window.is_used):
        return None
    tokens: int | None = config.get("sliding_window", family.sliding_window.tokens)
    return tokens


def _short_window(config: Config, family: Family, max_positions: int) -> int | None:
    """The sliding window, if it hides a part of the context."""
    window = sliding_window(config, family)
    if window and window < max_positions:
        return window
    return None


def dropout(config: Config, family: Family) -> dict[str, float]:
    """The model's dropout rates, by the trainers' names for them."""
    rates = {"attention_dropout": 0.0, "hidden_dropout": 0.0}
    for name, key in family.dropout.items():
        rates[name] = float(config.get(key.name, key.default) or 0)
    return rates


def _with_current_keys(config: Config, family: Family) -> Config:
    """An older spelling of a key wins over the current one."""
    current = dict(config)
    for older_key, key in family.older_keys.items():
        if config.get(older_key) is not None:
            current[key] = config[older_key]
    return current


def _scaling_type(rotary: Config) -> object:
    return rotary.get("rope_type", rotary.get("type", "default"))


def _rotary_fields(config: Config) -> dict[str, Any]:
    """transformers 4 has these settings at the top of the config. Version 5 nests them, and the nested ones win."""
    settings = {key: config.get(key) for key in _ROTARY_FIELDS}
    settings.update(config.get("rope_scaling") or config.get("rope_parameters") or {})
    stated = {name: settings[key] for key, name in _ROTARY_FIELDS.items() if settings[key]}
    if _scaling_type(settings) == _LLAMA3:
        stated["rotary_scaling"] = RotaryScaling._make(settings.get(key) for key in RotaryScaling._fields)
    return stated


def _stated_fields(config: Config, family: Family) -> dict[str, Any]:
    """The fields of an Architecture that the family fixes or the config gives."""
    values = {}
    for name, allowed in family.limits.items():
        if name in _FIELDS and len(allowed) == 1:
            values[name] = allowed[0]
    for name, key in family.keys.items():
        values[name] = config.get(key.name, key.default)
    if values["positions"] == "rotary":
        values.update(_rotary_fields(config))
    values["activation"] = _ACTIVATIONS.get(values["activation"], values["activation"])
    return values


def _with_implied_sizes(values: dict[str, Any]) -> Architecture:
    sizes = {
        "kv_heads": values.get("kv_heads") or values["heads"],
        "head_dim": values.get("head_dim") or values["hidden"] // values["heads"],
        "ffn": values.get("ffn") or 4 * values["hidden"],
    }
    return Architecture(**(values | sizes))


def _refuse_extras(config: Config, family: Family, max_positions: int) -> None:
    """Refuses what changes the model's function and has no field in an Architecture."""
    extras = []
    for key, required in family.required_settings.items():
        if config.get(key, required) != required and (required or config[key]):  # null is as good as false or []
            extras.append(f"{key} = {config[key]}")
    for key in ("rope_scaling", "rope_parameters"):
        scaling = _scaling_type(config.get(key) or {})
        if scaling not in ("default", _LLAMA3):
            extras.append(f"the rotary scaling '{scaling}' ({key})")
    window = _short_window(config, family, max_positions)
    is_in_some_layers = any(kind != "sliding_attention" for kind in config.get("layer_types") or ())  # as in Ministral
    if window and (is_in_some_layers or not family.sliding_window.is_in_every_layer):
        extras.append(f"a sliding window of {window} tokens (sliding_window)")
    if config.get("quantization_config"):
        extras.append("quantised weights (quantization_config)")
    if config.get("auto_map") and not family.is_published_with_code:
        extras.append("modelling code of its own (auto_map)")
    if extras:
        raise CheckpointError(
            f"No trainer here can express this model, which has {some(extras)}. It is not approximated."
        )


def to_architecture(config: Config, family: Family) -> Architecture:
    """The model that a config describes. Refuses one that an Architecture does not describe in full."""
    config = _with_current_keys(config, family)
    architecture = _with_implied_sizes(_stated_fields(config, family))
    _refuse_extras(config, family, architecture.max_positions)
    if beyond := architecture.beyond(family.limits):
        raise CheckpointError(f"The {family.model_type} table cannot express {some(beyond)}.")
    return replace(architecture, sliding_window=_short_window(config, family, architecture.max_positions))


def sizes_only(config: Config, family: Family) -> Architecture:
    """An architecture with the same tensors as the config's model, which may compute something else with them."""
    values = _stated_fields(_with_current_keys(config, family), family)
    # Whether the MLP is gated follows from the family, whatever its activation.
    values["activation"] = family.limits["activation"][0]
    values["rotary_scaling"] = None
    return _with_implied_sizes(values)


def _lacked_by(family: Family, architecture: Architecture, neutral_names: Collection[str]) -> list[str]:
    """The settings that a family cannot express or, if there are none, the tensors in which it differs."""
    beyond = architecture.beyond(family.limits)
    if architecture.sliding_window and not family.sliding_window.is_in_every_layer:
        beyond.append(f"a sliding window of {architecture.sliding_window} tokens")
    if beyond:
        return beyond
    shapes = family.shapes(architecture)
    lacked = [f"a place for {name}" for name in neutral_names if name not in shapes]
    lacked += [f"a way to do without {name}" for name in shapes if name not in neutral_names]
    return lacked


def family_for(architecture: Architecture, neutral_names: Collection[str]) -> Family:
    """The first family that can express a model with these settings and these tensors."""
    lacked = {name: _lacked_by(family, architecture, neutral_names) for name, family in FAMILIES.items()}
    closest = min(lacked, key=lambda name: len(lacked[name]))
    if lacked[closest]:
        raise CheckpointError(
            f"No transformers family can express this model. The closest, {closest}, lacks {some(lacked[closest])}. "
            "--format safetensors gives its weights under their own names."
        )
    return FAMILIES[closest]


def from_architecture(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The config of such a model. It has the flat rotary keys, which transformers 4 and 5 both read."""
    config: dict[str, Any] = {"architectures": [family.model_class], "model_type": family.model_type}
    for name, key in family.keys.items():
        value = getattr(architecture, name)
        if name == "activation":
            value = _WRITTEN_ACTIVATIONS.get(value, value)
        config[key.name] = value
    if architecture.sliding_window:
        config["sliding_window"] = architecture.sliding_window
    if architecture.rotary_scaling:
        config["rope_scaling"] = {"rope_type": _LLAMA3, **architecture.rotary_scaling._asdict()}
    return config
