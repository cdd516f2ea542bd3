"""Carrying an optimizer's state over, or leaving it behind."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint, NativeT
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.parameter import Parameter
from megatron_ext.wording import sentences

# These states are no averages of gradients but earlier values of the weight, and an optimizer starts them at it:
# the iterate of a schedule-free optimizer, and the starting point of Prodigy, D-Adaptation and MADGRAD.
WEIGHT_LIKE_STATES = ("z", "p0", "x0")


def carried_over(
    checkpoint: Checkpoint[NativeT], keeps_entries: bool = False, minds_order: bool = True
) -> Checkpoint[NativeT]:
    """For a job that keeps the optimizer's state: refuses what cannot be carried over, and records what would be lost.

    `keeps_entries`: the target numbers its entries as the source does, so it does not matter whose they are.
    Without `minds_order`, the caller finds out itself whether an order that was only assumed matters.
    """
    if checkpoint.unusable_optimizer:
        return checkpoint.losing(checkpoint.unusable_optimizer)
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return checkpoint
    if optimizer.obstacle and not keeps_entries:
        raise CheckpointError(sentences.sentence(optimizer.obstacle))
    if optimizer.assumed_order and minds_order and not keeps_entries:
        checkpoint = checkpoint.losing(optimizer.assumed_order)
    return checkpoint.losing(*optimizer.losses)


def cut_anew(checkpoint: Checkpoint[NativeT]) -> Checkpoint[NativeT]:
    """For a target that gets each parameter's state, and not a copy of each rank's: records what that loses."""
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return checkpoint
    if optimizer.obstacle:
        raise CheckpointError(sentences.sentence(optimizer.obstacle))
    if not optimizer.incomplete:
        return checkpoint.losing(*optimizer.losses_if_cut)

    # An optimizer starts an entry afresh only if it is empty, so the counts go with the moments.
    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if not parameter.moments:
            parameters[name] = replace(parameter, scalars={})
    return replace(checkpoint, parameters=parameters).losing(*optimizer.losses_if_cut)


def values_alone(parameter: Parameter) -> Parameter:
    """With only its weight and its master."""
    states = dict(parameter.states)
    for state in parameter.moments:
        del states[state]
    return replace(parameter, states=states)


def without_moments(checkpoint: Checkpoint[NativeT]) -> Checkpoint[NativeT]:
    """For a job that wants only the model: each parameter keeps its weight and its master."""
    parameters = {name: values_alone(parameter) for name, parameter in checkpoint.parameters.items()}
    return replace(checkpoint, parameters=parameters)
