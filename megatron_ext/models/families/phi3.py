"""Phi-3 and Phi-4: a Llama without biases, with q, k and v in one module, and the MLP's two halves in another."""

from megatron_ext.models import roles
from megatron_ext.models.families.llama import LLAMA
from megatron_ext.models.family import ConfigKey, SlidingWindow, TensorSpec

PHI3 = LLAMA.extended(
    "phi3",
    "Phi3ForCausalLM",
    TensorSpec(roles.ATTENTION_OUTPUT, "layers.{}.self_attn.o_proj"),
    TensorSpec(roles.QKV, "layers.{}.self_attn.qkv_proj"),
    TensorSpec(roles.MLP_INPUT, "layers.{}.mlp.gate_up_proj"),
    after=roles.EMBEDDING,
    without=(roles.QKV, roles.ATTENTION_OUTPUT, roles.MLP_INPUT),
    limits={
        "qkv_bias": (False,),
        "output_bias": (False,),
        "mlp_bias": (False,),
        "heads_fill_hidden": (True,),
        "rotary_fraction": (1.0, 0.75, 0.5, 0.25),
        "rotary_scaling": (None,),
    },
    keys={
        "hidden": ConfigKey("hidden_size", 3072),
        "ffn": ConfigKey("intermediate_size", 8192),
        "vocabulary": ConfigKey("vocab_size", 32064),
        "max_positions": ConfigKey("max_position_embeddings", 4096),
        "rotary_fraction": ConfigKey("partial_rotary_factor", 1.0),
        "epsilon": ConfigKey("rms_norm_eps", 1e-5),
    },
    sliding_window=SlidingWindow(is_in_every_layer=True),
    dropout={**LLAMA.dropout, "hidden_dropout": ConfigKey("resid_pdrop", 0.0)},
    is_published_with_code=True,
)
