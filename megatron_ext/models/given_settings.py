"""The trainer settings that users may give with --arg, under [args] or as args=, and the type of each."""

from __future__ import annotations

import difflib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_ext.core.errors import CheckpointError, choices

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class _Type:
    description: str
    parse: Callable[[str], Any]  # raises ValueError or KeyError


def _whole(least: int) -> _Type:
    def parse(text: str) -> int:
        if int(text) < least:
            raise ValueError(text)
        return int(text)

    return _Type(f"a whole number of {least} or more", parse)


def _number(most: float, description: str) -> _Type:
    def parse(text: str) -> float:
        number = int(text) if text.isdecimal() else float(text)
        if not math.isfinite(number) or not 0 <= number <= most:
            raise ValueError(text)
        return number

    return _Type(description, parse)


def _one_of(*words: str) -> _Type:
    by_lower_case = {word.lower(): word for word in words}
    return _Type(choices(words), lambda text: by_lower_case[text.lower()])


def _optional(kind: _Type) -> _Type:
    def parse(text: str) -> Any:
        return None if text.lower() in ("none", "null") else kind.parse(text)

    return _Type(f"{kind.description}, or none", parse)


def _json_list(text: str) -> list[Any]:
    value = json.loads(text)
    if not isinstance(value, list):
        raise ValueError(text)
    return value


def _word(text: str) -> str:
    if not text:
        raise ValueError(text)
    return text


_BOOLEAN = _Type("true or false", lambda text: _BOOLEANS[text.lower()])
_WORD = _Type("a name", _word)
_NAMES_BY_TYPE = {
    _BOOLEAN: """
        add_bias_linear add_position_embedding apply_layernorm_1p apply_residual_connection_post_layernorm bf16
        bias_gelu_fusion cpu_optimizer data_parallel_random_init ds_pipeline_enabled ds_sequence_parallel_fpdt
        embed_layernorm enable_expert_tensor_parallelism fp16 gpt_j_residual gpt_j_tied loss_on_targets_only
        no_pipeline_parallel no_weight_tying onnx_safe openai_gelu prefix_lm
        reweight_loss_based_on_position_frequency sequence_parallel squared_relu swiglu
        untie_embeddings_and_output_weights use_mup use_qk_layernorm use_rotary_position_embeddings
    """,
    _whole(1): """
        ds_sequence_parallel_size ffn_hidden_size global_batch_size hidden_size kv_channels
        make_vocab_size_divisible_by max_position_embeddings micro_batch_size model_parallel_size
        moe_expert_parallel_size num_attention_heads num_key_value_heads num_kv_heads num_layers original_vocab_size
        padded_vocab_size seq_length tensor_model_parallel_size train_micro_batch_size_per_gpu vocab_size
    """,
    _whole(0): "consumed_train_samples opt_pos_emb_offset zero_stage",
    _optional(_whole(0)): "lr_decay_tokens pad_vocab_size_to sliding_window_width",
    _number(math.inf, "a number of 0 or more"): """
        adam_eps checkpoint_version clip_grad layernorm_epsilon rms_norm_epsilon rope_theta rotary_emb_base
        weight_decay
    """,
    _number(1, "a number from 0 to 1"): """
        adam_beta1 adam_beta2 attention_dropout hidden_dropout rotary_pct rotary_percent
    """,
    _WORD: "activation pipe_partition_method pp_partition_method tokenizer_type",
    _Type("a name", lambda text: _word(text).lower()): "norm normalization optimizer",
    _optional(_WORD): "glu_activation",
    _Type("a JSON list", _json_list): "attention_config",
    _one_of("grouped", "blocked", "interleaved"): "qkv_layout",
    _one_of("column", "row"): "output_layer_parallelism",
    _one_of("rotary", "absolute", "learned", "alibi"): "position_embedding_type",
    _one_of("learned", "rotary", "sinusoidal", "rpe", "alibi", "none"): "pos_emb",
}
TYPES = {name: kind for kind, names in _NAMES_BY_TYPE.items() for name in names.split()}


def _value(name: str, given: Any) -> Any:
    """Values from TOML and from Python go through their text, so that all three ways read alike."""
    kind = TYPES[name]
    try:
        text = json.dumps(given) if isinstance(given, (list, tuple)) else str(given)
        return kind.parse(text.strip())
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"The setting {name} takes {kind.description}, not {given!r}.") from error


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """By the names that trainers save them under. A setting that nothing here would read is refused."""
    settings: dict[str, Any] = {}
    for key, given_value in given.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name not in TYPES:
            nearest = difflib.get_close_matches(name, TYPES, 1, 0)[0]
            raise CheckpointError(
                f"'{key}' is no trainer setting that megatron-ext reads. The nearest is {nearest}. "
                "Correct it, or leave it out."
            )
        value = _value(name, given_value)
        if settings.setdefault(name, value) != value:
            raise CheckpointError(f"The setting {name} is given as {settings[name]} and as {value}. Give it once.")
    return settings


def with_texts_parsed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For all of a running trainer's arguments, most of which are none of our business."""
    texts = {name: value for name, value in arguments.items() if name in TYPES and isinstance(value, str)}
    return {**arguments, **parsed(texts)}
