"""What DeepSpeed's universal loaders can be given of the optimizer's groups and step counts.

Stages 1 and 2 hand out the groups' settings by position: a job's first group gets the first saved entry, on every
pipeline stage. stage3.py has the narrower limits of stage 3.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.parameter import Kind, Scalar
from megatron_ext.formats.deepspeed import steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

ADAM_STATES = ("exp_avg", "exp_avg_sq")
AMSGRAD_STATE = "max_exp_avg_sq"

# Our own key in optimizer_state.pt. It has each pipeline stage's settings, where the positions do not tell them.
STAGE_SETTINGS = "param_groups_by_stage"

# A job sets these as it builds its groups, and nothing saved is needed to know them. The rest a schedule may move.
_SET_BY_THE_JOB = ("weight_decay", "wd_mult", "lr_mult", "initial_lr", "name", "moe")


def all_groups(checkpoint: DeepSpeedCheckpoint) -> list[Group]:
    """The groups of every pipeline stage, in one list."""
    return list(chain.from_iterable(checkpoint.groups))


def by_position(stages: Sequence[Sequence[Group]]) -> list[list[Group]]:
    """The groups that get the same saved entry: the first of every stage, then the second, and so on."""
    positions: list[list[Group]] = []
    for groups in stages:
        for position, group in enumerate(groups):
            if position == len(positions):
                positions.append([])
            positions[position].append(group)
    return positions


def shared_settings(groups: Sequence[Group]) -> Settings:
    """The settings on which all the groups agree."""
    if not groups:
        return {}
    by_group = [group.settings or {} for group in groups]
    shared = {}
    for key, value in by_group[0].items():
        if all(key in settings and settings[key] == value for settings in by_group):
            shared[key] = value
    return shared


def unrestored_settings(groups: Sequence[Group]) -> list[str]:
    """The settings that a job loses if all these groups are given only those that they share."""
    # Step counts go by parameter.
    restored = {*shared_settings(groups), *_SET_BY_THE_JOB, "step"}
    unrestored = []
    for group in groups:
        for key in group.settings or {}:
            if key not in restored and key not in unrestored:
                unrestored.append(key)
    return unrestored


def counts_in_integers(settings: Settings) -> bool:
    """Whether the group is of DeepSpeed's or apex's Adam. torch's keeps its count in a tensor."""
    return "bias_correction" in settings


def step_counts(checkpoint: DeepSpeedCheckpoint) -> dict[str, Scalar]:
    """Each trained parameter's step count, in the type in which it was saved.

    A count that was saved in the group becomes a tensor, the one type that every Adam accepts.
    """
    if checkpoint.optimizer is None:
        return {}
    counts = {}
    for name, count in steps.optimizer_steps(checkpoint).items():
        parameter = checkpoint.parameters[name]
        if parameter.kind == Kind.TRAINABLE:
            counts[name] = parameter.scalars.get("step", Scalar(count, FLOAT32))
    return counts
