"""What a trainer's names and settings say about its model, in neutral terms. arguments.py goes the other way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.core.architecture import DEFAULT_MAX_POSITIONS, DEFAULT_ROTARY_BASE, Architecture
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.models import roles, rotary
from megatron_ext.models.roles import Parts
from megatron_ext.trainers.megatron import neox
from megatron_ext.trainers.megatron.model import NEOX, Model, role_names_of

Args = Mapping[str, Any]

POSITION_TYPES = {1: "rotary", 2: "learned", 3: "alibi"}  # BigScience's PositionEmbeddingType
# Settings that change what the model computes, and that no transformers family has.
_UNEXPRESSED = (
    "apply_layernorm_1p",
    "squared_relu",
    "gpt_j_tied",
    "use_mup",
    "opt_pos_emb_offset",
    "use_qk_layernorm",
    "prefix_lm",
)
# BigScience's fork does not save that a model attends both ways over its prefix. These settings are for such models.
_PREFIX_LM_TRACES = ("loss_on_targets_only", "reweight_loss_based_on_position_frequency")
# GPT-NeoX's fused softmax, which has a causal mask of its own, and the longest sequence that it takes.
_CAUSAL_KERNEL = "scaled_upper_triang_masked_softmax_fusion"
_CAUSAL_KERNEL_TOKENS = 2048


@dataclass(frozen=True)
class _Computation:
    """The fields of an Architecture that no shape tells."""

    positions: str
    rotary_base: float
    rotary_fraction: float
    norm: str
    epsilon: float
    activation: str
    parallel_residual: bool = False
    residual_after_norm: bool = False
    sliding_window: int | None = None


def neutral_name(model: Model, name: str) -> str | None:
    """The name that a tensor has under every trainer and family. None if it lies in no section of the model."""
    canonical = model.naming.canonical(name)
    if canonical is None:
        return None
    return role_names_of(model.trainer).neutral(canonical)


def own_name(model: Model, neutral: str) -> str:
    """The model's own name for a tensor. Its trainer must have a module in that role."""
    canonical = role_names_of(model.trainer).canonical(neutral)
    assert canonical is not None
    return model.naming.spell(canonical)


def needed(args: Args, key: str) -> Any:
    """An argument that is not to be guessed."""
    if key not in args:
        raise CheckpointError(f"The checkpoint does not record {key}. Give it with --arg {key}=VALUE.")
    return args[key]


def _is_gated(shapes: Mapping[str, Parts]) -> bool:
    return roles.GATE in shapes.get(roles.MLP_INPUT.weight_name(0), {})


def _megatron_positions(args: Args, has_position_table: bool) -> str:
    recorded = args.get("position_embedding_type")
    if isinstance(recorded, Record):
        recorded = POSITION_TYPES.get(recorded.args[0])
    if recorded in ("rotary", "rope") or args.get("use_rotary_position_embeddings"):
        return "rotary"
    if has_position_table:
        return "learned"
    if "add_position_embedding" not in args:
        needed(args, "position_embedding_type")
    return recorded or "none"


def _megatron_activation(args: Args, is_gated: bool) -> str:
    if is_gated:
        if args.get("swiglu"):
            return "swiglu"
        return str(args.get("glu_activation") or needed(args, "swiglu"))
    if args.get("openai_gelu"):
        return "gelu_tanh"
    if args.get("onnx_safe") and "swiglu" in args:
        return "gelu"
    if needed(args, "bias_gelu_fusion"):  # the fused bias-GELU kernel is the tanh approximation
        return "gelu_tanh"
    return "gelu"


def _megatron_computation(args: Args, shapes: Mapping[str, Parts]) -> _Computation:
    positions = _megatron_positions(args, has_position_table=roles.POSITIONS.weight_name() in shapes)
    activation = _megatron_activation(args, _is_gated(shapes))
    return _Computation(
        positions=positions,
        rotary_base=args.get("rope_theta", DEFAULT_ROTARY_BASE),
        rotary_fraction=args.get("rotary_percent", 1.0),
        norm=args.get("normalization", "layernorm"),
        epsilon=needed(args, "layernorm_epsilon"),
        activation=activation,
        residual_after_norm=bool(args.get("apply_residual_connection_post_layernorm")),
    )


def refuse_foreign_modules(args: Args) -> None:
    """Refuses a GPT-NeoX model that is not made of the blocks that transformers' families have."""
    if foreign := neox.foreign_modules(args):
        raise CheckpointError(
            f"No transformers family here has GPT-NeoX's {some(foreign)}. "
            "--format safetensors gives the weights under their own names."
        )


def _refuse_sparse_attention(args: Args) -> None:
    if sparse := sorted(neox.layer_kinds(args) - {"global", "flash"}):
        raise CheckpointError(f"No transformers family has the attention '{some(sparse)}' (attention_config).")


def _neox_norm(args: Args, shapes: Mapping[str, Parts]) -> str:
    if "norm" not in args and roles.FINAL_NORM.bias_name() in shapes:
        return "layernorm"
    name = needed(args, "norm")
    norm = str(name).removeprefix("te_")  # Transformer Engine's compute the same
    if norm not in ("layernorm", "rmsnorm"):
        raise CheckpointError(f"No transformers family here has the norm '{name}'. It is not approximated.")
    return norm


def _neox_epsilon(args: Args, norm: str) -> float:
    # YAML reads 1e-5 as a string.
    if norm == "rmsnorm":
        return float(needed(args, "rms_norm_epsilon"))
    return float(args.get("layernorm_epsilon", 1e-5))


def _neox_activation(args: Args, is_gated: bool) -> str:
    """With w1 and w3 the setting names the gate's function, and with linear1 the whole gated unit."""
    if is_gated:
        gated = needed(args, "activation")
        if gated not in ("swiglu", "silu", "swish"):
            raise CheckpointError(
                f"No transformers family here has a gated MLP with the activation '{gated}'. It is not approximated."
            )
        return "swiglu"
    activation: str = args.get("activation", "gelu")
    if activation == "gelu" and needed(args, "bias_gelu_fusion"):
        return "gelu_tanh"
    return activation


def _neox_rotary_base(args: Args, shapes: Mapping[str, Parts]) -> float:
    """The usual base may be assumed only where saved frequencies will bear it out."""
    has_frequencies = f"{roles.ROTARY.name.format(0)}.{rotary.BUFFER}" in shapes
    if has_frequencies and "rotary_emb_base" not in args:
        return DEFAULT_ROTARY_BASE
    base: float = needed(args, "rotary_emb_base")
    return base


def _neox_window(model: Model) -> int | None:
    """How many tokens a query sees, if that is fewer than the context. GPT-NeoX's width leaves out the query's own."""
    width = model.args.get("sliding_window_width")
    if width is None:
        return None
    tokens: int = width + 1
    trained_length = model.count("seq_length") or 0
    context = max(trained_length, model.count("max_position_embeddings") or 0)
    if 0 < context <= tokens:
        return None
    if not neox.window_needs_pipeline(model.args):
        return tokens
    if model.naming.skeleton is None:
        if "flash" in neox.layer_kinds(model.args):
            raise CheckpointError(
                "Without a pipeline, GPT-NeoX applies sliding_window_width in its flash layers and not in its global "
                "ones. No transformers family here has both kinds."
            )
        return None
    if model.args.get(_CAUSAL_KERNEL) and trained_length <= _CAUSAL_KERNEL_TOKENS:
        raise CheckpointError(
            f"The run had sliding_window_width = {width} and {_CAUSAL_KERNEL}, whose kernel ignores the window for "
            "the batches that it takes. Say which counted: "
            f"--arg sliding_window_width=none or --arg {_CAUSAL_KERNEL}=false."
        )
    return tokens


def _neox_computation(model: Model, shapes: Mapping[str, Parts]) -> _Computation:
    args = model.args
    parallel_residual = bool(needed(args, "gpt_j_residual"))
    _refuse_sparse_attention(args)
    positions = needed(args, "pos_emb")
    is_rotary = positions == "rotary"
    norm = _neox_norm(args, shapes)
    return _Computation(
        positions=positions,
        rotary_base=_neox_rotary_base(args, shapes) if is_rotary else DEFAULT_ROTARY_BASE,
        rotary_fraction=needed(args, "rotary_pct") if is_rotary else 1.0,
        norm=norm,
        epsilon=_neox_epsilon(args, norm),
        activation=_neox_activation(args, _is_gated(shapes)),
        parallel_residual=parallel_residual,
        sliding_window=_neox_window(model),
    )


def _refuse_unexpressed(args: Args) -> None:
    if unexpressed := [f"{key} = {args[key]}" for key in _UNEXPRESSED if args.get(key)]:
        raise CheckpointError(f"No transformers family can express {some(unexpressed)}. It is not approximated.")
    if traces := [key for key in _PREFIX_LM_TRACES if args.get(key)]:
        denials = " ".join(f"--arg {key}=false" for key in traces)
        raise CheckpointError(
            f"The run had {some(traces)}, the mark of a prefix LM, whose attention no transformers family can express. "
            f"If its attention was causal all the same, say so with {denials}."
        )


def _refuse_unmeasurable(shapes: Mapping[str, Parts]) -> None:
    """Refuses a model that lacks one of the weights whose shapes tell its sizes."""
    measured = (roles.EMBEDDING, roles.ATTENTION_OUTPUT, roles.MLP_OUTPUT)
    if absent := [role.name.format(0) for role in measured if role.weight_name(0) not in shapes]:
        raise CheckpointError(f"No transformers family fits a model without {some(absent)}.")


def _max_positions(model: Model, positions: str, shapes: Mapping[str, Parts]) -> int:
    if position_table := shapes.get(roles.POSITIONS.weight_name()):
        longest: int | None = position_table[WHOLE][0]
    else:
        longest = model.count("max_position_embeddings", "seq_length")
    if not longest or positions == "alibi":
        return DEFAULT_MAX_POSITIONS
    return longest


def to_architecture(model: Model, shapes: Mapping[str, Parts]) -> Architecture:
    """What a trainer's model computes. Sizes come from `shapes`, by neutral name, and the rest from its arguments."""
    args = model.args
    _refuse_unexpressed(args)
    heads = needed(args, "num_attention_heads")
    _refuse_unmeasurable(shapes)
    vocabulary, hidden = shapes[roles.EMBEDDING.weight_name()][WHOLE]
    _, query_width = shapes[roles.ATTENTION_OUTPUT.weight_name(0)][WHOLE]
    _, ffn = shapes[roles.MLP_OUTPUT.weight_name(0)][WHOLE]
    computation = _neox_computation(model, shapes) if model.trainer == NEOX else _megatron_computation(args, shapes)
    is_rotary = computation.positions == "rotary"
    return Architecture(
        layers=model.naming.layers,
        hidden=hidden,
        heads=heads,
        kv_heads=model.kv_heads or heads,
        head_dim=query_width // heads,
        ffn=ffn,
        vocabulary=vocabulary,
        max_positions=_max_positions(model, computation.positions, shapes),
        positions=computation.positions,
        rotary_base=computation.rotary_base if is_rotary else DEFAULT_ROTARY_BASE,
        rotary_fraction=computation.rotary_fraction if is_rotary else 1.0,
        norm=computation.norm,
        epsilon=computation.epsilon,
        activation=computation.activation,
        qkv_bias=roles.QKV.bias_name(0) in shapes,
        output_bias=roles.ATTENTION_OUTPUT.bias_name(0) in shapes,
        mlp_bias=roles.MLP_OUTPUT.bias_name(0) in shapes,
        tied=model.tied,
        embedding_norm=roles.EMBEDDING_NORM.weight_name() in shapes,
        parallel_residual=computation.parallel_residual,
        residual_after_norm=computation.residual_after_norm,
        sliding_window=computation.sliding_window,
    )


def refuse_misfits(
    parameters: Mapping[str, Parameter], own_names: Mapping[str, str], expected: Mapping[str, Parts]
) -> None:
    """Refuses tensors that such a model does not have or has in another shape, and those that it lacks."""
    misfits = [name for name, parameter in parameters.items() if parameter.placement.parts != expected.get(name)]
    misfits += [name for name in expected if name not in parameters]
    if not misfits:
        return
    why = ""
    first = parameters.get(misfits[0])
    if first and isinstance(first.placement, Opaque) and first.placement.reason:
        why = f" ({first.placement.reason})"
    shown = some(own_names.get(name, name) for name in misfits)
    raise CheckpointError(
        f"No transformers family has a place for {shown} as it is here{why}. "
        "--format safetensors gives the weights under their own names."
    )


def groups_by_role(groups_by_stage: list[list[Group]], own_names: Mapping[str, str]) -> list[list[Group]]:
    """The groups with their members' neutral names. `own_names` has the trainer's name for each of those."""
    renamed: list[list[Group]] = []
    for groups in groups_by_stage:
        renamed.append([])
        for group in groups:
            members = set(group.names)
            names = tuple(neutral for neutral, own in own_names.items() if own in members)
            renamed[-1].append(replace(group, names=names))
    return renamed
