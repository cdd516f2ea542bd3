"""What GPT-NeoX's configs tell beyond the sizes: which kinds of layer it built, and how old its code was."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Args = Mapping[str, Any]

# GPT-NeoX stops at a key that it does not know, so one that it had for only a part of its life dates a run.
# These two lists lie on either side of commit 96c242eb, which changed the layout of grouped-query attention.
_KEYS_ONLY_BEFORE_BLOCKED_QKV = "label_data_paths mlp_type save_iters"
_KEYS_ONLY_AFTER_BLOCKED_QKV = """
    fp32_reinforce fused_kernels_build_path kl_div_beta kl_impl moe_expert_interval moe_router_type
    online_dataserver_ips online_dataserver_ports peak_theoretical_tflops reinforce_leave_one_out serve_model_weights
    te_columnparallel te_fp8_amax_compute_algo te_fp8_amax_history_len te_fp8_format te_fp8_margin te_fp8_mha
    te_fp8_wgrad te_layernorm_mlp te_mha te_rowparallel wandb_run_name weight_server_port
"""

_BLOCKS_WITHOUT_ATTENTION = ("amlp", "gmlp", "mamba", "rwkv")
_FUSED_MODULES = {"te_mha": "attention", "te_fp8_mha": "attention", "te_layernorm_mlp": "MLP"}


def predates_blocked_qkv(args: Args) -> bool | None:
    """Whether the run's code was older than commit 96c242eb. None if its configs prove neither."""
    is_older = any(key in args for key in _KEYS_ONLY_BEFORE_BLOCKED_QKV.split())
    is_newer = any(key in args for key in _KEYS_ONLY_AFTER_BLOCKED_QKV.split())
    if is_older == is_newer:
        return None
    return is_older


def layer_kinds(args: Args) -> set[str]:
    """The kinds in attention_config. Each entry is one layer's kind, or a list of kinds and how often it repeats."""
    kinds: set[str] = set()
    entries = args.get("attention_config")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, list) and entry and isinstance(entry[0], list):
            kinds.update(str(kind) for kind in entry[0])
        else:
            kinds.add(str(entry))
    return kinds or {"global"}


def window_needs_pipeline(args: Args) -> bool:
    """Whether some layers have a sliding window only in a pipeline.

    Flash attention takes the width itself. Global attention takes a mask, which GPT-NeoX builds anew, and without
    the window, for a model that is no pipeline.
    """
    return args.get("sliding_window_width") is not None and "global" in layer_kinds(args)


def foreign_modules(args: Args) -> list[str]:
    """The modules that we have neither roles nor rules for, each with the setting that asked for it."""
    kinds = layer_kinds(args)
    phrases = [f"{kind} layers (attention_config)" for kind in _BLOCKS_WITHOUT_ATTENTION if kind in kinds]
    for key, module in _FUSED_MODULES.items():
        if args.get(key):
            phrases.append(f"Transformer Engine's {module} ({key})")
    experts = args.get("moe_num_experts")
    if isinstance(experts, int) and experts > 1:
        phrases.append("experts (moe_num_experts)")
    if args.get("train_impl") == "rm":
        phrases.append("reward head (train_impl)")
    return phrases
