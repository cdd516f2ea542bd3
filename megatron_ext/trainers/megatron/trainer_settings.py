"""A trainer's arguments to an Architecture and back, and what each trainer can express."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megatron_ext.containers.records import Global, Record
from megatron_ext.core.architecture import Architecture, Limits
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, NEOX, Model

LIMITS: dict[str, Limits] = {
    DEEPSPEEDAI: {
        "positions": ("learned", "rotary"),
        "activation": ("gelu_tanh", "gelu", "swiglu"),
        "biases": ("all", "none"),
        "embedding_norm": (False,),
        "parallel_residual": (False,),
    },
    BIGSCIENCE: {
        "positions": ("learned", "alibi"),
        "activation": ("gelu_tanh", "gelu"),
        "norm": ("layernorm",),
        "biases": ("all",),
        "grouped_query": (False,),
        "tied": (True,),
        "parallel_residual": (False,),
    },
    NEOX: {
        "positions": ("learned", "rotary"),
        "activation": ("gelu_tanh", "gelu", "relu"),
        "norm": ("layernorm",),
        "biases": ("all",),
        "grouped_query": (False,),
        "heads_fill_hidden": (True,),
        "ffn_is_4x": (True,),
        "embedding_norm": (False,),
        "residual_after_norm": (False,),
    },
}
_POSITION_TYPES = {1: "rotary", 2: "learned", 3: "alibi"}  # BigScience's PositionEmbeddingType
# Settings that change what the model computes, and that no transformers family has.
_UNEXPRESSED = (
    "apply_layernorm_1p",
    "squared_relu",
    "gpt_j_tied",
    "use_mup",
    "opt_pos_emb_offset",
    "sliding_window_width",
    "use_qk_layernorm",
    "prefix_lm",
)
# BigScience's fork does not save that a model attends both ways over its prefix. These settings are for such models.
_PREFIX_LM_TRACES = ("loss_on_targets_only", "reweight_loss_based_on_position_frequency")


def neutral_name(model: Model, name: str) -> str | None:
    """The canonical name as Megatron spells it. Trainers and their settings have other words for some things."""
    canonical = model.naming.canonical(name)
    for theirs, ours in (
        (".attention.", ".self_attention."),
        (".linear1.", ".dense_h_to_4h."),
        (".linear2.", ".dense_4h_to_h."),
        (".position_embeddings.local_embeddings.", ".position_embeddings."),
    ):
        canonical = canonical and canonical.replace(theirs, ours)
    return canonical


def own_name(model: Model, neutral: str) -> str:
    return model.naming.spell(neutral.replace(".self_attention.", ".attention.") if model.trainer == NEOX else neutral)


def _needed(args: Mapping[str, Any], key: str) -> Any:
    if key not in args:
        raise CheckpointError(f"The checkpoint does not record {key}. Give it with --arg {key}=VALUE.")
    return args[key]


def _megatron(model: Model, gated: bool, learned: bool) -> dict[str, Any]:
    args = model.args
    kind = args.get("position_embedding_type")
    kind = _POSITION_TYPES.get(kind.args[0]) if isinstance(kind, Record) else kind
    rotary = kind == "rotary" or args.get("use_rotary_position_embeddings")
    if not learned and not rotary and kind != "alibi" and "add_position_embedding" not in args:
        _needed(args, "position_embedding_type")
    if gated:
        activation = "swiglu" if args.get("swiglu") else str(args.get("glu_activation") or _needed(args, "swiglu"))
    elif args.get("onnx_safe") and "swiglu" in args and not args.get("openai_gelu"):
        activation = "gelu"
    else:  # the fused bias-GELU kernel is the tanh approximation
        activation = "gelu_tanh" if args.get("openai_gelu") or _needed(args, "bias_gelu_fusion") else "gelu"
    return {
        "positions": "rotary" if rotary else "learned" if learned else kind or "none",
        "rotary_base": args.get("rope_theta", 10000),
        "rotary_fraction": args.get("rotary_percent", 1.0),
        "norm": args.get("normalization", "layernorm"),
        "epsilon": _needed(args, "layernorm_epsilon"),
        "activation": activation,
        "residual_after_norm": bool(args.get("apply_residual_connection_post_layernorm")),
    }


def _neox(args: Mapping[str, Any]) -> dict[str, Any]:
    parallel, activation = _needed(args, "gpt_j_residual"), args.get("activation", "gelu")
    kinds = {
        str(kind)
        for entry in args.get("attention_config") or ()
        for kind in (entry[0] if isinstance(entry, list) else [entry])
    }
    if sparse := sorted(kinds - {"global", "flash"}):
        raise CheckpointError(f"No transformers family has the attention '{some(sparse)}' (attention_config).")
    norm = args.get("norm", "layernorm")
    epsilon = args.get("rms_norm_epsilon", 1e-8) if norm == "rmsnorm" else args.get("layernorm_epsilon", 1e-5)
    return {
        "positions": _needed(args, "pos_emb"),
        "rotary_base": args.get("rotary_emb_base", 10000),
        "rotary_fraction": _needed(args, "rotary_pct") if args["pos_emb"] == "rotary" else 1.0,
        "norm": norm,
        "epsilon": float(epsilon),  # YAML reads 1e-5 as a string
        "activation": "gelu_tanh" if activation == "gelu" and _needed(args, "bias_gelu_fusion") else activation,
        "parallel_residual": bool(parallel),
    }


def to_architecture(model: Model, shapes: Mapping[str, Mapping[str, Shape]]) -> Architecture:
    """Sizes come from `shapes`, the parts of each parameter by neutral name; the rest from the arguments."""
    args, block = model.args, "layers.0."
    if found := [f"{key} = {args[key]}" for key in _UNEXPRESSED if args.get(key)]:
        raise CheckpointError(f"No transformers family can express {some(found)}. It is not approximated.")
    if traces := [key for key in _PREFIX_LM_TRACES if args.get(key)]:
        raise CheckpointError(
            f"The run had {some(traces)}, the mark of a prefix LM, whose attention no transformers family can express. "
            f"If its attention was causal all the same, say so with {' '.join(f'--arg {key}=false' for key in traces)}."
        )
    heads = _needed(args, "num_attention_heads")
    wanted = ("embedding.word_embeddings", f"{block}self_attention.dense", f"{block}mlp.dense_4h_to_h")
    if absent := [name for name in wanted if f"{name}.weight" not in shapes]:
        raise CheckpointError(f"No transformers family fits a model without {some(absent)}.")
    (vocabulary, hidden), (_, queries), (_, ffn) = (shapes[f"{name}.weight"][""] for name in wanted)
    positions = shapes.get("embedding.position_embeddings.weight")
    gated = len(shapes.get(f"{block}mlp.dense_h_to_4h.weight", ())) > 1
    values = _neox(args) if model.trainer == NEOX else _megatron(model, gated, positions is not None)
    if values["positions"] != "rotary":
        values |= {"rotary_base": 10000, "rotary_fraction": 1.0}
    longest = positions[""][0] if positions else model.count("max_position_embeddings", "seq_length")
    return Architecture(
        *(model.naming.layers, hidden, heads, model.kv_heads or heads, queries // heads, ffn, vocabulary),
        max_positions=longest if longest and values["positions"] != "alibi" else 2048,
        qkv_bias=f"{block}self_attention.query_key_value.bias" in shapes,
        output_bias=f"{block}self_attention.dense.bias" in shapes,
        mlp_bias=f"{block}mlp.dense_4h_to_h.bias" in shapes,
        tied=model.tied,
        embedding_norm="embedding.word_embeddings.norm.weight" in shapes,
        **values,
    )


def arguments(model: Architecture, trainer: str) -> tuple[dict[str, Any], list[Any]]:
    """The trainer's arguments for this model, and its command-line flags that give them."""
    args: dict[str, Any] = {}
    flags: list[Any] = []

    def value(key: str, given: Any, flag: str = "", saved: Any = None) -> None:
        args[key] = saved or given
        flags.extend([flag or f"--{key.replace('_', '-')}", given])

    def switch(key: str, given: bool, flag: str = "", when: bool = True) -> None:
        args[key] = given
        flags.extend([flag or f"--{key.replace('_', '-')}"] * (given == when))

    value("num_layers", model.layers)
    value("hidden_size", model.hidden)
    value("num_attention_heads", model.heads)
    value("max_position_embeddings", model.max_positions)
    value("layernorm_epsilon", model.epsilon)
    switch("bias_gelu_fusion", model.activation == "gelu_tanh", "--no-bias-gelu-fusion", when=False)
    if trainer == NEOX:
        args |= {
            "pos_emb": model.positions,
            "rotary_pct": model.rotary_fraction,
            "rotary_emb_base": int(model.rotary_base),
        }
        args |= {"activation": model.activation.removesuffix("_tanh"), "no_weight_tying": not model.tied}
        return args | {"gpt_j_residual": model.parallel_residual, "output_layer_parallelism": "column"}, []
    value("ffn_hidden_size", model.ffn)
    value("kv_channels", model.head_dim)
    switch("apply_residual_connection_post_layernorm", model.residual_after_norm)
    if trainer == BIGSCIENCE:
        number = next(number for number, name in _POSITION_TYPES.items() if name == model.positions)
        kind = Record(Global("megatron.enums", "PositionEmbeddingType"), (number,))
        value("position_embedding_type", model.positions.replace("learned", "absolute"), saved=kind)
        switch("embed_layernorm", model.embedding_norm)
        return args, flags
    value("num_key_value_heads", model.kv_heads)
    value("normalization", model.norm)
    switch("swiglu", model.activation == "swiglu")
    switch("add_bias_linear", model.biases == "all", "--disable-bias-linear", when=False)
    switch("untie_embeddings_and_output_weights", not model.tied)
    switch("use_rotary_position_embeddings", model.positions == "rotary")
    if model.positions == "rotary":
        value("rope_theta", int(model.rotary_base), "--rotary-position-embeddings-theta")
        value("rotary_percent", model.rotary_fraction)
    return args | {"add_position_embedding": model.positions == "learned"}, flags


def beyond(model: Architecture, trainer: str) -> list[str]:
    found = model.beyond(LIMITS[trainer])
    if model.rotary_base != int(model.rotary_base):
        found.append(f"a rotary base of {model.rotary_base} (it takes whole numbers)")
    if trainer == DEEPSPEEDAI and model.activation == "gelu_tanh" and model.biases != "all":
        found.append("the tanh GELU without biases")
    return found
