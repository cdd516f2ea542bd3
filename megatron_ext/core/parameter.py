"""One logical tensor of a model, with its copies and its optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import chain
from typing import Any

from megatron_ext.core.block_codes import BlockCode
from megatron_ext.core.dtypes import DType, is_float
from megatron_ext.core.geometry import with_dim
from megatron_ext.core.placement import Placement, Sliced
from megatron_ext.core.tensors import Tensor, Value, cast, shard

WEIGHT = "weight"  # the value that the model computes with
MASTER = "fp32"  # the optimizer's copy of it; other states go by the optimizer's own names


class Kind(str, Enum):
    """What training does with a tensor."""

    TRAINABLE = "trainable"
    FROZEN = "frozen"
    BUFFER = "buffer"
    UNTRAINED = "frozen or buffer"  # DeepSpeed before 0.4.2 does not say which


@dataclass(frozen=True)
class Scalar:
    """A number in an optimizer's state, such as Adam's step. With a dtype it is saved as a tensor."""

    value: Any
    dtype: DType | None = None
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Replicas:
    """Every saved copy of one state of a parameter."""

    by_stage: Sequence[Sequence[Value]]  # for each pipeline stage that holds it, the copy on each rank that has one

    @staticmethod
    def of(value: Value) -> Replicas:
        """A single copy."""
        return Replicas([[value]])

    @property
    def on_first_stage(self) -> Sequence[Value]:
        """The copies on the first pipeline stage that holds it."""
        return self.by_stage[0]

    @property
    def first(self) -> Value:
        """The copy on the first rank of that stage."""
        return self.by_stage[0][0]

    def __iter__(self) -> Iterator[Value]:
        return chain.from_iterable(self.by_stage)

    def map(self, change: Callable[[Value], Value]) -> Replicas:
        """With every copy changed alike."""
        by_stage = []
        for copies in self.by_stage:
            by_stage.append([change(value) for value in copies])
        return Replicas(by_stage)


@dataclass(frozen=True)
class Parameter:
    """A weight or a buffer, whole, with the optimizer's state for it."""

    kind: Kind
    placement: Placement
    states: dict[str, Replicas]  # WEIGHT, MASTER and the optimizer's own
    scalars: dict[str, Scalar] = field(default_factory=dict)
    encodings: Mapping[str, BlockCode] = field(default_factory=dict)  # of the states that are saved in 8 bits
    averaged: bool = False  # the checkpoint itself asks for the mean of its replicas
    by_dp_rank: bool = False  # a stage 3 buffer that differs between DP ranks: its replicas are theirs, not TP's
    packed: bool = False  # its bytes are not numbers of its dtype, or only its module knows: never cast
    needs_gradient: bool = False  # not trained, yet not in the save's own list of frozen parameters

    @staticmethod
    def of_parts(value: Value) -> Parameter:
        """A weight alone, with its parts one after another along its rows."""
        rows_by_part = {part: tensor.shape[0] for part, tensor in value.items()}
        first_part = next(iter(value.values()))
        shape = with_dim(first_part.shape, 0, sum(rows_by_part.values()))
        placement = Sliced(shape, dim=0, sizes=tuple(rows_by_part.items()))
        return Parameter(Kind.UNTRAINED, placement, {WEIGHT: Replicas.of(value)})

    def value(self, state: str) -> Value:
        """The first copy of a state, which is the only one once replicas are resolved."""
        return self.states[state].first

    def weight_on(self, dp_rank: int) -> Value:
        """The weight as a data-parallel rank holds it."""
        if self.by_dp_rank:
            return self.states[WEIGHT].on_first_stage[dp_rank]
        return self.value(WEIGHT)

    def whole(self, state: str) -> Tensor:
        """A state as one tensor, with its parts fused as in an unsharded model."""
        return shard(self.value(state), self.placement)

    def dtype(self, state: str = WEIGHT) -> DType:
        """The dtype of a state."""
        return next(iter(self.value(state).values())).dtype

    @property
    def best(self) -> str:
        """The most precise state that holds the parameter's value."""
        return MASTER if MASTER in self.states else WEIGHT

    @property
    def holds_numbers(self) -> bool:
        """Whether it is of floating-point values, which may be cast and must be finite."""
        return is_float(self.dtype()) and not self.packed

    @property
    def moments(self) -> list[str]:
        """The names of the optimizer's states besides the master."""
        return [state for state in self.states if state not in (WEIGHT, MASTER)]

    @property
    def ndim(self) -> int:
        """How many dimensions it has."""
        return len(next(iter(self.placement.parts.values())))

    @property
    def numel(self) -> int:
        """How many elements its weight has, in all parts."""
        return sum(tensor.numel for tensor in self.value(WEIGHT).values())

    def with_values(self, values: Mapping[str, Value]) -> Parameter:
        """With a single copy of each of these states, in place of those that it had."""
        states = dict(self.states)
        for state, value in values.items():
            states[state] = Replicas.of(value)
        return replace(self, states=states)

    def first_copy(self, keep_moments: bool) -> Parameter:
        """Without its other copies, for a value that is about to be replaced or dropped.

        With `keep_moments`, every copy of the moments stays.
        """
        first_copies = {state: self.value(state) for state in self.states}
        if keep_moments:
            for moment in self.moments:
                del first_copies[moment]
        return replace(self.with_values(first_copies), by_dp_rank=False)

    def derived(self, state: str, origin: str, dtype: DType) -> Parameter:
        """With every copy of `state` cast from the same copy of `origin`."""
        copies = self.states[origin].map(lambda value: cast_value(value, dtype))
        return replace(self, states={**self.states, state: copies})


def cast_value(value: Value, dtype: DType, label: str = "") -> Value:
    """Every part of a value in this dtype. See `Cast` for the label."""
    if all(tensor.dtype == dtype for tensor in value.values()):
        return value  # the same object, so that a plan still reads it once for all its uses
    return {part: cast(tensor, dtype, label) for part, tensor in value.items()}
