"""Moments of fp16 runs at stage 0, where DeepSpeed divides gradients by a loss scale that it never applied.

From 0.18.3 such a run keeps first moments too small by the scale, and second moments by its square. Adam's updates
hardly notice, until the moments meet gradients of the true size.
"""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.dtypes import FLOAT16
from megatron_ext.core.errors import some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import LossScale
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import WeightedSum, Zeros
from megatron_ext.formats.deepspeed import release, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release

# The power of the gradient that each state averages.
_POWERS = {"exp_avg": 1, "exp_avg_sq": 2, "max_exp_avg_sq": 2, "exp_inf": 1, "sum": 2, "momentum_buffer": 1}
_NEGLIGIBLE_SHARE = 0.01  # of a moment, from gradients under another scale


def is_unscaled(checkpoint: DeepSpeedCheckpoint, zero_stage: int | None, writer: Release) -> bool:
    """Whether a job with this model, at this stage of this release, sees gradients divided by the loss scale."""
    return checkpoint.dtype == FLOAT16 and zero_stage == 0 and writer.since(release.UNSCALED_STAGE_0)


def _updates_at_this_scale(scale: LossScale) -> int | None:
    """How many updates were made since the scale last changed. None if it never has."""
    if not scale.dynamic:
        return None
    last_overflow = scale.history.get("last_overflow_iter", -1)
    window = scale.history.get("scale_window", 1000)
    updates = int(scale.history.get("cur_iter", 0) - 1 - last_overflow)
    if updates > window:
        return int((updates - 1) % window)
    return updates if last_overflow >= 0 else None


def _changed_lately(checkpoint: DeepSpeedCheckpoint, scale: LossScale) -> bool:
    """Whether gradients from before the last change of scale still weigh in the moments."""
    updates = _updates_at_this_scale(scale)
    if updates is None or updates >= max(steps.optimizer_steps(checkpoint).values(), default=updates + 1):
        return False
    decays = []
    for settings in checkpoint.settings_by_name().values():
        settings = settings or {}
        decays.append(max(settings.get("betas") or [settings.get("momentum", 1.0)]))
    return bool(max(decays) ** updates * scale.history.get("scale_factor", 2.0) ** 2 > _NEGLIGIBLE_SHARE)


def _why_inexact(checkpoint: DeepSpeedCheckpoint, scale: LossScale, from_unscaled: bool) -> str | None:
    states = {state for parameter in checkpoint.parameters.values() for state in parameter.moments}
    if unknown := sorted(states - set(_POWERS)):
        return f"we do not know how {some(unknown)} follows the gradient"
    for settings in checkpoint.settings_by_name().values():
        if settings and settings.get("weight_decay") and settings.get("decoupled_weight_decay") is False:
            return "weight decay is mixed into them"
    if from_unscaled and _changed_lately(checkpoint, scale):
        return "the scale changed lately, so they mix gradients of two scales"
    return None


def _are_zero(parameter: Parameter) -> bool:
    return all(isinstance(part, Zeros) for state in parameter.moments for part in parameter.value(state).values())


def _multiplied(parameter: Parameter, factor: float) -> Parameter:
    values = {}
    for state in parameter.moments:
        weight = factor ** _POWERS.get(state, 0)
        values[state] = {part: WeightedSum([(weight, tensor)]) for part, tensor in parameter.value(state).items()}
    return parameter.with_values(values)


def rescaled(checkpoint: DeepSpeedCheckpoint, unscaled_target: bool) -> DeepSpeedCheckpoint:
    """Gives the moments the size of the gradients that the target job will see. Replicas must have been resolved.

    The checkpoint must still have its own stage and release.
    """
    from_unscaled = checkpoint.format == "native" and is_unscaled(
        checkpoint, checkpoint.native.zero_stage, checkpoint.native.release
    )
    scale = checkpoint.optimizer.loss_scale if checkpoint.optimizer else None
    if from_unscaled == unscaled_target or scale is None:
        return checkpoint
    if all(_are_zero(parameter) for parameter in checkpoint.parameters.values()):
        return checkpoint
    cause = "At stage 0 in fp16, DeepSpeed from 0.18.3 divides gradients by a loss scale that it never applied."
    if from_unscaled and checkpoint.native.release.guessed and scale.value != 1:
        what = f"{cause} This save does not record its release. Its moments would stay as they are, as is right before."
        return checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, what, "Keep the ZeRO stage and release."))
    if reason := _why_inexact(checkpoint, scale, from_unscaled):
        checkpoint = checkpoint.losing(
            Loss(
                LossName.OPTIMIZER_STATE,
                f"{cause} The moments cannot be brought to the target's size exactly: {reason}.",
                "Keep the ZeRO stage and release, or start them afresh with 'edit --reset-moments'.",
            )
        )
    if scale.value == 1:
        return checkpoint
    factor = float(scale.value) if from_unscaled else 1 / float(scale.value)
    parameters = {name: _multiplied(parameter, factor) for name, parameter in checkpoint.parameters.items()}
    note = f"{cause} The moments are rescaled by {factor:g} and its square, to fit the target's gradients."
    if unscaled_target:
        note += " That release also clips, and adds Adam's epsilon, at that size: --zero-stage 1 avoids that."
    return replace(checkpoint, parameters=parameters).noting(note)
