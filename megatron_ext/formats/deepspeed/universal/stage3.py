"""The limits of ZeRO stage 3's universal loader. It gives the first group's settings to all, with one step count."""

from __future__ import annotations

from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind, Scalar
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.universal import optimizer_groups
from megatron_ext.formats.deepspeed.universal.optimizer_groups import ADAM_STATES, all_groups, step_counts


def shared_step(checkpoint: DeepSpeedCheckpoint) -> Scalar:
    """The one object that all sub-groups will count in.

    It is an integer where it can be, since they cannot change an integer under each other.
    """
    counts = step_counts(checkpoint).values()
    highest = max(counts, key=lambda count: count.value, default=Scalar(0))
    if _takes_an_integer_step(checkpoint):
        return Scalar(int(highest.value))
    return highest


def _takes_an_integer_step(checkpoint: DeepSpeedCheckpoint) -> bool:
    settings = optimizer_groups.shared_settings(all_groups(checkpoint))
    if optimizer_groups.counts_in_integers(settings):
        return True
    # For these the loader makes each sub-group a tensor of its own from an integer.
    return bool(settings.get("fused") or settings.get("capturable"))


def can_load_moments(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the optimizer's state, if there is any, is Adam's two moments. The loader knows no other."""
    if checkpoint.optimizer is None:
        return True
    for parameter in checkpoint.parameters.values():
        if parameter.kind == Kind.TRAINABLE and set(parameter.moments) != set(ADAM_STATES):
            return False
    return True


def silent_flaws(checkpoint: DeepSpeedCheckpoint) -> Note | None:
    """All that the loader would get wrong without a word. It serves as a note, or as the reason for a loss."""
    if checkpoint.optimizer is None:
        return None
    settings = optimizer_groups.unrestored_settings(all_groups(checkpoint))
    counts_differ = len({count.value for count in step_counts(checkpoint).values()}) > 1
    shares_step_tensor = shared_step(checkpoint).dtype is not None and _may_have_sub_groups(checkpoint)

    if settings and counts_differ and shares_step_tensor:
        return Note.of("universal-stage-3-settings-counts-tensor", settings=settings)
    if settings and counts_differ:
        return Note.of("universal-stage-3-settings-counts", settings=settings)
    if settings and shares_step_tensor:
        return Note.of("universal-stage-3-settings-tensor", settings=settings)
    if settings:
        return Note.of("universal-stage-3-settings", settings=settings)
    if counts_differ and shares_step_tensor:
        return Note.of("universal-stage-3-counts-tensor")
    if counts_differ:
        return Note.of("universal-stage-3-counts")
    if shares_step_tensor:
        return Note.of("universal-stage-3-tensor")
    return None


def _may_have_sub_groups(checkpoint: DeepSpeedCheckpoint) -> bool:
    groups = all_groups(checkpoint)
    if len(groups) != 1:
        return len(groups) > 1
    numel = sum(checkpoint.parameters[name].numel for name in groups[0].names)
    return numel > checkpoint.native.zero.sub_group_size
