"""Which models each trainer can build, and the arguments that make it build one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.containers.records import Global, Record
from megatron_ext.core.architecture import Architecture, Limits
from megatron_ext.trainers.megatron import core_names
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, MEGATRON_CORE, NEOX, role_names_of
from megatron_ext.trainers.megatron.trainer_settings import POSITION_TYPES

_LIMITS: dict[str, Limits] = {
    DEEPSPEEDAI: {
        "positions": ("learned", "rotary"),
        "activation": ("gelu_tanh", "gelu", "swiglu"),
        "biases": ("all", "none"),
        "embedding_norm": (False,),
        "parallel_residual": (False,),
    },
    BIGSCIENCE: {
        "positions": ("learned", "alibi"),
        "activation": ("gelu_tanh", "gelu"),
        "norm": ("layernorm",),
        "biases": ("all",),
        "grouped_query": (False,),
        "tied": (True,),
        "parallel_residual": (False,),
    },
    NEOX: {
        "positions": ("learned", "rotary"),
        "activation": ("gelu_tanh", "gelu", "relu"),
        "norm": ("layernorm",),
        "biases": ("all",),
        "grouped_query": (False,),
        "heads_fill_hidden": (True,),
        "ffn_is_4x": (True,),
        "embedding_norm": (False,),
        "residual_after_norm": (False,),
    },
    MEGATRON_CORE: {
        "positions": ("learned", "rotary", "none"),
        "activation": ("gelu_tanh", "gelu", "swiglu"),
        "biases": ("all", "none", "qkv"),
        "embedding_norm": (False,),
        "parallel_residual": (False,),
        "residual_after_norm": (False,),
    },
}


def _newer_features(architecture: Architecture) -> list[str]:
    """What only Megatron-Core has."""
    phrases = []
    if architecture.sliding_window:
        phrases.append(f"a sliding window of {architecture.sliding_window} tokens (sliding_window)")
    if architecture.rotary_scaling:
        phrases.append("the rotary scaling 'llama3'")
    if architecture.qk_norm:
        phrases.append("a norm on queries and keys (q_layernorm)")
    if architecture.experts:
        phrases.append(f"these {architecture.experts} experts")
    return phrases


def beyond(architecture: Architecture, neutral_names: Iterable[str], trainer: str) -> list[str]:
    """The settings that a trainer cannot express or, if there are none, the tensors that it has no module for."""
    phrases = architecture.beyond(_LIMITS[trainer])
    if architecture.rotary_base != int(architecture.rotary_base):
        phrases.append(f"a rotary base of {architecture.rotary_base} (it takes whole numbers)")
    if trainer != MEGATRON_CORE:
        phrases += _newer_features(architecture)
    elif architecture.experts_per_token == 1 and architecture.renormalised_routing:
        phrases.append("a single expert for each token, with a weight of 1")
    if (
        trainer in (DEEPSPEEDAI, MEGATRON_CORE)
        and architecture.activation == "gelu_tanh"
        and architecture.biases != "all"
    ):
        phrases.append("the tanh GELU without biases")
    if phrases:
        return phrases
    if trainer == MEGATRON_CORE:
        return [name for name in neutral_names if core_names.own_name(name, architecture.experts > 0) is None]
    names = role_names_of(trainer)
    return [name for name in neutral_names if names.canonical(name) is None]


def flag_for(key: str) -> str:
    """The flag that argparse stores under this key."""
    return f"--{key.replace('_', '-')}"


@dataclass
class Arguments:
    """A trainer's arguments as it saves them, and the words on its command line that give them."""

    saved: dict[str, Any] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)

    def add_value(self, key: str, value: object, flag: str | None = None) -> None:
        """An argument whose flag is followed by its value."""
        self.saved[key] = value
        self.flags += [flag or flag_for(key), str(value)]

    def add_all(self, values: Mapping[str, object]) -> None:
        """Arguments of that kind, but for those that are None."""
        for key, value in values.items():
            if value is not None:
                self.add_value(key, value)

    def add_switch(self, key: str, is_on: bool) -> None:
        """An argument that is off unless its flag is given."""
        self.saved[key] = is_on
        if is_on:
            self.flags.append(flag_for(key))

    def add_off_switch(self, key: str, is_on: bool, flag: str) -> None:
        """An argument that is on unless `flag` is given."""
        self.saved[key] = is_on
        if not is_on:
            self.flags.append(flag)


def _common_arguments(architecture: Architecture) -> Arguments:
    arguments = Arguments()
    arguments.add_value("num_layers", architecture.layers)
    arguments.add_value("hidden_size", architecture.hidden)
    arguments.add_value("num_attention_heads", architecture.heads)
    arguments.add_value("max_position_embeddings", architecture.max_positions)
    arguments.add_value("layernorm_epsilon", architecture.epsilon)
    arguments.add_off_switch("bias_gelu_fusion", architecture.activation == "gelu_tanh", "--no-bias-gelu-fusion")
    return arguments


def _neox_arguments(architecture: Architecture) -> Arguments:
    """GPT-NeoX reads its arguments from YAML files, so there are no flags."""
    saved = {
        **_common_arguments(architecture).saved,
        "pos_emb": architecture.positions,
        "rotary_pct": architecture.rotary_fraction,
        "rotary_emb_base": int(architecture.rotary_base),
        "activation": architecture.activation.removesuffix("_tanh"),
        "no_weight_tying": not architecture.tied,
        "gpt_j_residual": architecture.parallel_residual,
        "output_layer_parallelism": "column",
    }
    return Arguments(saved)


def _megatron_arguments(architecture: Architecture) -> Arguments:
    """Those that both forks have."""
    arguments = _common_arguments(architecture)
    arguments.add_value("ffn_hidden_size", architecture.ffn)
    arguments.add_value("kv_channels", architecture.head_dim)
    arguments.add_switch("apply_residual_connection_post_layernorm", architecture.residual_after_norm)
    return arguments


def _bigscience_arguments(architecture: Architecture) -> Arguments:
    arguments = _megatron_arguments(architecture)
    # The flag takes a word, and what is saved is a member of an enum.
    word = "absolute" if architecture.positions == "learned" else architecture.positions
    arguments.flags += ["--position-embedding-type", word]
    numbers = {positions: number for number, positions in POSITION_TYPES.items()}
    member = Record(Global("megatron.enums", "PositionEmbeddingType"), (numbers[architecture.positions],))
    arguments.saved["position_embedding_type"] = member
    arguments.add_switch("embed_layernorm", architecture.embedding_norm)
    return arguments


def _deepspeedai_arguments(architecture: Architecture) -> Arguments:
    arguments = _megatron_arguments(architecture)
    arguments.add_value("num_key_value_heads", architecture.kv_heads)
    arguments.add_value("normalization", architecture.norm)
    arguments.add_switch("swiglu", architecture.activation == "swiglu")
    arguments.add_off_switch("add_bias_linear", architecture.biases == "all", "--disable-bias-linear")
    arguments.add_switch("untie_embeddings_and_output_weights", not architecture.tied)
    arguments.add_switch("use_rotary_position_embeddings", architecture.positions == "rotary")
    if architecture.positions == "rotary":
        arguments.add_value("rope_theta", int(architecture.rotary_base), "--rotary-position-embeddings-theta")
        arguments.add_value("rotary_percent", architecture.rotary_fraction)
    arguments.saved["add_position_embedding"] = architecture.positions == "learned"
    return arguments


def _add_core_positions(arguments: Arguments, architecture: Architecture) -> None:
    words = {"learned": "learned_absolute", "rotary": "rope", "none": "none"}
    arguments.add_value("position_embedding_type", words[architecture.positions])
    arguments.saved["add_position_embedding"] = True  # as in every job, whatever the type
    if architecture.positions == "rotary":
        arguments.add_value("rotary_base", int(architecture.rotary_base))
        arguments.add_value("rotary_percent", architecture.rotary_fraction)
    arguments.add_switch("use_rope_scaling", architecture.rotary_scaling is not None)
    if architecture.rotary_scaling:
        arguments.add_value("rope_scaling_factor", architecture.rotary_scaling.factor)
    if architecture.sliding_window:
        keys_before_query = architecture.sliding_window - 1
        arguments.saved["window_size"] = (keys_before_query, 0)
        arguments.flags += ["--window-size", f"{keys_before_query},0"]


def _core_arguments(architecture: Architecture) -> Arguments:
    arguments = _megatron_arguments(architecture)
    arguments.flags[arguments.flags.index("--layernorm-epsilon")] = "--norm-epsilon"
    arguments.add_switch("group_query_attention", architecture.grouped_query)
    if architecture.grouped_query:
        arguments.add_value("num_query_groups", architecture.kv_heads)
    arguments.add_value("normalization", "RMSNorm" if architecture.norm == "rmsnorm" else "LayerNorm")
    arguments.add_switch("swiglu", architecture.activation == "swiglu")
    arguments.add_off_switch("add_bias_linear", architecture.biases == "all", "--disable-bias-linear")
    arguments.add_switch("add_qkv_bias", architecture.biases == "qkv")
    arguments.add_switch("qk_layernorm", architecture.qk_norm)
    arguments.add_switch("untie_embeddings_and_output_weights", not architecture.tied)
    _add_core_positions(arguments, architecture)
    if architecture.experts:
        arguments.add_value("num_experts", architecture.experts)
        arguments.add_value("moe_ffn_hidden_size", architecture.ffn)
        arguments.add_value("moe_router_topk", architecture.experts_per_token)
        arguments.add_switch("moe_router_pre_softmax", not architecture.renormalised_routing)
    return arguments


def for_model(architecture: Architecture, trainer: str) -> Arguments:
    """The arguments that make a trainer build this model. Nothing of it may be `beyond` that trainer."""
    if trainer == MEGATRON_CORE:
        return _core_arguments(architecture)
    if trainer == NEOX:
        return _neox_arguments(architecture)
    if trainer == BIGSCIENCE:
        return _bigscience_arguments(architecture)
    return _deepspeedai_arguments(architecture)
