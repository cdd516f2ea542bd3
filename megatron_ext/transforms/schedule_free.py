"""A schedule-free optimizer trains at one point and is evaluated at another: the average of its iterates."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import WeightedSum

_ITERATE = "z"


def _averaged(name: str, parameter: Parameter, settings: Settings) -> Parameter:
    """The weights in training are beta * average + (1 - beta) * iterate."""
    beta = settings["betas"][0] if "betas" in settings else settings.get("momentum")
    if not isinstance(beta, float) or not 0 < beta <= 1:
        raise CheckpointError(
            f"{name} was saved in a schedule-free optimizer's train mode, so these are not the weights to evaluate, "
            "and its momentum is not recorded. Save again after optimizer.eval()."
        )
    weights, iterate = parameter.value(parameter.best), parameter.value(_ITERATE)
    average = {part: WeightedSum([(1 / beta, weights[part]), (1 - 1 / beta, iterate[part])]) for part in weights}
    return parameter.with_values({parameter.best: average})


def in_train_mode(checkpoint: Checkpoint) -> dict[str, Settings]:
    """The parameters that were saved at the point of training, with their group's settings."""
    found = {name: settings or {} for name, settings in checkpoint.settings_by_name().items()}
    return {name: settings for name, settings in found.items() if settings.get("train_mode") is True}


def for_evaluation(checkpoint: Checkpoint) -> Checkpoint:
    """With the weights that optimizer.eval() would give. Replicas must have been resolved, with their moments."""
    parameters = dict(checkpoint.parameters)
    for name, settings in in_train_mode(checkpoint).items():
        if _ITERATE in parameters[name].states:  # it appears with the first step
            parameters[name] = _averaged(name, parameters[name], settings)
    note = "The schedule-free optimizer was in train mode. The result holds its average, as optimizer.eval() gives it."
    return replace(checkpoint, parameters=parameters).noting(note)
