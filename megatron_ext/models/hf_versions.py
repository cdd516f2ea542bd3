"""Adds to a config of transformers 5 the keys that version 4.57 reads. It would take its defaults in their place."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from typing import Any

from megatron_ext.models import hf_table
from megatron_ext.models.hf_config import Config

Settings = dict[str, Any]

_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_EXPERTS = {"num_local_experts": "num_experts"}
_XLM = {"bos_token_id": "bos_index", "eos_token_id": "eos_index", "pad_token_id": "pad_index"}
_SAM = {"rope_theta": "memory_attention_rope_theta"}
# By model_type: version 4's name for a key.
_OLDER_KEYS = {
    "gpt_neox": _NEOX,
    "gpt_neox_japanese": _NEOX,
    "qwen3_moe": _EXPERTS,
    "qwen3_vl_moe_text": _EXPERTS,
    "qwen3_omni_moe_talker_text": _EXPERTS,
    "flaubert": _XLM,
    "xlm": _XLM,
    "sam2_video": _SAM,
    "edgetam_video": _SAM,
    "videomae": {"qv_bias": "qkv_bias"},
    "vipllava": {"vision_feature_layer": "vision_feature_layers"},
}
_GEMMA_BASES = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_MODERNBERT_BASES = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
# By model_type: version 4's key for the rotary base of each type of layer.
_BASES_BY_LAYER = {
    "gemma3_text": _GEMMA_BASES,
    "gemma3n_text": _GEMMA_BASES,
    "modernbert": _MODERNBERT_BASES,
    "modernbert-decoder": _MODERNBERT_BASES,
    "olmo3": {"full_attention": "rope_theta"},
}
_FLAT_KEYS = ("rope_theta", "partial_rotary_factor")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def nested(config: Settings) -> Iterator[Settings]:
    """A config and those that it holds, at any depth."""
    yield config
    for key, value in list(config.items()):
        if isinstance(value, dict) and (key.endswith("_config") or "model_type" in value):
            yield from nested(value)


def _scaling(rotary: Config, config: Config) -> Settings | None:
    """What version 4 calls rope_scaling."""
    scaling = {key: value for key, value in rotary.items() if key not in _FLAT_KEYS}
    if scaling.get("rope_type", "default") in ("default", "axial") and set(scaling) <= {"rope_type", "type"}:
        return None
    if config.get("model_type") in ("phi3", "phi4_multimodal"):  # they refuse any key beyond their three
        scaling["type"] = scaling.pop("rope_type", scaling.get("type"))
        if scaling.get(_ORIGINAL_LENGTH) == config.get(_ORIGINAL_LENGTH):
            scaling.pop(_ORIGINAL_LENGTH, None)
    return scaling


def _add_rotary_keys(config: Settings) -> None:
    rotary = config.get("rope_parameters")
    if not isinstance(rotary, dict) or config.get("rope_scaling"):  # both versions go by rope_scaling
        return
    bases = _BASES_BY_LAYER.get(str(config.get("model_type")), {})
    for layer_type, key in bases.items():
        if "rope_theta" in (rotary.get(layer_type) or {}):
            config[key] = rotary[layer_type]["rope_theta"]
    if bases:
        rotary = rotary.get("full_attention") or {}
    elif "rope_theta" in rotary:
        config.update({key: rotary[key] for key in _FLAT_KEYS if key in rotary})
    else:
        return
    if scaling := _scaling(rotary, config):
        config["rope_scaling"] = scaling
    if config.get("model_type") == "dbrx":
        config.setdefault("attn_config", {})["rope_theta"] = config["rope_theta"]


def _add_period_of_global_layers(config: Settings) -> None:
    """ModernBERT's version 4 has no list of layer types."""
    layer_types = config.get("layer_types") or []
    if layer_types:
        later = [number for number, kind in enumerate(layer_types) if number and kind == "full_attention"]
        config.setdefault("global_attn_every_n_layers", min(later, default=len(layer_types)))


def _plain_float(value: Settings) -> Any:
    """Version 5 writes infinity as an object. Both read the bare word."""
    if value in ({"__float__": word} for word in ("Infinity", "-Infinity", "NaN")):
        return float(value["__float__"])
    return value


def for_both_versions(config: Config) -> Settings:
    """A copy that versions 4.57 and 5 read alike. A model that version 4 does not have needs no more keys."""
    if not hf_table.type_facts(config).get("in_4"):
        return copy.deepcopy(dict(config))
    result: Settings = json.loads(json.dumps(dict(config)), object_hook=_plain_float)
    for settings in nested(result):
        model_type = str(settings.get("model_type"))
        _add_rotary_keys(settings)
        for key, older_key in _OLDER_KEYS.get(model_type, {}).items():
            if key in settings:
                settings.setdefault(older_key, settings[key])
        if model_type.startswith("modernbert"):
            _add_period_of_global_layers(settings)
    return result
