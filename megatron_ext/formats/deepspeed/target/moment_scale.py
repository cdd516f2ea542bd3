"""Moments of fp16 runs at stage 0, where DeepSpeed divides gradients by a loss scale that it never applied.

From 0.18.3 such a run keeps first moments too small by the scale, and second moments by its square. Adam's updates
hardly notice, until the moments meet gradients of the true size.
"""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.dtypes import FLOAT16
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import Tensor, WeightedSum, Zeros
from megatron_ext.formats.deepspeed import release, steps
from megatron_ext.formats.deepspeed.layout import NATIVE, DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release

# The power of the gradient that each state averages.
_POWERS = {"exp_avg": 1, "exp_avg_sq": 2, "max_exp_avg_sq": 2, "exp_inf": 1, "sum": 2, "momentum_buffer": 1}
_POWERS |= {"state1": 1, "state2": 2, "z": 0}  # bitsandbytes' two moments, and a schedule-free optimizer's iterate
_NEGLIGIBLE_SHARE = 0.01  # of a moment, from gradients under another scale


def is_unscaled(checkpoint: DeepSpeedCheckpoint, zero_stage: int | None, target_release: Release) -> bool:
    """Whether a job with this model, at this stage of this release, sees gradients divided by the loss scale."""
    return checkpoint.dtype == FLOAT16 and zero_stage == 0 and target_release.since(release.UNSCALED_STAGE_0)


def has_unscaled_moments(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether a checkpoint, which must still have its own stage and release, was saved by such a job."""
    native = checkpoint.native
    return checkpoint.format == NATIVE and is_unscaled(checkpoint, native.zero_stage, native.release)


def at_true_size(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """With the moments that any other job would have. It must still have its own stage and release."""
    return rescaled(checkpoint, has_unscaled_moments(checkpoint), unscaled_target=False)


def rescaled(checkpoint: DeepSpeedCheckpoint, unscaled_source: bool, unscaled_target: bool) -> DeepSpeedCheckpoint:
    """Gives the moments the size of the gradients that the target job will see. Replicas must have been resolved."""
    scale = checkpoint.optimizer.loss_scale if checkpoint.optimizer else None
    if unscaled_source == unscaled_target or scale is None:
        return checkpoint
    if all(_has_zero_moments(parameter) for parameter in checkpoint.parameters.values()):
        return checkpoint
    if unscaled_source and checkpoint.native.release.guessed and scale.value != 1:
        return checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, Note.of("moment-scale-release-unknown")))
    if why := _why_inexact(checkpoint, scale, unscaled_source):
        checkpoint = checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, why))
    if scale.value == 1:
        return checkpoint

    if unscaled_source:
        factor = float(scale.value)
        note = Note.of("moments-scaled-up", factor=factor)
    else:
        factor = 1 / float(scale.value)
        note = Note.of("moments-scaled-down", factor=factor)
    parameters = {name: _multiplied(parameter, factor) for name, parameter in checkpoint.parameters.items()}
    return replace(checkpoint, parameters=parameters).noting(note)


def _has_zero_moments(parameter: Parameter) -> bool:
    """Whether they are known to be zero without reading them, as after a reset."""
    parts: list[Tensor] = []
    for state in parameter.moments:
        parts.extend(parameter.value(state).values())
    return all(isinstance(part, Zeros) for part in parts)


def _multiplied(parameter: Parameter, factor: float) -> Parameter:
    """With the moments that gradients of `factor` times the size would have left."""
    values = {}
    for state in parameter.moments:
        multiplier = factor ** _POWERS.get(state, 0)
        values[state] = {part: WeightedSum([(multiplier, tensor)]) for part, tensor in parameter.value(state).items()}
    return parameter.with_values(values)


def _why_inexact(checkpoint: DeepSpeedCheckpoint, scale: LossScale, unscaled_source: bool) -> Note | None:
    """Why a factor cannot turn the moments into the target's, if it cannot."""
    states: set[str] = set()
    for parameter in checkpoint.parameters.values():
        states.update(parameter.moments)
    if unknown := sorted(states - set(_POWERS)):
        return Note.of("moment-scale-unknown-states", states=unknown)
    for settings in checkpoint.settings_by_name().values():
        if settings and settings.get("weight_decay") and settings.get("decoupled_weight_decay") is False:
            return Note.of("moment-scale-with-weight-decay")
    if unscaled_source and _changed_lately(checkpoint, scale):
        return Note.of("moment-scale-changed-lately")
    return None


def _changed_lately(checkpoint: DeepSpeedCheckpoint, scale: LossScale) -> bool:
    """Whether gradients from before the last change of scale still weigh in the moments."""
    updates = _updates_at_this_scale(scale)
    if updates is None:
        return False
    counts = steps.optimizer_steps(checkpoint)
    if counts and updates >= max(counts.values()):  # it changed before the first update
        return False
    slowest_decay = max(_slowest_decay(settings or {}) for settings in checkpoint.settings_by_name().values())
    scale_factor = scale.history.get("scale_factor", 2.0)
    older_share = slowest_decay**updates * scale_factor**2
    return bool(older_share > _NEGLIGIBLE_SHARE)


def _slowest_decay(settings: Settings) -> float:
    """The largest share of a moment that one update keeps."""
    decays: list[float] = settings.get("betas") or [settings.get("momentum", 1.0)]
    return max(decays)


def _updates_at_this_scale(scale: LossScale) -> int | None:
    """How many updates were made since the scale last changed. None if it never has."""
    if not scale.dynamic:
        return None
    last_overflow = scale.history.get("last_overflow_iter", -1)
    window = scale.history.get("scale_window", 1000)
    since_overflow = int(scale.history.get("cur_iter", 0) - 1 - last_overflow)
    if since_overflow > window:  # it has risen after each window since
        return int((since_overflow - 1) % window)
    if last_overflow >= 0:
        return since_overflow
    return None
