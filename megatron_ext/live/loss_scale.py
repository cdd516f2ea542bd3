"""A running job's fp16 loss scale, and the moments whose size depends on it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron_ext.core.optimizer import LossScale
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import moment_scale

_RESTORED_ATTRIBUTES = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def restore(engine: Any, saved: LossScale) -> None:
    """Lets the job's loss scale go on from the saved one, if both are dynamic."""
    if not _goes_on_from(engine, saved):
        return
    scaler = _scaler(engine)
    saved_values = {**saved.history, "cur_scale": saved.value}
    for attribute in _RESTORED_ATTRIBUTES:
        if attribute in saved_values and hasattr(scaler, attribute):
            setattr(scaler, attribute, saved_values[attribute])


def _scaler(engine: Any) -> Any:
    """The object whose attributes hold the loss scale."""
    wrapper = engine.optimizer
    if scaler := getattr(wrapper, "loss_scaler", None):
        return scaler
    return getattr(wrapper, "loss_scale_config", wrapper)


def _goes_on_from(engine: Any, saved: LossScale) -> bool:
    """A dynamic scale goes on from the saved one. A static one, there or here, is the job's to choose."""
    if not saved.dynamic or not engine.fp16_enabled():
        return False
    return all(getattr(owner, "dynamic_loss_scale", True) for owner in (engine.optimizer, _scaler(engine)))


def with_moments_for(engine: Any, source: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Scales the moments to the size of this engine's gradients, which in fp16 at stage 0 depends on its loss scale."""
    optimizer = source.optimizer
    if optimizer is None or engine.optimizer is None:
        return source
    if not _divides_by_unapplied_scale(engine):
        return moment_scale.at_true_size(source)

    job_scale = _scaler(engine).cur_scale
    saved = optimizer.loss_scale
    if saved and (_goes_on_from(engine, saved) or saved.value == job_scale):
        return moment_scale.rescaled(source, moment_scale.has_unscaled_moments(source), unscaled_target=True)

    # The job keeps its own scale. So: to the true size, as under ZeRO, and from there to the job's.
    with_job_scale = replace(optimizer, loss_scale=LossScale(job_scale, dynamic=False))
    at_true_size = replace(moment_scale.at_true_size(source), optimizer=with_job_scale)
    return moment_scale.rescaled(at_true_size, unscaled_source=False, unscaled_target=True)


def _divides_by_unapplied_scale(engine: Any) -> bool:
    import deepspeed

    if not Release.recorded(deepspeed.__version__).since(release.UNSCALED_STAGE_0):
        return False
    return bool(engine.fp16_enabled() and engine.zero_optimization_stage() == 0)
