"""The trainer settings that users may give with --arg, under [args] or as args=, and the type of each."""

from __future__ import annotations

import difflib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.options.parsers import as_whole


@dataclass(frozen=True)
class _Type:
    """The values that a setting takes."""

    description: str  # completes 'The setting takes ...'
    parse: Callable[[str], Any]  # raises ValueError or KeyError


def _whole_from(least: int) -> _Type:
    def parse(text: str) -> int:
        number = as_whole(text)
        if number is None or number < least:
            raise ValueError(text)
        return number

    return _Type(f"a whole number of {least} or more", parse)


def _number_up_to(most: float, description: str) -> _Type:
    def parse(text: str) -> float:
        number = int(text) if text.isdecimal() else float(text)
        if not math.isfinite(number) or not 0 <= number <= most:
            raise ValueError(text)
        return number

    return _Type(description, parse)


def _one_of(*words: str) -> _Type:
    by_lower_case = {word.lower(): word for word in words}
    return _Type(choices(words), lambda text: by_lower_case[text.lower()])


def _optional(required: _Type) -> _Type:
    def parse(text: str) -> Any:
        if text.lower() in ("none", "null"):
            return None
        return required.parse(text)

    return _Type(f"{required.description}, or none", parse)


def _parse_boolean(text: str) -> bool:
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0"):
        return False
    raise ValueError(text)


def _parse_list(text: str) -> list[Any]:
    value = json.loads(text)
    if not isinstance(value, list):
        raise ValueError(text)
    return value


def _parse_word(text: str) -> str:
    if not text:
        raise ValueError(text)
    return text


_BOOLEAN = _Type("true or false", _parse_boolean)
_NON_NEGATIVE = _number_up_to(math.inf, "a number of 0 or more")
_FRACTION = _number_up_to(1, "a number from 0 to 1")
_WORD = _Type("a name", _parse_word)
_LOWER_CASE_WORD = _Type("a name", lambda text: _parse_word(text).lower())
_JSON_LIST = _Type("a JSON list", _parse_list)

_NAMES_BY_TYPE = {
    _BOOLEAN: """
        add_bias_linear add_position_embedding apply_layernorm_1p apply_residual_connection_post_layernorm bf16
        bias_gelu_fusion cpu_optimizer data_parallel_random_init ds_pipeline_enabled ds_sequence_parallel_fpdt
        embed_layernorm enable_expert_tensor_parallelism fp16 gpt_j_residual gpt_j_tied loss_on_targets_only
        no_pipeline_parallel no_weight_tying onnx_safe openai_gelu prefix_lm
        reweight_loss_based_on_position_frequency scaled_upper_triang_masked_softmax_fusion sequence_parallel
        squared_relu swiglu untie_embeddings_and_output_weights use_mup use_qk_layernorm
        use_rotary_position_embeddings
    """,
    _whole_from(1): """
        ds_sequence_parallel_size ffn_hidden_size global_batch_size hidden_size kv_channels
        make_vocab_size_divisible_by max_position_embeddings micro_batch_size model_parallel_size
        moe_expert_parallel_size num_attention_heads num_key_value_heads num_kv_heads num_layers original_vocab_size
        padded_vocab_size seq_length tensor_model_parallel_size train_micro_batch_size_per_gpu vocab_size
        expert_model_parallel_size moe_router_topk num_experts pipeline_model_parallel_size
    """,
    _whole_from(0): "consumed_train_samples opt_pos_emb_offset zero_stage",
    _optional(_whole_from(0)): "lr_decay_tokens pad_vocab_size_to sliding_window_width",
    _NON_NEGATIVE: """
        adam_eps checkpoint_version clip_grad layernorm_epsilon rms_norm_epsilon rope_theta rotary_emb_base
        weight_decay
    """,
    _FRACTION: """
        adam_beta1 adam_beta2 attention_dropout hidden_dropout rotary_pct rotary_percent
    """,
    _WORD: "activation pipe_partition_method pp_partition_method tokenizer_type",
    _LOWER_CASE_WORD: "norm normalization optimizer",
    _optional(_WORD): "glu_activation spec",
    _JSON_LIST: "attention_config",
    _one_of("grouped", "blocked", "interleaved"): "qkv_layout",
    _one_of("column", "row"): "output_layer_parallelism",
    _one_of("rotary", "rope", "absolute", "learned", "alibi"): "position_embedding_type",
    _one_of("learned", "rotary", "sinusoidal", "rpe", "alibi", "none"): "pos_emb",
}


def _types_by_name() -> dict[str, _Type]:
    types = {}
    for setting_type, names in _NAMES_BY_TYPE.items():
        for name in names.split():
            types[name] = setting_type
    return types


TYPES = _types_by_name()


def _saved_name(given: str) -> str:
    """The name that trainers save a setting under. It may be given as their flag is spelled."""
    name = str(given).strip().lstrip("-").replace("-", "_").lower()
    if name not in TYPES:
        (nearest,) = difflib.get_close_matches(name, TYPES, n=1, cutoff=0)
        raise CheckpointError(
            f"'{given}' is no trainer setting that megatron-ext reads. The nearest is {nearest}. "
            "Correct it, or leave it out."
        )
    return name


def _typed_value(name: str, given: Any) -> Any:
    """Values from TOML and from Python go through their text, so that all three ways read alike."""
    setting_type = TYPES[name]
    try:
        text = json.dumps(given) if isinstance(given, (list, tuple)) else str(given)
        return setting_type.parse(text.strip())
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"The setting {name} takes {setting_type.description}, not {given!r}.") from error


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings, with the names and types that trainers save. One that nothing here would read is refused."""
    settings: dict[str, Any] = {}
    for given_name, given_value in given.items():
        name = _saved_name(given_name)
        value = _typed_value(name, given_value)
        earlier_value = settings.setdefault(name, value)
        if earlier_value != value:
            raise CheckpointError(f"The setting {name} is given as {earlier_value} and as {value}. Give it once.")
    return settings


def with_texts_parsed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A running trainer's arguments, with those that we read turned from text into their types.

    The others, which are most, are none of our business.
    """
    texts = {name: value for name, value in arguments.items() if name in TYPES and isinstance(value, str)}
    return {**arguments, **parsed(texts)}
