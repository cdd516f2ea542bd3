"""GPT-2: learned positions, and linear layers that are stored transposed."""

from megatron_ext.models import roles
from megatron_ext.models.family import ConfigKey, Family, TensorSpec

GPT2 = Family(
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    prefix="transformer.",
    rows=(
        TensorSpec(roles.EMBEDDING, "wte"),
        TensorSpec(roles.POSITIONS, "wpe"),
        TensorSpec(roles.ATTENTION_NORM, "h.{}.ln_1"),
        TensorSpec(roles.QKV, "h.{}.attn.c_attn", transposed=True),
        TensorSpec(roles.ATTENTION_OUTPUT, "h.{}.attn.c_proj", transposed=True),
        TensorSpec(roles.MLP_NORM, "h.{}.ln_2"),
        TensorSpec(roles.MLP_INPUT, "h.{}.mlp.c_fc", transposed=True),
        TensorSpec(roles.MLP_OUTPUT, "h.{}.mlp.c_proj", transposed=True),
        TensorSpec(roles.FINAL_NORM, "ln_f"),
        TensorSpec(roles.HEAD, "lm_head"),
    ),
    limits={
        "positions": ("learned",),
        "norm": ("layernorm",),
        "biases": ("all",),
        "grouped_query": (False,),
        "heads_fill_hidden": (True,),
        "embedding_norm": (False,),
        "activation": ("gelu_tanh", "gelu", "relu"),
        "parallel_residual": (False,),
        "residual_after_norm": (False,),
    },
    keys={
        "layers": ConfigKey("n_layer", 12),
        "hidden": ConfigKey("n_embd", 768),
        "heads": ConfigKey("n_head", 12),
        "ffn": ConfigKey("n_inner", None),
        "vocabulary": ConfigKey("vocab_size", 50257),
        "max_positions": ConfigKey("n_positions", 1024),
        "epsilon": ConfigKey("layer_norm_epsilon", 1e-5),
        "activation": ConfigKey("activation_function", "gelu_new"),
        "tied": ConfigKey("tie_word_embeddings", True),
    },
    trainer="deepspeedai",
    required_settings={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    older_keys={
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "max_position_embeddings": "n_positions",
    },
    derived_buffers=r".*\.attn\.(masked_)?bias",
    dropout={
        "attention_dropout": ConfigKey("attn_pdrop", 0.1),
        "hidden_dropout": ConfigKey("resid_pdrop", 0.1),
    },
)
