"""What the arguments say about the model, and the run in terms that another trainer understands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from megatron_ext.core.architecture import DEFAULT_ROTARY_BASE, Architecture, RotaryScaling
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.tensors import Zeros
from megatron_ext.formats.megatron_core import layout
from megatron_ext.formats.megatron_core.layout import Args, CoreCheckpoint
from megatron_ext.formats.megatron_core.placements import Heads
from megatron_ext.models import roles
from megatron_ext.models.roles import Parts
from megatron_ext.trainers.megatron import core_names, run, trainer_settings
from megatron_ext.trainers.megatron.trainer_settings import needed
from megatron_ext.transforms import optimizer_state

# Settings that change what the model computes, and that an Architecture has no field for.
_UNEXPRESSED = """
    activation_func_clamp_value activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear
    apply_layernorm_1p attention_output_gate attn_logit_softcapping enable_hyper_connections enable_mhc_connections
    experimental_attention_variant final_logit_softcapping glu_linear_offset layernorm_zero_centered_gamma
    moe_apply_probs_on_input moe_expert_capacity_factor moe_mlp_glu_interleave_size moe_num_hash_layers
    moe_router_enable_expert_bias moe_router_force_biased moe_router_force_load_balancing moe_router_group_topk
    moe_router_topk_limited_devices moe_router_topk_scaling_factor moe_shortcut_connection
    mtp_num_layers multi_latent_attention no_rope_freq qk_l2_norm quick_geglu rotary_interleaved
    rotary_seq_len_interpolation_factor softmax_scale squared_relu use_mup wide_residual_num_streams
    window_attn_skip_freq
"""
_EXPRESSED_VALUES = {
    "softmax_type": ("vanilla",),
    "moe_router_score_function": ("softmax",),
    "moe_router_load_balancing_type": ("none", "aux_loss", "seq_aux_loss", "global_aux_loss"),
}
# Settings that change how the run trains, and that no other trainer takes from a save.
_OF_TRAINING = """
    embedding_min_norm lr_warmup_init moe_aux_loss_coeff moe_input_jitter_eps moe_z_loss_coeff qk_clip
    step_batch_size_schedule
"""
_POSITIONS = {"learned_absolute": "learned", "absolute": "learned", "rope": "rotary"}  # the others have our names
_TORCHS_SETTINGS = ("lr", "betas", "eps", "weight_decay", "bias_correction")


def built_in_scaling(factor: float) -> RotaryScaling:
    """Megatron has an argument for the factor alone, and Llama 3.1's values for the rest."""
    return RotaryScaling(factor, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=8192)


def _refuse_unexpressed(args: Args) -> None:
    unexpressed = [key for key in _UNEXPRESSED.split() if args.get(key)]
    for key, allowed in _EXPRESSED_VALUES.items():
        values = args[key] if isinstance(args.get(key), list) else [args.get(key) or allowed[0]]
        if any(value not in allowed for value in values):
            unexpressed.append(key)
    if unexpressed:
        shown = some(f"{key} = {args[key]}" for key in unexpressed)
        raise CheckpointError(
            f"No other trainer and no transformers family here can express {shown}. It is not approximated. "
            "'export --format safetensors' gives the weights under their own names."
        )
    if args.get("spec"):
        raise CheckpointError(
            f"The run built its layers with --spec {args['spec']}, so its arguments may not say what they compute. "
            "If they are GPTModel's usual ones, say so with --arg spec=none."
        )


def _activation(args: Args, is_gated: bool) -> str:
    if is_gated:
        return "swiglu" if needed(args, "swiglu") else "another gated unit"
    # The fused kernel is the tanh approximation, and so is Transformer Engine's own GELU.
    return "gelu_tanh" if args.get("use_te_activation_func") or needed(args, "bias_gelu_fusion") else "gelu"


def _rotary_scaling(args: Args) -> RotaryScaling | None:
    if not args.get("use_rope_scaling"):
        return None
    if imported := args.get(layout.TRUE_ROTARY_SCALING):
        return RotaryScaling(*imported)
    return built_in_scaling(args.get("rope_scaling_factor", 8.0))


def _architecture(args: Args, shapes: Mapping[str, Parts]) -> Architecture:
    """Sizes come from `shapes`, by neutral name, and the rest from the arguments."""
    _refuse_unexpressed(args)
    experts = layout.count(args, "num_experts", default=0)
    mlp_input, mlp_output = (
        (roles.EXPERT_INPUT, roles.EXPERT_OUTPUT) if experts else (roles.MLP_INPUT, roles.MLP_OUTPUT)
    )
    measured = [role.weight_name(0, 0) for role in (roles.EMBEDDING, mlp_input, mlp_output)]
    if absent := [name for name in measured if name not in shapes]:
        raise CheckpointError(f"No other trainer and no transformers family fits a model without {some(absent)}.")

    vocabulary, hidden = shapes[roles.EMBEDDING.weight_name()][WHOLE]
    heads = Heads.of({"hidden_size": hidden, **args})
    stated_positions = "rope" if args.get("use_rotary_position_embeddings") else needed(args, "position_embedding_type")
    positions = _POSITIONS.get(stated_positions, stated_positions)
    is_rotary = positions == "rotary"
    max_positions = needed(args, "max_position_embeddings")
    window = args["window_size"][0] + 1 if args.get("window_size") else 0  # Megatron's leaves out the query's own
    return Architecture(
        layers=needed(args, "num_layers"),
        hidden=hidden,
        heads=heads.queries,
        kv_heads=heads.groups,
        head_dim=heads.width,
        ffn=shapes[mlp_output.weight_name(0, 0)][WHOLE][1],
        vocabulary=vocabulary,
        max_positions=max_positions,
        positions=positions,
        rotary_base=(args.get("rotary_base") or needed(args, "rope_theta")) if is_rotary else DEFAULT_ROTARY_BASE,
        rotary_fraction=needed(args, "rotary_percent") if is_rotary else 1.0,
        rotary_scaling=_rotary_scaling(args) if is_rotary else None,
        norm=str(needed(args, "normalization")).lower(),
        epsilon=args.get("layernorm_epsilon") or args.get("norm_epsilon") or needed(args, "layernorm_epsilon"),
        activation=_activation(args, is_gated=roles.GATE in shapes[mlp_input.weight_name(0, 0)]),
        qkv_bias=roles.QKV.bias_name(0) in shapes,
        output_bias=roles.ATTENTION_OUTPUT.bias_name(0) in shapes,
        mlp_bias=mlp_output.bias_name(0, 0) in shapes,
        tied=roles.HEAD.weight_name() not in shapes,
        residual_after_norm=bool(args.get("apply_residual_connection_post_layernorm")),
        sliding_window=window if 0 < window < max_positions else None,
        qk_norm=roles.QUERY_NORM.weight_name(0) in shapes,
        experts=experts,
        experts_per_token=needed(args, "moe_router_topk") if experts else 0,
        renormalised_routing=not (experts and args.get("moe_router_pre_softmax")),
    )


def by_role(checkpoint: CoreCheckpoint) -> Checkpoint:
    """The checkpoint with its architecture, and its parameters under their neutral names."""
    own_names = {core_names.neutral_name(name): name for name in checkpoint.parameters}
    parameters = {neutral: checkpoint.parameters[name] for neutral, name in own_names.items()}
    shapes = {name: parameter.placement.parts for name, parameter in parameters.items()}
    architecture = _architecture(checkpoint.native.args, shapes)
    trainer_settings.refuse_misfits(parameters, own_names, roles.shapes(core_names.ROLES, architecture))
    groups = trainer_settings.groups_by_role(checkpoint.groups, own_names)
    return replace(checkpoint.without_native(), parameters=parameters, groups=groups, architecture=architecture)


def with_optimizer_carried_over(checkpoint: CoreCheckpoint, minds_groups: bool) -> CoreCheckpoint:
    """Records what is lost of it. Moments that are known to be wrong can only go along as zeros."""
    checkpoint = optimizer_state.carried_over(checkpoint, minds_order=minds_groups)
    if checkpoint.optimizer is None or checkpoint.optimizer.damage is None:
        return checkpoint
    for parameter in checkpoint.parameters.values():
        if not all(isinstance(part, Zeros) for state in parameter.moments for part in parameter.value(state).values()):
            raise CheckpointError(
                "The moments are shifted along with the masters. Start them anew with 'megatron-ckpt edit SRC DST "
                "--trust weights --reset-moments'."
            )
    return checkpoint


def portable(checkpoint: CoreCheckpoint) -> Checkpoint:
    """With the groups in torch's words. What only Megatron-Core could use is recorded as lost."""
    args = checkpoint.native.args
    groups = []
    for group in checkpoint.groups[0] if checkpoint.groups else ():
        settings = {key: value for key, value in (group.settings or {}).items() if key in _TORCHS_SETTINGS}
        if group.names:
            groups.append(
                Group(settings | {"decoupled_weight_decay": args.get("decoupled_weight_decay", True)}, group.names)
            )

    if args.get("fp8"):
        checkpoint = checkpoint.losing(Loss(LossName.RANK_STATE, Note.of("fp8-scales-stay")))
    if staying := [f"{key} = {args[key]}" for key in _OF_TRAINING.split() if args.get(key)]:
        checkpoint = checkpoint.noting(Note.of("training-settings-stay", settings=staying))
    settings = run.shared_settings(args)
    if run.has_dropout(settings):
        checkpoint = checkpoint.noting(Note.of("generators-start-anew"))
    return replace(
        with_optimizer_carried_over(checkpoint, minds_groups=True),
        groups=[groups] if groups else [],
        compute_dtype=None if checkpoint.dtype == FLOAT32 else checkpoint.dtype,
        trainer_settings=settings,
    )
