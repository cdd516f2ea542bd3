"""BLOOM: ALiBi, and a norm after the embedding. Its blocks kept Megatron's names."""

from megatron_ext.models import roles
from megatron_ext.models.family import ConfigKey, Family, TensorSpec

BLOOM = Family(
    model_type="bloom",
    model_class="BloomForCausalLM",
    prefix="transformer.",
    rows=(
        TensorSpec(roles.EMBEDDING, "word_embeddings"),
        TensorSpec(roles.EMBEDDING_NORM, "word_embeddings_layernorm"),
        TensorSpec(roles.ATTENTION_NORM, "h.{}.input_layernorm"),
        TensorSpec(roles.QKV, "h.{}.self_attention.query_key_value", by_head=True),
        TensorSpec(roles.ATTENTION_OUTPUT, "h.{}.self_attention.dense"),
        TensorSpec(roles.MLP_NORM, "h.{}.post_attention_layernorm"),
        TensorSpec(roles.MLP_INPUT, "h.{}.mlp.dense_h_to_4h"),
        TensorSpec(roles.MLP_OUTPUT, "h.{}.mlp.dense_4h_to_h"),
        TensorSpec(roles.FINAL_NORM, "ln_f"),
        TensorSpec(roles.HEAD, "lm_head"),
    ),
    limits={
        "positions": ("alibi",),
        "norm": ("layernorm",),
        "biases": ("all",),
        "grouped_query": (False,),
        "heads_fill_hidden": (True,),
        "embedding_norm": (True,),
        "activation": ("gelu_tanh",),
        "ffn_is_4x": (True,),
        "parallel_residual": (False,),
    },
    keys={
        "layers": ConfigKey("n_layer", 2),
        "hidden": ConfigKey("hidden_size", 64),
        "heads": ConfigKey("n_head", 8),
        "vocabulary": ConfigKey("vocab_size", 250880),
        "epsilon": ConfigKey("layer_norm_epsilon", 1e-5),
        "tied": ConfigKey("tie_word_embeddings", True),
        "residual_after_norm": ConfigKey("apply_residual_connection_post_layernorm", False),
    },
    trainer="bigscience",
    older_keys={
        "n_embed": "hidden_size",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    dropout={
        "attention_dropout": ConfigKey("attention_dropout", 0.0),
        "hidden_dropout": ConfigKey("hidden_dropout", 0.0),
    },
)
