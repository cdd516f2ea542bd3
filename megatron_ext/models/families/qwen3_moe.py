"""Qwen3-MoE: a Qwen3 with experts in every layer."""

from megatron_ext.models import roles
from megatron_ext.models.families.qwen3 import QWEN3
from megatron_ext.models.family import ConfigKey, TensorSpec

QWEN3_MOE = QWEN3.extended(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    TensorSpec(roles.ROUTER, "layers.{}.mlp.gate"),
    TensorSpec(roles.EXPERT_INPUT, "layers.{}.mlp.experts.{}.gate_proj", part=roles.GATE),
    TensorSpec(roles.EXPERT_INPUT, "layers.{}.mlp.experts.{}.up_proj", part=roles.UP),
    TensorSpec(roles.EXPERT_OUTPUT, "layers.{}.mlp.experts.{}.down_proj"),
    after=roles.KEY_NORM,
    without=(roles.MLP_INPUT, roles.MLP_OUTPUT),
    keys={
        "layers": ConfigKey("num_hidden_layers", 24),
        "hidden": ConfigKey("hidden_size", 2048),
        "kv_heads": ConfigKey("num_key_value_heads", 4),
        "head_dim": ConfigKey("head_dim", None),
        "ffn": ConfigKey("moe_intermediate_size", 768),
        "experts": ConfigKey("num_experts", 128),
        "experts_per_token": ConfigKey("num_experts_per_tok", 8),
        "renormalised_routing": ConfigKey("norm_topk_prob", False),
    },
    required_settings={**QWEN3.required_settings, "decoder_sparse_step": 1, "mlp_only_layers": []},
    older_keys={"num_local_experts": "num_experts"},
    rows_are_in_module_order=False,
    trainer="megatron-core",
)
