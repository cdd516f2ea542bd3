"""Fills in the optimizer's settings and step count, which an elastic save leaves out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.parameter import Scalar
from megatron_ext.formats.deepspeed import release, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.megatron.model import NEOX
from megatron_ext.transforms import group_settings


def with_settings(checkpoint: DeepSpeedCheckpoint, given: Sequence[Settings] | None) -> DeepSpeedCheckpoint:
    """Fills in what an elastic save leaves out: the groups' settings, and often the step.

    `given` has the user's settings for each group, which go on top.
    """
    if not checkpoint.optimizer:
        return checkpoint
    saved_settings = checkpoint.settings_by_name()
    uncounted = {
        name for name, settings in saved_settings.items() if steps.count_was_not_saved(checkpoint, name, settings)
    }
    step = max(steps.optimizer_steps(checkpoint).values(), default=0)

    checkpoint = _with_group_settings(checkpoint, given, step)
    if uncounted:
        checkpoint = _with_step(checkpoint, uncounted, step)
        checkpoint = checkpoint.noting(Note.of("step-count-assumed", step=step))
    if lacks_settings(checkpoint):
        return checkpoint.noting(Note.of("group-settings-not-saved"))
    if given is None and None in saved_settings.values():
        return checkpoint.noting(Note.of("group-settings-rebuilt"))
    return checkpoint


def lacks_settings(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the settings of any group are unknown."""
    return any(group.settings is None for group in all_groups(checkpoint))


def all_groups(checkpoint: DeepSpeedCheckpoint) -> list[Group]:
    """The optimizer's groups on every pipeline stage."""
    return [group for groups in checkpoint.groups for group in groups]


def _with_group_settings(
    checkpoint: DeepSpeedCheckpoint, given: Sequence[Settings] | None, step: int
) -> DeepSpeedCheckpoint:
    if given is not None:
        group_settings.check_count(checkpoint, given)

    groups_by_stage = []
    for groups in checkpoint.groups:
        completed = []
        for index, group in enumerate(groups):
            settings = group.settings or _rebuilt_from_args(checkpoint, group, step)
            if given is not None:
                settings = group_settings.merged(settings, given[index], index)
                if group.settings is None and "bias_correction" in settings:  # FusedAdam's, which has a count too
                    settings["step"] = step
            completed.append(replace(group, settings=settings))
        groups_by_stage.append(completed)
    return replace(checkpoint, groups=groups_by_stage)


def _with_step(checkpoint: DeepSpeedCheckpoint, names: set[str], step: int) -> DeepSpeedCheckpoint:
    """Gives these parameters a count as torch's Adam keeps it, unless their group has one."""
    counted_by_group: set[str] = set()
    for group in all_groups(checkpoint):
        if group.settings and "step" in group.settings:
            counted_by_group.update(group.names)
    parameters = dict(checkpoint.parameters)
    for name in names - counted_by_group:
        scalars = {**parameters[name].scalars, "step": Scalar(step, FLOAT32)}
        parameters[name] = replace(parameters[name], scalars=scalars)
    return replace(checkpoint, parameters=parameters)


def _rebuilt_from_args(checkpoint: DeepSpeedCheckpoint, group: Group, step: int) -> Settings | None:
    """A group of apex's FusedAdam as Megatron set it up, for the releases that did not save it."""
    model = checkpoint.native.model
    if not model or model.trainer == NEOX or checkpoint.native.release.since(release.RIGID_STATE):
        return None
    args = checkpoint.native.args
    if args.get("optimizer") != "adam" or args.get("cpu_optimizer"):
        return None
    try:
        is_decayed = any(checkpoint.parameters[name].ndim > 1 for name in group.names)
        return {
            "lr": _annealed_rate(checkpoint.native.run["lr_scheduler"], args.get("lr_decay_tokens")),
            "bias_correction": True,
            "betas": (args["adam_beta1"], args["adam_beta2"]),
            "eps": args["adam_eps"],
            "weight_decay": args["weight_decay"] if is_decayed else 0.0,
            "step": step,
        }
    except (KeyError, TypeError, ZeroDivisionError):  # other arguments, or another scheduler, than we know
        return None


def _annealed_rate(scheduler: dict[str, Any], decay_tokens: int | None) -> float:
    """The learning rate that Megatron's AnnealingLR had set for the next step."""
    max_rate = scheduler["max_lr"]
    min_rate = scheduler["min_lr"]
    position = scheduler["num_steps"]
    warmup_end = scheduler["warmup_steps"]
    if warmup_end > 0 and position <= warmup_end:
        return float(max_rate * position / warmup_end)
    if scheduler["decay_style"] == "constant":
        return float(max_rate)

    decay_end = scheduler["decay_steps"]
    if decay_tokens:  # the decay then goes by tokens
        position = scheduler["num_tokens"]
        warmup_end = scheduler["warmup_tokens"]
        decay_end = decay_tokens
    if position > decay_end:
        return float(min_rate)
    progress = (position - warmup_end) / (decay_end - warmup_end)
    share_left_by_style = {"linear": 1 - progress, "cosine": 0.5 * (math.cos(math.pi * progress) + 1)}
    return float(min_rate + share_left_by_style[scheduler["decay_style"]] * (max_rate - min_rate))
