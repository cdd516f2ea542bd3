"""Mixtral: a Mistral with experts in every layer."""

from megatron_ext.models import roles
from megatron_ext.models.families.mistral import MISTRAL
from megatron_ext.models.family import ConfigKey, SlidingWindow, TensorSpec

MIXTRAL = MISTRAL.extended(
    "mixtral",
    "MixtralForCausalLM",
    TensorSpec(roles.ROUTER, "layers.{}.block_sparse_moe.gate"),
    TensorSpec(roles.EXPERT_INPUT, "layers.{}.block_sparse_moe.experts.{}.w1", part=roles.GATE),
    TensorSpec(roles.EXPERT_INPUT, "layers.{}.block_sparse_moe.experts.{}.w3", part=roles.UP),
    TensorSpec(roles.EXPERT_OUTPUT, "layers.{}.block_sparse_moe.experts.{}.w2"),
    after=roles.ATTENTION_OUTPUT,
    without=(roles.MLP_INPUT, roles.MLP_OUTPUT),
    limits={"renormalised_routing": (True,)},
    keys={
        "ffn": ConfigKey("intermediate_size", 14336),
        "rotary_base": ConfigKey("rope_theta", 1e6),
        "epsilon": ConfigKey("rms_norm_eps", 1e-5),
        "experts": ConfigKey("num_local_experts", 8),
        "experts_per_token": ConfigKey("num_experts_per_tok", 2),
    },
    older_keys={"num_experts": "num_local_experts"},
    sliding_window=SlidingWindow(is_in_every_layer=True),
    rows_are_in_module_order=False,
    trainer="megatron-core",
)
