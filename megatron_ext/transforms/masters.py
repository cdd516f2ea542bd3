"""Holds a save's two copies of each weight against each other: the optimizer's master and the model's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter, Replicas
from megatron_ext.core.tensors import CheckedMaster, Merged, Value, merge
from megatron_ext.wording import sentences

Trust = Literal["masters", "weights"]
_MIXED = (
    "Files of two saves are mixed, or weights were changed without their masters. "
    "Restore one save, or choose --trust masters or --trust weights."
)


def mismatch_notes(checkpoint: Checkpoint, names: Sequence[str]) -> list[Note]:
    """What is wrong with these parameters, in which the reader's samples have found two copies to disagree."""
    trained = [name for name in names if MASTER in checkpoint.parameters[name].states]
    frozen = [name for name in names if MASTER not in checkpoint.parameters[name].states]
    notes = []
    if trained:
        notes.append(Note.of("masters-disagree-in-samples", names=trained))
    if frozen:
        notes.append(Note.of("frozen-copies-disagree", names=frozen))
    return notes


def saves_both(checkpoint: Checkpoint) -> bool:
    """Whether each trained weight was saved twice: as the model has it, and as the optimizer's master."""
    optimizer = checkpoint.optimizer
    if optimizer is None or not optimizer.weights_follow_masters:
        return False
    return optimizer.has_masters and optimizer.has_weights


def _rounding(masters: Value, weights: Value, complaint: str) -> Value:
    # Writers move whole shards faster than parts.
    if isinstance(masters, Merged) and isinstance(weights, Merged) and len(masters.shards) == len(weights.shards):
        return merge(
            masters.placement, [CheckedMaster(*pair, complaint) for pair in zip(masters.shards, weights.shards)]
        )
    return {part: CheckedMaster(masters[part], weights[part], complaint) for part in masters}


def _checked_when_read(name: str, parameter: Parameter) -> Parameter:
    """Later stages' copies of a tied master have no weight in the files. They are compared with the first's."""
    disagreement = Note.of("masters-disagree-in-samples", names=[name])
    complaint = f"{sentences.sentence(disagreement)} {_MIXED}"
    first_stage, *later_stages = parameter.states[MASTER].by_stage
    pairs = zip(first_stage, parameter.states[WEIGHT].on_first_stage)
    checked = [_rounding(masters, weights, complaint) for masters, weights in pairs]
    return replace(parameter, states={**parameter.states, MASTER: Replicas([checked, *later_stages])})


def _refuse_known_disagreements(checkpoint: Checkpoint) -> None:
    if notes := mismatch_notes(checkpoint, checkpoint.mismatched):
        raise CheckpointError(f"{' '.join(map(sentences.sentence, notes))} {_MIXED}")
    if checkpoint.optimizer and checkpoint.optimizer.conflict:
        raise CheckpointError(
            f"{sentences.sentence(checkpoint.optimizer.conflict)} Files of two saves are mixed. "
            "Restore one save, or go on with --trust masters."
        )


def reconcile(checkpoint: Checkpoint, trust: Trust | None) -> Checkpoint:
    """Refuses masters that disagree with the weights, unless told which to believe.

    What samples have shown is refused now. Every other value is compared as its master is read.
    """
    if checkpoint.optimizer and checkpoint.optimizer.damage and trust != "weights":
        raise CheckpointError(sentences.sentence(checkpoint.optimizer.damage))
    if trust is None:
        _refuse_known_disagreements(checkpoint)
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
