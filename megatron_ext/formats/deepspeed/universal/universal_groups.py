"""What DeepSpeed's universal loaders can be given of the optimizer's groups and step counts.

Stages 1 and 2 hand out the groups' settings by position. Stage 3 gives the first group's to all, with one step count.
"""

from __future__ import annotations

from collections.abc import Sequence

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import some
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.parameter import Kind, Scalar
from megatron_ext.formats.deepspeed import steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

ADAM_STATES = ("exp_avg", "exp_avg_sq")
AMSGRAD_STATE = "max_exp_avg_sq"
STAGE_SETTINGS = "param_groups_by_stage"  # ours, in optimizer_state.pt, where the positions do not tell them

# A job sets these as it builds its groups, and nothing saved is needed to know them. The rest a schedule may move.
_SET_BY_THE_JOB = ("weight_decay", "wd_mult", "lr_mult", "initial_lr", "name", "moe")


def shared_settings(groups: Sequence[Group]) -> Settings:
    """The settings on which all the groups agree."""
    settings = [group.settings or {} for group in groups]
    if not settings:
        return {}
    return {key: value for key, value in settings[0].items() if all(key in s and s[key] == value for s in settings)}


def unrestored_settings(groups: Sequence[Group]) -> list[str]:
    """What a job loses if all these groups are given only their shared settings. Step counts go by parameter."""
    shared = shared_settings(groups)
    keys = dict.fromkeys(key for group in groups for key in group.settings or {})
    return [key for key in keys if key not in shared and key not in (*_SET_BY_THE_JOB, "step")]


def by_position(stages: Sequence[Sequence[Group]]) -> list[list[Group]]:
    """The first group of every stage, then the second, and so on."""
    count = max(map(len, stages), default=0)
    return [[stage[position] for stage in stages if position < len(stage)] for position in range(count)]


def counts_in_integers(settings: Settings | None) -> bool:
    """Whether the group is of DeepSpeed's or apex's Adam. torch's keeps its count in a tensor."""
    return "bias_correction" in (settings or {})


def step_counts(checkpoint: DeepSpeedCheckpoint) -> dict[str, Scalar]:
    """By trained parameter, as saved. A count from the group becomes a tensor, the one type that every Adam accepts."""
    if checkpoint.optimizer is None:
        return {}
    counts = {}
    for name, count in steps.optimizer_steps(checkpoint).items():
        parameter = checkpoint.parameters[name]
        if parameter.kind == Kind.TRAINABLE:
            counts[name] = parameter.scalars.get("step", Scalar(count, FLOAT32))
    return counts


def _all_groups(checkpoint: DeepSpeedCheckpoint) -> list[Group]:
    return [group for stage in checkpoint.groups for group in stage]


def _takes_an_integer_step(checkpoint: DeepSpeedCheckpoint) -> bool:
    """For fused and capturable groups the loader makes each sub-group a tensor of its own from an integer."""
    settings = shared_settings(_all_groups(checkpoint))
    return counts_in_integers(settings) or bool(settings.get("fused") or settings.get("capturable"))


def stage3_step(checkpoint: DeepSpeedCheckpoint) -> Scalar:
    """The one object that all sub-groups will count in. They cannot change an integer under each other."""
    step = max(step_counts(checkpoint).values(), key=lambda step: step.value, default=Scalar(0))
    if _takes_an_integer_step(checkpoint):
        return Scalar(int(step.value))
    return step


def _may_have_sub_groups(checkpoint: DeepSpeedCheckpoint) -> bool:
    groups = _all_groups(checkpoint)
    numel = sum(checkpoint.parameters[name].numel for group in groups for name in group.names)
    return len(groups) > 1 or (checkpoint.optimizer is not None and numel > checkpoint.native.zero.sub_group_size)


def stage3_obstacle(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """Why stage 3's loader could not load the folder at all."""
    trained = [parameter for parameter in checkpoint.parameters.values() if parameter.kind == Kind.TRAINABLE]
    if checkpoint.optimizer and any(set(parameter.moments) != set(ADAM_STATES) for parameter in trained):
        return "restores Adam's two moments, and no other optimizer's state"
    return None


def stage3_flaw(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """What stage 3's loader would get wrong without a word."""
    if checkpoint.optimizer is None:
        return None
    flaws = []
    if keys := unrestored_settings(_all_groups(checkpoint)):
        flaws.append(f"cannot give each group its own {some(keys)}")
    if len({step.value for step in step_counts(checkpoint).values()}) > 1:
        flaws.append("gives all groups one step count")
    if stage3_step(checkpoint).dtype is not None and _may_have_sub_groups(checkpoint):
        flaws.append("gives all groups and sub-groups one step tensor, in which torch's Adam then counts too fast")
    return ", and ".join(flaws) or None
