"""Qwen3: a Llama whose queries and keys have a norm as wide as one head."""

from __future__ import annotations

from megatron_ext.models import roles
from megatron_ext.models.families.llama import LLAMA
from megatron_ext.models.family import ConfigKey, SlidingWindow, TensorSpec

QWEN3 = LLAMA.extended(
    "qwen3",
    "Qwen3ForCausalLM",
    TensorSpec(roles.QUERY_NORM, "layers.{}.self_attn.q_norm"),
    TensorSpec(roles.KEY_NORM, "layers.{}.self_attn.k_norm"),
    after=roles.ATTENTION_OUTPUT,
    limits={"mlp_bias": (False,), "qk_norm": (True,)},
    keys={
        "kv_heads": ConfigKey("num_key_value_heads", 32),
        "head_dim": ConfigKey("head_dim", 128),
        "ffn": ConfigKey("intermediate_size", 22016),
        "vocabulary": ConfigKey("vocab_size", 151936),
        "max_positions": ConfigKey("max_position_embeddings", 32768),
    },
    sliding_window=SlidingWindow(is_used=False, tokens=4096),
)
