"""Holds a save's two copies of each weight against each other: the optimizer's master and the model's own."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter, Replicas
from megatron_ext.core.tensors import Merged, Rounding, Value, merge
from megatron_ext.wording import sentences

Trust = Literal["masters", "weights"]
_MIXED = (
    "Files of two saves are mixed, or weights were changed without their masters. "
    "Restore one save, or choose --trust masters or --trust weights."
)


def _disagree(names: list[str]) -> str:
    return f"The masters of {some(names)} disagree with the 16-bit weights."


def mismatch_text(checkpoint: Checkpoint) -> str:
    """What reading found, from samples."""
    trained = [name for name in checkpoint.mismatched if MASTER in checkpoint.parameters[name].states]
    frozen = [name for name in checkpoint.mismatched if name not in trained]
    sentences = [_disagree(trained)] if trained else []
    if frozen:
        sentences.append(f"The frozen {some(frozen)} in 'module' disagrees with its copy in 'frozen_param_fragments'.")
    return " ".join(sentences)


def saves_both(checkpoint: Checkpoint) -> bool:
    """Whether each trained weight was saved twice: as the model has it, and as the optimizer's master."""
    optimizer = checkpoint.optimizer
    return optimizer is not None and optimizer.has_masters and optimizer.has_weights


def _rounding(masters: Value, weights: Value, complaint: str) -> Value:
    if isinstance(masters, Merged) and isinstance(weights, Merged):  # writers move whole shards faster than parts
        return merge(masters.placement, [Rounding(*pair, complaint) for pair in zip(masters.shards, weights.shards)])
    return {part: Rounding(masters[part], weights[part], complaint) for part in masters}


def _checked_when_read(name: str, parameter: Parameter) -> Parameter:
    """Later stages' copies of a tied master have no weight in the files. They are compared with the first's."""
    complaint = f"{_disagree([name])} {_MIXED}"
    first, *later = parameter.states[MASTER].by_stage
    checked = [
        _rounding(masters, weights, complaint)
        for masters, weights in zip(first, parameter.states[WEIGHT].on_first_stage)
    ]
    return replace(parameter, states={**parameter.states, MASTER: Replicas([checked, *later])})


def reconcile(checkpoint: Checkpoint, trust: Trust | None) -> Checkpoint:
    """Refuses masters that disagree with the weights, unless told which to believe.

    What samples have shown is refused now. Every other value is compared as its master is read.
    """
    if trust is None and checkpoint.mismatched:
        raise CheckpointError(f"{mismatch_text(checkpoint)} {_MIXED}")
    if trust is None and checkpoint.optimizer and (disagreement := checkpoint.optimizer.conflict):
        raise CheckpointError(
            f"{sentences.sentence(disagreement)} Files of two saves are mixed. "
            "Restore one save, or go on with --trust masters."
        )
    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if MASTER not in parameter.states:
            continue
        if trust == "masters":
            parameters[name] = parameter.derived(WEIGHT, MASTER, parameter.dtype(WEIGHT))
        elif trust == "weights":
            parameters[name] = parameter.derived(MASTER, WEIGHT, parameter.dtype(MASTER))
        elif saves_both(checkpoint):
            parameters[name] = _checked_when_read(name, parameter)
    return replace(checkpoint, parameters=parameters, mismatched=())
