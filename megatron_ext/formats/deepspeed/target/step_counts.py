"""Puts Adam's step where the target release's FusedAdam looks for it.

Up to 0.6.4 that is the group, and later each entry of the state. apex always looks in the group.
"""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Parameter, Scalar
from megatron_ext.formats.deepspeed import release, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release


def for_release(checkpoint: DeepSpeedCheckpoint, target_release: Release) -> DeepSpeedCheckpoint:
    """The checkpoint with its counts where that release keeps them. It must still have its own release."""
    if not target_release.since(release.STEP_IN_STATE):
        return _counted_in_groups(checkpoint, target_release)
    if target_release == checkpoint.native.release:
        return checkpoint
    return _counted_in_entries(checkpoint)


def _counted_in_entries(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    parameters = dict(checkpoint.parameters)
    for name, count in steps.optimizer_steps(checkpoint).items():
        if "step" not in parameters[name].scalars:
            parameters[name] = _with_count(parameters[name], count)
    return replace(checkpoint, parameters=parameters)


def _counted_in_groups(checkpoint: DeepSpeedCheckpoint, target_release: Release) -> DeepSpeedCheckpoint:
    counts = steps.optimizer_steps(checkpoint)
    settings = checkpoint.settings_by_name()
    source_counts_in_entries = checkpoint.native.release.since(release.STEP_IN_STATE)

    parameters = dict(checkpoint.parameters)
    drops_a_count = False
    for name, count in counts.items():
        parameter = parameters[name]
        if settings[name] is None and parameter.scalars.get("step") == Scalar(count, FLOAT32):
            parameters[name] = _without_count(parameter)  # an elastic save has no groups to put it in
            drops_a_count = True
        elif source_counts_in_entries and "step" in parameter.scalars:
            parameters[name] = _with_count(parameter, count)
    checkpoint = replace(checkpoint, parameters=parameters)

    if source_counts_in_entries:  # the count in its groups is stale
        groups_by_stage = []
        for groups in checkpoint.groups:
            groups_by_stage.append([_group_with_count(group, counts) for group in groups])
        checkpoint = replace(checkpoint, groups=groups_by_stage)

    if not drops_a_count:
        return checkpoint
    if source_counts_in_entries:
        why = Note.of("step-count-dropped", target_release=str(target_release))
        return checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, why))
    return checkpoint.noting(Note.of("step-count-has-no-place", target_release=str(target_release)))


def _with_count(parameter: Parameter, count: int) -> Parameter:
    return replace(parameter, scalars={**parameter.scalars, "step": Scalar(count)})


def _without_count(parameter: Parameter) -> Parameter:
    scalars = dict(parameter.scalars)
    del scalars["step"]
    return replace(parameter, scalars=scalars)


def _group_with_count(group: Group, counts: dict[str, int]) -> Group:
    """With the count of its first parameter, if the group keeps one."""
    if group.settings is None or "step" not in group.settings:
        return group
    if not group.names or group.names[0] not in counts:
        return group
    return replace(group, settings={**group.settings, "step": counts[group.names[0]]})
