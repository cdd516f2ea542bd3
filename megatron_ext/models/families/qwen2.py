"""Qwen2: a Llama with biases on q, k and v alone."""

from megatron_ext.models.families.llama import LLAMA
from megatron_ext.models.family import ConfigKey, SlidingWindow

QWEN2 = LLAMA.extended(
    "qwen2",
    "Qwen2ForCausalLM",
    limits={
        "biases": ("qkv",),
        "qkv_bias": (True,),
        "output_bias": (False,),
        "mlp_bias": (False,),
    },
    keys={"max_positions": ConfigKey("max_position_embeddings", 32768)},
    sliding_window=SlidingWindow(is_used=False),
)
