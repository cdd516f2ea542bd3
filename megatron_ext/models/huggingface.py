"""One table for each transformers family. It serves import and export alike; docs/huggingface.md adds one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.core.architecture import Limits


@dataclass(frozen=True)
class Module:
    """A transformers module with a weight and perhaps a bias, and the canonical one that holds its values."""

    name: str  # {} stands for the layer's number
    canonical: str
    parts: tuple[str, ...] = ("",)  # those that it holds, in its order
    by_head: bool = False  # the parts alternate head by head
    transposed: bool = False  # Conv1D


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    prefix: str  # of the base model. Published files often leave it out
    modules: tuple[Module, ...]
    limits: Limits  # a single value is also what an imported model has
    keys: Mapping[str, tuple[str, Any]]  # Architecture field: config key, and transformers' default
    trainer: str
    neutral: Mapping[str, Any] = field(default_factory=dict)  # config keys that must have these values
    older_keys: Mapping[str, str] = field(default_factory=dict)
    derived: str = "(?!)"  # buffers that follow from the config
    heads: tuple[str, ...] = ("lm_head",)
    # The trainers' two dropout settings: config key, and transformers' default. One that is not listed is zero.
    dropout: Mapping[str, tuple[str, float]] = field(default_factory=dict)


ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "silu": "swiglu"}
_QKV = ("q", "k", "v")
_ATTENTION, _MLP = "layers.{}.self_attention", "layers.{}.mlp"
_GPT: Limits = {
    "norm": ("layernorm",),
    "biases": ("all",),
    "grouped_query": (False,),
    "heads_fill_hidden": (True,),
    "embedding_norm": (False,),
    "activation": ("gelu_tanh", "gelu", "relu"),
}
_DROPOUT = {key: (key, 0.0) for key in ("attention_dropout", "hidden_dropout")}
_SEQUENTIAL: Limits = {"parallel_residual": (False,), "residual_after_norm": (False,)}


def _megatron_block(block: str, attention: str) -> tuple[Module, ...]:
    """BLOOM and GPT-NeoX kept Megatron's names."""
    same = ("input_layernorm", "post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
    return (
        Module(f"{block}.{attention}.query_key_value", f"{_ATTENTION}.query_key_value", _QKV, by_head=True),
        Module(f"{block}.{attention}.dense", f"{_ATTENTION}.dense"),
        *(Module(f"{block}.{name}", f"layers.{{}}.{name}") for name in same),
    )


GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    "transformer.",
    (
        Module("wte", "embedding.word_embeddings"),
        Module("wpe", "embedding.position_embeddings"),
        Module("h.{}.ln_1", "layers.{}.input_layernorm"),
        Module("h.{}.attn.c_attn", f"{_ATTENTION}.query_key_value", _QKV, transposed=True),
        Module("h.{}.attn.c_proj", f"{_ATTENTION}.dense", transposed=True),
        Module("h.{}.ln_2", "layers.{}.post_attention_layernorm"),
        Module("h.{}.mlp.c_fc", f"{_MLP}.dense_h_to_4h", transposed=True),
        Module("h.{}.mlp.c_proj", f"{_MLP}.dense_4h_to_h", transposed=True),
        Module("ln_f", "final_norm"),
    ),
    limits={"positions": ("learned",), **_GPT, **_SEQUENTIAL},
    keys={
        "layers": ("n_layer", 12),
        "hidden": ("n_embd", 768),
        "heads": ("n_head", 12),
        "ffn": ("n_inner", None),
        "vocabulary": ("vocab_size", 50257),
        "max_positions": ("n_positions", 1024),
        "epsilon": ("layer_norm_epsilon", 1e-5),
        "activation": ("activation_function", "gelu_new"),
        "tied": ("tie_word_embeddings", True),
    },
    trainer="deepspeedai",
    neutral={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    older_keys={
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "max_position_embeddings": "n_positions",
    },
    derived=r".*\.attn\.(masked_)?bias",
    dropout={"attention_dropout": ("attn_pdrop", 0.1), "hidden_dropout": ("resid_pdrop", 0.1)},
)

BLOOM = Family(
    "bloom",
    "BloomForCausalLM",
    "transformer.",
    (
        Module("word_embeddings", "embedding.word_embeddings"),
        Module("word_embeddings_layernorm", "embedding.word_embeddings.norm"),
        *_megatron_block("h.{}", "self_attention"),
        Module("ln_f", "final_norm"),
    ),
    limits={
        "positions": ("alibi",),
        **_GPT,
        "embedding_norm": (True,),
        "activation": ("gelu_tanh",),
        "ffn_is_4x": (True,),
        "parallel_residual": (False,),
    },
    keys={
        "layers": ("n_layer", 2),
        "hidden": ("hidden_size", 64),
        "heads": ("n_head", 8),
        "vocabulary": ("vocab_size", 250880),
        "epsilon": ("layer_norm_epsilon", 1e-5),
        "tied": ("tie_word_embeddings", True),
        "residual_after_norm": ("apply_residual_connection_post_layernorm", False),
    },
    trainer="bigscience",
    older_keys={"n_embed": "hidden_size", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    dropout=_DROPOUT,
)

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    "model.",
    (
        Module("embed_tokens", "embedding.word_embeddings"),
        Module("layers.{}.input_layernorm", "layers.{}.input_layernorm"),
        *(Module(f"layers.{{}}.self_attn.{part}_proj", f"{_ATTENTION}.query_key_value", (part,)) for part in _QKV),
        Module("layers.{}.self_attn.o_proj", f"{_ATTENTION}.dense"),
        Module("layers.{}.post_attention_layernorm", "layers.{}.post_attention_layernorm"),
        *(Module(f"layers.{{}}.mlp.{part}_proj", f"{_MLP}.dense_h_to_4h", (part,)) for part in ("gate", "up")),
        Module("layers.{}.mlp.down_proj", f"{_MLP}.dense_4h_to_h"),
        Module("norm", "final_norm"),
    ),
    limits={
        "positions": ("rotary",),
        "norm": ("rmsnorm",),
        "activation": ("swiglu",),
        "rotary_fraction": (1.0,),
        "biases": ("none", "all", "qkv+output", "mlp"),
        "embedding_norm": (False,),
        **_SEQUENTIAL,
    },
    keys={
        "layers": ("num_hidden_layers", 32),
        "hidden": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_dim": ("head_dim", None),
        "ffn": ("intermediate_size", 11008),
        "vocabulary": ("vocab_size", 32000),
        "max_positions": ("max_position_embeddings", 2048),
        "rotary_base": ("rope_theta", 10000),
        "epsilon": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "qkv_bias": ("attention_bias", False),
        "output_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
        "tied": ("tie_word_embeddings", False),
    },
    trainer="deepspeedai",
    neutral={"rope_interleaved": False},
    derived=r".*\.rotary_emb\.inv_freq",
    dropout={"attention_dropout": _DROPOUT["attention_dropout"]},
)
_UNBIASED = {name: key for name, key in LLAMA.keys.items() if not name.endswith("_bias")}
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    limits={**LLAMA.limits, "qkv_bias": (False,), "output_bias": (False,), "mlp_bias": (False,)},
    keys={**_UNBIASED, "kv_heads": ("num_key_value_heads", 8), "max_positions": ("max_position_embeddings", 131072)},
)
QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    limits={**MISTRAL.limits, "biases": ("qkv",), "qkv_bias": (True,)},
    keys={**_UNBIASED, "max_positions": ("max_position_embeddings", 32768)},
)

GPT_NEOX = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    "gpt_neox.",
    (
        Module("embed_in", "embedding.word_embeddings"),
        *_megatron_block("layers.{}", "attention"),
        Module("final_layer_norm", "final_norm"),
    ),
    limits={"positions": ("rotary",), **_GPT, "biases": ("all", "mlp"), "residual_after_norm": (False,)},
    keys={
        "layers": ("num_hidden_layers", 44),
        "hidden": ("hidden_size", 6144),
        "heads": ("num_attention_heads", 64),
        "ffn": ("intermediate_size", 24576),
        "vocabulary": ("vocab_size", 50432),
        "max_positions": ("max_position_embeddings", 2048),
        "rotary_base": ("rotary_emb_base", 10000),
        "rotary_fraction": ("rotary_pct", 0.25),
        "epsilon": ("layer_norm_eps", 1e-5),
        "activation": ("hidden_act", "gelu"),
        "qkv_bias": ("attention_bias", True),
        "output_bias": ("attention_bias", True),
        "tied": ("tie_word_embeddings", False),
        "parallel_residual": ("use_parallel_residual", True),
    },
    trainer="neox",
    derived=r".*\.(attention\.(masked_)?bias|rotary_emb\.inv_freq)",
    heads=("embed_out", "lm_head"),
    dropout=_DROPOUT,
)

# Export takes the first that can express the model.
FAMILIES = {family.model_type: family for family in (GPT2, BLOOM, LLAMA, GPT_NEOX, MISTRAL, QWEN2)}
