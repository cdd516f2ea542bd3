"""What becomes of the parameters that are not trained, at another ZeRO stage or release."""

from __future__ import annotations

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Box
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind, Parameter
from megatron_ext.core.tensors import Zeros
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release

_SECOND_MOMENT = "exp_avg_sq"
_SAMPLE_NUMEL = 64


def for_stage_3(checkpoint: DeepSpeedCheckpoint, target_release: Release) -> DeepSpeedCheckpoint:
    """Refuses, or tells of, weights that stage 3 might not restore.

    It has no parameter in `module`, and restores those that are not trained only if they are frozen.
    """
    if frozen := _names_of_kind(checkpoint, Kind.FROZEN):
        checkpoint = _with_frozen_at_stage_3(checkpoint, frozen, target_release)
    if unsure := _names_of_kind(checkpoint, Kind.UNTRAINED):
        checkpoint = checkpoint.noting(Note.of("stage-3-takes-for-buffers", names=unsure))
    return checkpoint


def left_in_buffers(checkpoint: DeepSpeedCheckpoint, zero_stage: int, target_release: Release) -> list[Loss]:
    """The loss if the source may have frozen parameters in its flat buffers, and the target's job would not."""
    source_stage = checkpoint.native.zero_stage
    source_release = checkpoint.native.release
    if checkpoint.native.model:
        return []
    if not _buffers_hold_frozen(source_stage, source_release) or _buffers_hold_frozen(zero_stage, target_release):
        return []
    with_moment = [name for name, parameter in checkpoint.parameters.items() if _SECOND_MOMENT in parameter.states]
    with Reader() as reader:
        idle = [name for name in with_moment if _never_got_a_gradient(checkpoint.parameters[name], reader)]
    if not idle or idle == with_moment:  # if all are idle, the run has taken no step
        return []
    why = Note.of(
        "frozen-weights-in-buffers",
        names=idle,
        source_stage=source_stage,
        source_release=str(source_release),
        target_stage=zero_stage,
        target_release=str(target_release),
    )
    return [Loss(LossName.UNKNOWN_LAYOUT, why)]


def _names_of_kind(checkpoint: DeepSpeedCheckpoint, kind: Kind) -> list[str]:
    return [name for name, parameter in checkpoint.parameters.items() if parameter.kind == kind]


def _with_frozen_at_stage_3(
    checkpoint: DeepSpeedCheckpoint, frozen: list[str], target_release: Release
) -> DeepSpeedCheckpoint:
    source_lists_frozen = (checkpoint.native.zero_stage or 0) >= 2
    if not target_release.since(release.FROZEN_FRAGMENTS):
        raise CheckpointError(
            f"Stage 3 of DeepSpeed {target_release} has no place for frozen weights, so {some(frozen)} would be lost. "
            "Pass --for-deepspeed 0.9.1 or later."
        )
    if source_lists_frozen and (checkpoint.excluded is not None or checkpoint.placeholders):
        raise CheckpointError(
            f"Stage 3 restores all frozen weights or none. This save left its own out, so it cannot hold "
            f"{some(frozen)}. Choose --zero-stage 2, or leave them out too with 'edit --drop'."
        )
    if unfrozen := [name for name in frozen if checkpoint.parameters[name].needs_gradient]:
        return checkpoint.losing(Loss(LossName.FROZEN_WEIGHTS, Note.of("neither-trained-nor-frozen", names=unfrozen)))
    if not source_lists_frozen:
        return checkpoint.noting(Note.of("stage-3-restores-only-frozen", names=frozen))
    return checkpoint


def _buffers_hold_frozen(zero_stage: int | None, deepspeed: Release) -> bool:
    """Old releases kept frozen parameters in the flat buffers if they were given to the optimizer."""
    first_without = (0, 8, 0) if zero_stage == 3 else (0, 6, 1)
    return not deepspeed.since(first_without)


def _never_got_a_gradient(parameter: Parameter, reader: Reader) -> bool:
    """By the second moment, which any gradient leaves above zero. Samples settle it for most parameters."""
    if not parameter.numel:
        return False
    parts = [part for part in parameter.value(_SECOND_MOMENT).values() if part.numel]
    for part in parts:
        zeros = Zeros(part.shape, part.dtype)
        if piecewise.sampled_gap([part, zeros], _SAMPLE_NUMEL, reader).count:
            return False
    for part in parts:
        zeros = Zeros(part.shape, part.dtype)
        if piecewise.gap([part, zeros], piecewise.windows(Box.whole(part.shape)), reader).count:
            return False
    return True
