"""What DeepSpeed's universal loader cannot load, and what it would load wrongly without a word."""

from __future__ import annotations

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.universal import for_loader, universal_groups
from megatron_ext.formats.deepspeed.universal.for_loader import Degrees
from megatron_ext.models.derived import is_derived
from megatron_ext.transforms import tensor_parallel

_LOADER = "DeepSpeed's universal loader"
_RESHAPE = "'reshape' has no such limit."


def refuse_unwritable(checkpoint: DeepSpeedCheckpoint) -> None:
    """Refuses what the format has no place for."""
    if not checkpoint.native.ranks:
        raise CheckpointError("A universal checkpoint needs the mp_rank_* files, and there are none. Use reshape.")
    scalars = set()
    for parameter in checkpoint.parameters.values():
        scalars |= {key for key, scalar in parameter.scalars.items() if scalar.value is not None}
    if extra := sorted(scalars - {"step"}):
        raise CheckpointError(f"The universal format has no place for the optimizer's {some(extra)}. Use reshape.")
    layers = checkpoint.native.modules.layers.values()
    if objects := [name for layer in layers for name, holds in layer.objects.items() if holds]:
        raise CheckpointError(f"The universal format has no place for {some(objects)}. Use reshape.")


def refuse_mixed_steps(checkpoint: DeepSpeedCheckpoint) -> None:
    """The loader asserts that the parameters of a group have taken the same number of steps."""
    counts = universal_groups.step_counts(checkpoint)
    for group in (group for stage in checkpoint.groups for group in stage):
        examples = {int(counts[name].value): name for name in group.names if name in counts}
        if len(examples) > 1:
            found = some((f"{count} for {name}" for count, name in examples.items()), 3)
            raise CheckpointError(
                f"{_LOADER} needs one step count for each optimizer group, and one group has {found}. "
                "Use reshape at stage 0, or start the count afresh with 'edit --reset-step'."
            )


def _skipped_weights(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    """It restores what the optimizer holds, and the buffers that the model file lists under their full names."""
    module = checkpoint.native.modules.module
    listed = module.tree if module else {}
    skipped = []
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind == Kind.TRAINABLE or parameter.numel == 0:
            continue
        if parameter.kind != Kind.FROZEN and is_derived(name):
            continue
        if parameter.kind != Kind.BUFFER or name not in listed or name.endswith("_extra_state"):
            skipped.append(name)
    return [*skipped, *checkpoint.native.modules.objects]


def _may_be_cut_wrongly(checkpoint: DeepSpeedCheckpoint, degrees: Degrees) -> list[str]:
    """The tensors without a rule, in a model that a job can split without AutoTP."""
    if degrees.tp is not None or for_loader.is_autotp(checkpoint):
        return []
    unknown = tensor_parallel.without_rule(checkpoint)
    has_rules = len(unknown) < len(checkpoint.parameters)
    if not has_rules and "tensor_model_parallel_size" not in checkpoint.native.args:
        return []
    return [name for name in unknown if checkpoint.parameters[name].kind == Kind.TRAINABLE]


def losses(checkpoint: DeepSpeedCheckpoint, positions: list[list[Group]], degrees: Degrees) -> list[Loss]:
    """What a job under stage 1 or 2 would not get back. `positions` are the groups that share each position."""
    found = []
    if skipped := _skipped_weights(checkpoint):
        what = (
            f"{_LOADER} skips frozen weights, extra state, and the buffers of pipelines and experts. "
            f"The job would keep its initial {some(skipped)}."
        )
        found.append(Loss(LossName.FROZEN_WEIGHTS, what, _RESHAPE))
    if keys := sorted({key for groups in positions for key in universal_groups.unrestored_settings(groups)}):
        what = (
            f"{_LOADER} gives every pipeline stage the same list of optimizer groups, and the stages' groups differ "
            f"in {some(keys)}. The job would keep its initial values."
        )
        found.append(Loss(LossName.OPTIMIZER_STATE, what, _RESHAPE))
    if unknown := _may_be_cut_wrongly(checkpoint, degrees):
        what = f"If the job's TP splits {some(unknown)}, {_LOADER} cuts along dimension 0, since no rule is known."
        found.append(Loss(LossName.UNKNOWN_LAYOUT, what, "Give a --rules file, or --tp 1 if the job has no TP."))
    return found


def for_stage_3(checkpoint: DeepSpeedCheckpoint, accepted: frozenset[LossName]) -> tuple[DeepSpeedCheckpoint, bool]:
    """Decides whether stage 3 gets the model file without which it stops. The checkpoint notes why not."""
    if not checkpoint.native.modules.module or checkpoint.native.modules.experts:
        return checkpoint, False
    left_out = "The folder loads under ZeRO stage 1 or 2 only. Stage 3's model file is left out, since that loader"
    if checkpoint.topology.tp > 1 and not for_loader.is_autotp(checkpoint):
        return checkpoint.noting(f"{left_out} cuts tensors only for AutoTP. For stage 3 use --tp 1, or reshape."), False
    if obstacle := universal_groups.stage3_obstacle(checkpoint):
        return checkpoint.noting(f"{left_out} {obstacle}. {_RESHAPE}"), False
    flaw = universal_groups.stage3_flaw(checkpoint)
    if flaw is None:
        return checkpoint, True
    if LossName.OPTIMIZER_STATE in accepted:
        return checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, f"Under stage 3, {_LOADER} {flaw}.")), True
    way_on = f"For stage 3 use reshape, or pass --accept-loss {LossName.OPTIMIZER_STATE.value}."
    return checkpoint.noting(f"{left_out} {flaw}. {way_on}"), False
