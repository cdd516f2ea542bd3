"""Holds a checkpoint against itself: weights against masters, replicas against each other, and step against step."""

from __future__ import annotations

import numpy as np

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import can_be_nan
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter
from megatron_ext.core.problems import Fault, FaultKind
from megatron_ext.core.tensors import Cast, Tensor, cast
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.scan import ReportProgress, Scan
from megatron_ext.formats import registry
from megatron_ext.trainers.wrappers import trainer_folder
from megatron_ext.transforms import masters, replicas, tensor_parallel
from megatron_ext.wording.drifts import Drifts


def _saved_numbers(parameter: Parameter, state: str) -> list[Tensor]:
    """Every part of every copy of a state, if its values can be NaN."""
    if parameter.packed:
        return []
    tensors = []
    for value in parameter.states[state]:
        for tensor in value.values():
            is_rounded_master = state == WEIGHT and isinstance(tensor, Cast)
            if can_be_nan(tensor.dtype) and not is_rounded_master:
                tensors.append(tensor)
    return tensors


def _count_not_finite(parameter: Parameter, state: str, reader: Reader) -> int:
    count = 0
    for tensor in _saved_numbers(parameter, state):
        for values in piecewise.window_values(tensor, reader):
            if parameter.kind == Kind.BUFFER:  # it may well be infinite: attention masks are
                count += int(np.count_nonzero(np.isnan(values)))
            else:
                count += int(np.count_nonzero(~np.isfinite(values)))
    return count


def _gap_to_masters(parameter: Parameter, reader: Reader) -> piecewise.Gap:
    """How far the saved weights are from their rounded masters."""
    gap = piecewise.Gap()
    if MASTER not in parameter.states:
        return gap
    for master_parts, weight_parts in zip(parameter.states[MASTER], parameter.states[WEIGHT].on_first_stage):
        for part, weight in weight_parts.items():
            is_saved_once = isinstance(weight, Cast) or weight is master_parts[part]
            if not is_saved_once:
                rounded_master = cast(master_parts[part], weight.dtype)
                gap.include(piecewise.whole_gap([rounded_master, weight], reader))
    return gap


def _faults_of_parameter(name: str, checkpoint: Checkpoint, reader: Reader) -> list[Fault]:
    parameter = checkpoint.parameters[name]
    faults = []
    for state in parameter.states:
        if count := _count_not_finite(parameter, state, reader):
            why = Note.of("values-not-finite", name=name, state=state, count=count)
            faults.append(Fault(FaultKind.NOT_FINITE, name, why))
    may_differ = checkpoint.optimizer is not None and not checkpoint.optimizer.weights_follow_masters
    if not may_differ and (gap := _gap_to_masters(parameter, reader)).count:
        why = Note.of("masters-disagree-in-full", name=name, count=gap.count, largest_gap=gap.largest)
        faults.append(Fault(FaultKind.MISMATCH, name, why))
    if drift := replicas.drift(name, parameter, reader, whole=True):
        why = Note.of("replicas-of-one-differ", drifts=Drifts([drift]))
        faults.append(Fault(FaultKind.DRIFT, name, why))
    return faults


def faults_in_values(checkpoint: Checkpoint, scan: Scan, progress: ReportProgress | None) -> list[Fault]:
    """Reads every value as part of `scan`, for those that are not finite or that disagree with a copy."""

    def examine(name: str, reader: Reader) -> list[Fault]:
        return _faults_of_parameter(name, checkpoint, reader)

    nbytes_by_name = {}
    for name, parameter in checkpoint.parameters.items():
        nbytes_by_name[name] = sum(parameter.numel * parameter.dtype(state).itemsize for state in parameter.states)
    faults = []
    for faults_of_parameter in scan.each(examine, nbytes_by_name, progress):
        faults += faults_of_parameter
    return faults


def faults_in_index(checkpoint: Checkpoint) -> list[Fault]:
    """What shows without reading the tensors: files of two saves, and what the reader's samples have found."""
    faults = list(registry.format_of(checkpoint).faults(checkpoint))
    if disagreement := trainer_folder.disagreement(checkpoint):
        faults.append(Fault(FaultKind.STRUCTURE, str(checkpoint.location.save), disagreement))
    for name in checkpoint.mismatched:
        if MASTER not in checkpoint.parameters[name].states:  # masters are compared in full, with the other values
            (why,) = masters.mismatch_notes(checkpoint, [name])
            faults.append(Fault(FaultKind.MISMATCH, name, why))
    return faults


def _unchecked_in_run(checkpoint: Checkpoint) -> list[Note]:
    notes = []
    if checkpoint.optimizer is None:
        notes.append(Note.of("only-weights-saved"))
    without_master = [name for name, parameter in checkpoint.parameters.items() if MASTER not in parameter.states]
    if not masters.saves_both(checkpoint):
        notes.append(Note.of("unchecked-weights"))
    elif without_master:
        notes.append(Note.of("unchecked-without-master", names=without_master))
    if checkpoint.optimizer:
        notes.append(Note.of("unchecked-moments"))
    return notes


def unchecked(checkpoint: Checkpoint) -> list[Note]:
    """What nothing in this save can be held against."""
    notes = []
    if checkpoint.topology.tp > 1 and (without_rule := tensor_parallel.without_rule(checkpoint)):
        notes.append(Note.of("unchecked-replicas", count=len(without_rule)))
    if checkpoint.is_run:
        notes += _unchecked_in_run(checkpoint)
    return notes + registry.format_of(checkpoint).unchecked(checkpoint)
