"""GPT-NeoX and Pythia: rotary positions on a part of each head. Their blocks kept Megatron's names."""

from megatron_ext.models import roles
from megatron_ext.models.family import ConfigKey, Family, TensorSpec

GPT_NEOX = Family(
    model_type="gpt_neox",
    model_class="GPTNeoXForCausalLM",
    prefix="gpt_neox.",
    rows=(
        TensorSpec(roles.EMBEDDING, "embed_in"),
        TensorSpec(roles.ATTENTION_NORM, "layers.{}.input_layernorm"),
        TensorSpec(roles.QKV, "layers.{}.attention.query_key_value", by_head=True),
        TensorSpec(roles.ATTENTION_OUTPUT, "layers.{}.attention.dense"),
        TensorSpec(roles.MLP_NORM, "layers.{}.post_attention_layernorm"),
        TensorSpec(roles.MLP_INPUT, "layers.{}.mlp.dense_h_to_4h"),
        TensorSpec(roles.MLP_OUTPUT, "layers.{}.mlp.dense_4h_to_h"),
        TensorSpec(roles.FINAL_NORM, "final_layer_norm"),
        TensorSpec(roles.HEAD, "embed_out", other_names=("lm_head",)),  # transformers 5 has the latter in memory
    ),
    limits={
        "positions": ("rotary",),
        "rotary_scaling": (None,),
        "norm": ("layernorm",),
        "biases": ("all", "mlp"),
        "grouped_query": (False,),
        "heads_fill_hidden": (True,),
        "embedding_norm": (False,),
        "activation": ("gelu_tanh", "gelu", "relu"),
        "residual_after_norm": (False,),
    },
    keys={
        "layers": ConfigKey("num_hidden_layers", 44),
        "hidden": ConfigKey("hidden_size", 6144),
        "heads": ConfigKey("num_attention_heads", 64),
        "ffn": ConfigKey("intermediate_size", 24576),
        "vocabulary": ConfigKey("vocab_size", 50432),
        "max_positions": ConfigKey("max_position_embeddings", 2048),
        "rotary_base": ConfigKey("rotary_emb_base", 10000),
        "rotary_fraction": ConfigKey("rotary_pct", 0.25),
        "epsilon": ConfigKey("layer_norm_eps", 1e-5),
        "activation": ConfigKey("hidden_act", "gelu"),
        "qkv_bias": ConfigKey("attention_bias", True),
        "output_bias": ConfigKey("attention_bias", True),
        "tied": ConfigKey("tie_word_embeddings", False),
        "parallel_residual": ConfigKey("use_parallel_residual", True),
    },
    trainer="neox",
    rows_are_in_module_order=False,  # and its head has another name in memory than on disk
    derived_buffers=r".*\.(attention\.(masked_)?bias|rotary_emb\.inv_freq)",
    dropout={
        "attention_dropout": ConfigKey("attention_dropout", 0.0),
        "hidden_dropout": ConfigKey("hidden_dropout", 0.0),
    },
)
