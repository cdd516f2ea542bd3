"""Mistral: a Llama that never has biases, and whose attention has a sliding window by default."""

from megatron_ext.models.families.llama import LLAMA
from megatron_ext.models.family import ConfigKey, SlidingWindow

MISTRAL = LLAMA.extended(
    "mistral",
    "MistralForCausalLM",
    limits={
        "qkv_bias": (False,),
        "output_bias": (False,),
        "mlp_bias": (False,),
    },
    keys={
        "kv_heads": ConfigKey("num_key_value_heads", 8),
        "max_positions": ConfigKey("max_position_embeddings", 131072),
    },
    sliding_window=SlidingWindow(tokens=4096, is_in_every_layer=True),
)
