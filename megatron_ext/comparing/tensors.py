"""Compares the tensors of two checkpoints, state by state and copy by copy."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from megatron_ext.comparing import padding
from megatron_ext.comparing.findings import Findings, only_in
from megatron_ext.core.dtypes import DType, epsilon, exact_common_type, is_float
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter, cast_value
from megatron_ext.core.placement import WHOLE, Opaque, Replicated
from megatron_ext.core.tensors import Reduced, Tensor, Value, Zeros, cast, shard, with_rows
from megatron_ext.engine import measure
from megatron_ext.engine.checksums import Spans
from megatron_ext.engine.reader import Reader, Stamp
from megatron_ext.engine.run import in_threads
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.transforms import vocabulary

Item = TypeVar("Item")
StatePair = tuple[str, str]  # a state in A, and the state in B that must equal it


def side_by_side(a: Sequence[Item], b: Sequence[Item]) -> Iterator[tuple[Item, Item]]:
    """Rank with rank. Where one side has fewer, its last stands for the rest."""
    for index in range(max(len(a), len(b))):
        yield a[min(index, len(a) - 1)], b[min(index, len(b) - 1)]


def _is_summed(parameter: Parameter, state: str) -> bool:
    return isinstance(parameter.placement, Replicated) and parameter.placement.summed and state in (WEIGHT, MASTER)


def _copies(checkpoint: DeepSpeedCheckpoint, name: str, state: str, fuse: bool) -> list[list[Value]]:
    """By pipeline stage and replica. A moment that the optimizer has not made yet is zero."""
    parameter = checkpoint.parameters[name]
    if state not in parameter.states:
        masters = _copies(checkpoint, name, MASTER, fuse)[0][0]
        return [[{part: Zeros(tensor.shape, tensor.dtype) for part, tensor in masters.items()}]]
    if _is_summed(parameter, state):
        origin = state if name in checkpoint.mismatched else parameter.best
        total = Reduced([value[WHOLE] for value in parameter.states[origin].on_first_stage])
        return [[cast_value({WHOLE: total}, parameter.dtype(state))]]
    if fuse:
        return [
            [{WHOLE: shard(value, parameter.placement)} for value in stage]
            for stage in parameter.states[state].by_stage
        ]
    return [list(stage) for stage in parameter.states[state].by_stage]


def _weight_states(p: Parameter, q: Parameter) -> list[StatePair]:
    """Masters are compared where both sides can hold them, and the model's own weights where their dtypes agree."""
    same_dtype = p.dtype(WEIGHT) == q.dtype(WEIGHT)
    if MASTER in p.states and MASTER in q.states and same_dtype:
        return [(MASTER, MASTER), (WEIGHT, WEIGHT)]
    if same_dtype:
        return [(WEIGHT, WEIGHT)]
    return [(p.best, q.best)]


def _has_state(parameter: Parameter, state: str) -> bool:
    return state in parameter.states or MASTER in parameter.states


def _gap(x: Tensor, y: Tensor, dtype: DType, reader: Reader) -> measure.Gap:
    return measure.gap([cast(x, dtype), cast(y, dtype)], measure.windows(Box.whole(x.shape)), reader)


def _rounding_of_sum(x: Tensor, y: Tensor, dtype: DType, reader: Reader) -> float:
    """How far dividing a bias among TP ranks, and adding it up again, may move it."""
    largest = min(float(np.abs(tensor.read(reader).astype(np.float64)).max()) for tensor in (x, y))
    return 2 * epsilon(dtype) * largest


class TensorComparer:
    """Threads may share one. Its findings count only after `check_crcs`."""

    def __init__(self, a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint, weights_only: bool) -> None:
        self.a, self.b, self.weights_only = a, b, weights_only
        self.true_size = max(a.vocabulary.tokens or 0, b.vocabulary.tokens or 0) or None
        self._spans: Spans[Stamp] = Spans()
        self._lock = threading.Lock()

    def compare(self, name_a: str, name_b: str) -> Findings:
        p, q = self.a.parameters[name_a], self.b.parameters[name_b]
        uncut = any(isinstance(own.placement, Opaque) and len(own.placement.shapes) > 1 for own in (p, q))
        if uncut and p.placement.parts.keys() != q.placement.parts.keys():
            return Findings(undecided=[name_a])
        findings = Findings()
        states = _weight_states(p, q) if self.weights_only else self._all_states(name_a, p, q, findings)
        with Reader(32 * measure.WINDOW) as reader:
            rows = self._shared_rows(name_a, name_b, reader, findings)
            for pair in states:
                findings.add(self._compare_state(name_a, name_b, pair, rows, reader))
        with self._lock:
            for key, spans in reader.spans.drain():
                self._spans.extend(key, spans)
        return findings

    def check_crcs(self, workers: int) -> None:
        """Raises if a storage that was read from is damaged. Two copies of the same damage would compare equal."""
        spans = dict(self._spans.drain())

        def check(key: Stamp) -> None:
            with Reader(open_files=1) as reader:
                reader.check(key, spans[key])

        in_threads(check, sorted(spans), workers)

    def _all_states(self, name: str, p: Parameter, q: Parameter, findings: Findings) -> list[StatePair]:
        pairs = []
        for state in dict.fromkeys([*p.states, *q.states]):
            if _has_state(p, state) and _has_state(q, state):
                pairs.append((state, state))
            elif self.a.optimizer and self.b.optimizer:
                findings.differences.append(only_in(f"{name}/{state}", state in p.states))
        return pairs

    def _shared_rows(self, name_a: str, name_b: str, reader: Reader, findings: Findings) -> int | None:
        """How many rows both sides have, if this is a vocabulary that they pad differently. Judges the other rows."""
        p, q = self.a.parameters[name_a], self.b.parameters[name_b]
        if not vocabulary.is_vocabulary(p) and not vocabulary.is_vocabulary(q):
            return None
        shape_a, shape_b = p.placement.shard_shape(0, 1), q.placement.shard_shape(0, 1)
        if shape_a == shape_b or shape_a[1:] != shape_b[1:] or not shape_a or not shape_b:
            return None
        shared, total = sorted((shape_a[0], shape_b[0]))
        a_is_longer = shape_a[0] == total
        longer, name = (self.a, name_a) if a_is_longer else (self.b, name_b)
        if reason := padding.why_rows_matter(longer, name, shared, self.true_size, reader):
            rows = only_in(f"{name_a}, rows {shared} to {total - 1}", a_is_longer)
            findings.differences.append(f"{rows}, and {reason}")
        else:
            findings.notes.append(f"The vocabulary is padded to {shape_a[0]} rows in A and {shape_b[0]} in B.")
        return shared

    def _compare_state(self, name_a: str, name_b: str, states: StatePair, rows: int | None, reader: Reader) -> Findings:
        p, q = self.a.parameters[name_a], self.b.parameters[name_b]
        name = name_b if name_b in self.a.aliases else name_a  # B may hold two copies of what A ties
        label, findings = f"{name}/{states[0]}", Findings(compared=1)
        fuse = p.placement.parts.keys() != q.placement.parts.keys()
        divided = (_is_summed(p, states[0]) or _is_summed(q, states[1])) and self.a.topology.tp != self.b.topology.tp
        stages = side_by_side(_copies(self.a, name_a, states[0], fuse), _copies(self.b, name_b, states[1], fuse))
        for value_a, value_b in (copies for stage in stages for copies in side_by_side(*stage)):
            parts = [(value_a[part], value_b[part]) for part in value_a]
            if rows is not None:
                parts = [(with_rows(x, rows), with_rows(y, rows)) for x, y in parts]
            if text := self._compare_parts(parts, divided, reader, findings):
                findings.differences.append(f"{label}: {text}")
                break
        return findings

    def _compare_parts(
        self, parts: list[tuple[Tensor, Tensor]], divided: bool, reader: Reader, findings: Findings
    ) -> str | None:
        """How one copy differs from the other. Values are only ever widened, which loses nothing."""
        x, y = next((pair for pair in parts if pair[0].shape != pair[1].shape), parts[0])
        dtype = exact_common_type(x.dtype, y.dtype)
        if x.shape != y.shape or dtype is None or (x.dtype != y.dtype and not self.weights_only):
            return f"{x.dtype.name} {list(x.shape)} against {y.dtype.name} {list(y.shape)}"
        gaps = [_gap(*pair, dtype, reader) for pair in parts]
        count, largest = sum(gap.count for gap in gaps), max(gap.largest for gap in gaps)
        if not count:
            return None
        if divided and largest <= _rounding_of_sum(x, y, dtype, reader):
            findings.notes.append("Biases that TP ranks add up agree to rounding, as dividing them by TP allows.")
            return None
        text = f"{count} values differ, by up to {largest:.3g}"
        narrow = min(x.dtype, y.dtype, key=lambda own: own.itemsize)
        rounded = x.dtype.itemsize != y.dtype.itemsize and is_float(narrow)
        if rounded and not any(_gap(*pair, narrow, reader).count for pair in parts):
            return f"{text}, and agree once rounded to {narrow.name}"
        return text
