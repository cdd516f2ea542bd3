"""A schedule-free optimizer trains at one point and is evaluated at another: the average of its iterates."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import Tensor, WeightedSum

_ITERATE = "z"  # the optimizer's name for this state


def _momentum(name: str, settings: Settings) -> float:
    """Adam calls it the first of its betas."""
    momentum = settings["betas"][0] if "betas" in settings else settings.get("momentum")
    if not isinstance(momentum, float) or not 0 < momentum <= 1:
        raise CheckpointError(
            f"{name} was saved in a schedule-free optimizer's train mode, so these are not the weights to evaluate, "
            "and its momentum is not recorded. Save again after optimizer.eval()."
        )
    return momentum


def _averaged(parameter: Parameter, momentum: float) -> Parameter:
    """The weights in training are momentum * average + (1 - momentum) * iterate. This solves for the average."""
    weights = parameter.value(parameter.best)
    iterate = parameter.value(_ITERATE)
    average: dict[str, Tensor] = {}
    for part in weights:
        average[part] = WeightedSum([(1 / momentum, weights[part]), (1 - 1 / momentum, iterate[part])])
    return parameter.with_values({parameter.best: average})


def in_train_mode(checkpoint: Checkpoint) -> dict[str, Settings]:
    """The parameters that were saved at the point of training, with their group's settings."""
    settings_by_name = {}
    for name, settings in checkpoint.settings_by_name().items():
        if settings and settings.get("train_mode") is True:
            settings_by_name[name] = settings
    return settings_by_name


def for_evaluation(checkpoint: Checkpoint) -> Checkpoint:
    """With the weights that optimizer.eval() would give. Replicas must have been resolved, with their moments."""
    parameters = dict(checkpoint.parameters)
    for name, settings in in_train_mode(checkpoint).items():
        if _ITERATE in parameters[name].states:  # it appears with the first step
            parameters[name] = _averaged(parameters[name], _momentum(name, settings))
    return replace(checkpoint, parameters=parameters).noting(Note.of("schedule-free-averaged"))
