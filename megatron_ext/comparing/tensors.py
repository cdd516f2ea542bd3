"""Compares the tensors of two checkpoints, state by state and copy by copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron_ext.comparing import padding
from megatron_ext.comparing.findings import Findings, Pair, TensorGap, side_by_side, side_name
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.differences import Difference, DifferenceKind
from megatron_ext.core.dtypes import DType, epsilon, exact_common_type, is_float
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter, Replicas, cast_value
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Reduced, Tensor, Value, Zeros, cast, shard, with_rows
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.scan import ReportProgress, Scan
from megatron_ext.formats.comparable import Comparable
from megatron_ext.formats.description import finite_number
from megatron_ext.transforms import replicas, vocabulary


class _States(NamedTuple):
    """A state in A, and the state in B that must equal it."""

    a: str
    b: str


class _Part(NamedTuple):
    """One part of one copy, such as the keys of a fused QKV weight, as each side has it."""

    a: Tensor
    b: Tensor


def _copies(checkpoint: Checkpoint, name: str, state: str, fuse: bool) -> Replicas:
    """Every copy of a state that is to be compared. With `fuse`, each has its parts joined into one tensor."""
    parameter = checkpoint.parameters[name]
    if state not in parameter.states:  # a moment that the optimizer has not made yet is zero
        masters = _copies(checkpoint, name, MASTER, fuse).first
        return Replicas.of({part: Zeros(tensor.shape, tensor.dtype) for part, tensor in masters.items()})
    if replicas.is_summed(parameter, state):
        origin = state if name in checkpoint.mismatched else parameter.best
        addends = [value[WHOLE] for value in parameter.states[origin].on_first_stage]
        return Replicas.of(cast_value({WHOLE: Reduced(addends)}, parameter.dtype(state)))
    if fuse:
        return parameter.states[state].map(lambda value: {WHOLE: shard(value, parameter.placement)})
    return parameter.states[state]


def _has_state(parameter: Parameter, state: str) -> bool:
    """A parameter with a master has every moment: those that were not saved are zero."""
    return state in parameter.states or MASTER in parameter.states


def _is_in_unknown_shards(parameter: Parameter) -> bool:
    return isinstance(parameter.placement, Opaque) and len(parameter.placement.shapes) > 1


def _gap(part: _Part, dtype: DType, reader: Reader) -> piecewise.Gap:
    return piecewise.whole_gap([cast(part.a, dtype), cast(part.b, dtype)], reader)


def _rounding_of_sum(part: _Part, dtype: DType, reader: Reader) -> float:
    """How far dividing a bias among TP ranks, and adding it up again, may move it."""
    magnitudes = []
    for tensor in part:
        values = tensor.read(reader).astype(np.float64)
        magnitudes.append(float(np.abs(values).max()))
    return 2 * epsilon(dtype) * min(magnitudes)


def _dtype_that_hides_gap(parts: list[_Part], reader: Reader) -> DType | None:
    """The narrower side's dtype, if the two sides agree once they are rounded to it."""
    dtype_a = parts[0].a.dtype
    dtype_b = parts[0].b.dtype
    if dtype_a.itemsize == dtype_b.itemsize:
        return None
    narrow = dtype_a if dtype_a.itemsize < dtype_b.itemsize else dtype_b
    if not is_float(narrow) or any(_gap(part, narrow, reader).count for part in parts):
        return None
    return narrow


def _telling_part(parts: list[_Part]) -> _Part:
    """One whose shapes differ, or else the first."""
    for part in parts:
        if part.a.shape != part.b.shape:
            return part
    return parts[0]


class _ParameterComparison:
    """Compares one parameter of A with its counterpart in B."""

    def __init__(self, a: Comparable, b: Comparable, pair: Pair, weights_only: bool, reader: Reader) -> None:
        self.a = a
        self.b = b
        self.pair = pair
        self.weights_only = weights_only
        self.reader = reader
        self.parameter_a = a.checkpoint.parameters[pair.name_a]
        self.parameter_b = b.checkpoint.parameters[pair.name_b]
        self.parts_differ = self.parameter_a.placement.parts.keys() != self.parameter_b.placement.parts.keys()
        self.findings = Findings()
        self._last_gap: TensorGap | None = None  # in the copy that was compared last

    def run(self) -> Findings:
        has_unknown_shards = _is_in_unknown_shards(self.parameter_a) or _is_in_unknown_shards(self.parameter_b)
        if has_unknown_shards and self.parts_differ:
            return Findings(undecided=[self.pair.name_a])
        all_states = self._weight_states() if self.weights_only else self._common_states()
        shared_rows = self._shared_rows()
        if shared_rows is not None:
            self._judge_extra_rows(shared_rows)
        for states in all_states:
            self._compare_state(states, shared_rows)
        return self.findings

    def _weight_states(self) -> list[_States]:
        """Masters are compared where both sides have them, and the model's own weights where their dtypes agree."""
        if self.parameter_a.dtype(WEIGHT) != self.parameter_b.dtype(WEIGHT):
            return [_States(self.parameter_a.best, self.parameter_b.best)]
        if MASTER in self.parameter_a.states and MASTER in self.parameter_b.states:
            return [_States(MASTER, MASTER), _States(WEIGHT, WEIGHT)]
        return [_States(WEIGHT, WEIGHT)]

    def _common_states(self) -> list[_States]:
        """The states that both sides have. Any other is a difference, unless one side has no optimizer at all."""
        common = []
        for state in dict.fromkeys([*self.parameter_a.states, *self.parameter_b.states]):
            if state == WEIGHT and self._has_weight_on_one_side():
                continue
            if _has_state(self.parameter_a, state) and _has_state(self.parameter_b, state):
                common.append(_States(state, state))
            elif self.a.checkpoint.optimizer and self.b.checkpoint.optimizer:
                side = side_name(state in self.parameter_a.states)
                difference = Difference(DifferenceKind.ONE_SIDED_STATE, self.pair.name_a, state, side=side)
                self.findings.differences.append(difference)
        return common

    def _has_weight_on_one_side(self) -> bool:
        """Whether one side has a rounded copy of the master, and the other trainer keeps none."""
        optimizers = (self.a.checkpoint.optimizer, self.b.checkpoint.optimizer)
        has_masters = {optimizer.has_masters for optimizer in optimizers if optimizer}
        are_trained = MASTER in self.parameter_a.states and MASTER in self.parameter_b.states
        return are_trained and len(has_masters) > 1 and self.parameter_a.dtype() != self.parameter_b.dtype()

    def _shared_rows(self) -> int | None:
        """How many rows both sides have, if this is a vocabulary that they pad differently."""
        if not vocabulary.is_vocabulary(self.parameter_a) and not vocabulary.is_vocabulary(self.parameter_b):
            return None
        shape_a = self.parameter_a.placement.shard_shape(0, 1)
        shape_b = self.parameter_b.placement.shard_shape(0, 1)
        if not shape_a or not shape_b:
            return None
        if shape_a[0] == shape_b[0] or shape_a[1:] != shape_b[1:]:
            return None
        return min(shape_a[0], shape_b[0])

    def _tokens(self) -> int | None:
        """The true size of the vocabulary, if either side knows it."""
        sizes = [self.a.checkpoint.vocabulary.tokens, self.b.checkpoint.vocabulary.tokens]
        return max((size for size in sizes if size), default=None)

    def _judge_extra_rows(self, shared_rows: int) -> None:
        """The rows that only one side has are a difference, unless they are mere padding."""
        rows_a = self.parameter_a.placement.shard_shape(0, 1)[0]
        rows_b = self.parameter_b.placement.shard_shape(0, 1)[0]
        tokens = self._tokens()
        if rows_a > rows_b:
            kind = padding.why_rows_matter(self.a, self.pair.name_a, shared_rows, tokens, self.reader)
        else:
            kind = padding.why_rows_matter(self.b, self.pair.name_b, shared_rows, tokens, self.reader)
        if kind is None:
            self.findings.notes.append(Note.of("diff-padding", rows_a=rows_a, rows_b=rows_b))
            return
        facts = {"first_row": shared_rows, "last_row": max(rows_a, rows_b) - 1, "tokens": tokens}
        difference = Difference(kind, self.pair.name_a, side=side_name(rows_a > rows_b), facts=facts)
        self.findings.differences.append(difference)

    def _paired_copies(self, states: _States) -> Iterator[tuple[Value, Value]]:
        """Stage with stage, and within them rank with rank."""
        copies_a = _copies(self.a.checkpoint, self.pair.name_a, states.a, fuse=self.parts_differ)
        copies_b = _copies(self.b.checkpoint, self.pair.name_b, states.b, fuse=self.parts_differ)
        for stage_a, stage_b in side_by_side(copies_a.by_stage, copies_b.by_stage):
            yield from side_by_side(stage_a, stage_b)

    def _compare_state(self, states: _States, shared_rows: int | None) -> None:
        """Only the first copy that differs is reported."""
        self.findings.compared += 1
        for value_a, value_b in self._paired_copies(states):
            parts = [_Part(value_a[part], value_b[part]) for part in value_a]
            if shared_rows is not None:
                parts = [_Part(with_rows(part.a, shared_rows), with_rows(part.b, shared_rows)) for part in parts]
            if difference := self._difference_in_copy(states, parts):
                self.findings.differences.append(difference)
                break
        if self._last_gap:
            self.findings.gaps.append(self._last_gap)

    def _reported_name(self) -> str:
        """A's name, unless B holds two copies of what A ties, and this is the second."""
        if self.pair.name_b in self.a.checkpoint.aliases:
            return self.pair.name_b
        return self.pair.name_a

    def _was_divided_anew(self, states: _States) -> bool:
        """Whether this is a sum that the two sides share out among different numbers of TP ranks."""
        if self.a.checkpoint.topology.tp == self.b.checkpoint.topology.tp:
            return False
        return replicas.is_summed(self.parameter_a, states.a) or replicas.is_summed(self.parameter_b, states.b)

    def _common_dtype(self, part: _Part) -> DType | None:
        """What to compare in. None if the two cannot be equal. Values are only ever widened, which loses nothing."""
        if part.a.shape != part.b.shape:
            return None
        is_one_trainer = type(self.a.checkpoint.native) is type(self.b.checkpoint.native)
        if part.a.dtype != part.b.dtype and is_one_trainer and not self.weights_only:
            return None
        return exact_common_type(part.a.dtype, part.b.dtype)

    def _difference_in_copy(self, states: _States, parts: list[_Part]) -> Difference | None:
        name = self._reported_name()
        self._last_gap = None
        telling = _telling_part(parts)
        dtype = self._common_dtype(telling)
        if dtype is None:
            facts = {
                "dtype_a": telling.a.dtype.name,
                "shape_a": list(telling.a.shape),
                "dtype_b": telling.b.dtype.name,
                "shape_b": list(telling.b.shape),
            }
            return Difference(DifferenceKind.SHAPE_OR_DTYPE, name, states.a, facts=facts)

        gap = piecewise.Gap()
        for part in parts:
            gap.include(_gap(part, dtype, self.reader))
        self._last_gap = TensorGap(
            name=name,
            state=states.a,
            elements=sum(part.a.numel for part in parts),
            differing=gap.count,
            largest=finite_number(gap.largest),
            norm=finite_number(gap.squares**0.5),
        )
        if gap.count == 0:
            return None
        if self._was_divided_anew(states) and gap.largest <= _rounding_of_sum(telling, dtype, self.reader):
            self.findings.notes.append(Note.of("diff-summed-biases"))
            return None
        narrow = _dtype_that_hides_gap(parts, self.reader)
        if narrow is None:
            return Difference(DifferenceKind.VALUES, name, states.a, gap.count, gap.largest)
        facts = {"dtype": narrow.name}
        return Difference(DifferenceKind.PRECISION, name, states.a, gap.count, gap.largest, facts=facts)


def _nbytes(parameter: Parameter, weights_only: bool) -> int:
    """What a parameter counts for in the progress bar."""
    states = [parameter.best] if weights_only else parameter.states
    return sum(parameter.numel * parameter.dtype(state).itemsize for state in states)


def compare(
    a: Comparable, b: Comparable, pairs: list[Pair], weights_only: bool, progress: ReportProgress | None
) -> Findings:
    """Compares every pair of tensors. Raises if one is damaged, since two copies of the same damage would be equal."""

    def compare_pair(pair: Pair, reader: Reader) -> Findings:
        return _ParameterComparison(a, b, pair, weights_only, reader).run()

    nbytes_by_pair = {pair: _nbytes(a.checkpoint.parameters[pair.name_a], weights_only) for pair in pairs}
    scan = Scan()
    findings = Findings()
    for findings_of_pair in scan.each(compare_pair, nbytes_by_pair, progress):
        findings.add(findings_of_pair)
    scan.check_crcs()
    return findings
