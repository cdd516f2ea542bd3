"""One logical tensor of a model, with its copies and its optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import chain
from typing import Any

from megatron_ext.core.dtypes import DType, is_float
from megatron_ext.core.geometry import with_dim
from megatron_ext.core.placement import Placement, Sliced
from megatron_ext.core.tensors import Tensor, Value, cast, shard

WEIGHT = "weight"  # the value that the model computes with


MASTER = "fp32"  # the optimizer's copy of it; other states go by the optimizer's own names


class Kind(str, Enum):
    TRAINABLE = "trainable"
    FROZEN = "frozen"
    BUFFER = "buffer"
    UNTRAINED = "frozen or buffer"  # releases before 0.4.2 do not say which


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
        return self.by_stage[0]

    @property
    def first(self) -> Value:
        return self.by_stage[0][0]

    def __iter__(self) -> Iterator[Value]:
        return chain.from_iterable(self.by_stage)

    def map(self, change: Callable[[Value], Value]) -> Replicas:
        """With every copy changed alike."""
        return Replicas([[change(value) for value in stage] for stage in self.by_stage])


@dataclass(frozen=True)
class Parameter:
    """A weight or a buffer, whole, with the optimizer's state for it."""

    kind: Kind
    placement: Placement
    states: dict[str, Replicas]  # WEIGHT, MASTER and the optimizer's own
    scalars: dict[str, Scalar] = field(default_factory=dict)
    averaged: bool = False  # the checkpoint itself asks for the mean of its replicas
    by_dp_rank: bool = False  # a stage 3 buffer that differs between DP ranks: its replicas are theirs, not TP's
    packed: bool = False  # its bytes are not numbers of its dtype, or only its module knows: never cast
    needs_gradient: bool = False  # not trained, yet not in the save's own list of frozen parameters

    @staticmethod
    def of_parts(value: Value) -> Parameter:
        """A weight alone, with its parts one after another along its rows."""
        sizes = tuple((part, tensor.shape[0]) for part, tensor in value.items())
        shape = with_dim(next(iter(value.values())).shape, 0, sum(size for _, size in sizes))
        return Parameter(Kind.UNTRAINED, Sliced(shape, 0, sizes), {WEIGHT: Replicas.of(value)})

    def value(self, state: str) -> Value:
        """The first copy, which is the only one once replicas are resolved."""
        return self.states[state].first

    def weight_on(self, dp_rank: int) -> Value:
        return self.states[WEIGHT].on_first_stage[dp_rank if self.by_dp_rank else 0]

    def whole(self, state: str) -> Tensor:
        return shard(self.value(state), self.placement)

    def dtype(self, state: str = WEIGHT) -> DType:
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
        return [state for state in self.states if state not in (WEIGHT, MASTER)]

    @property
    def ndim(self) -> int:
        return len(next(iter(self.placement.parts.values())))

    @property
    def numel(self) -> int:
        return sum(tensor.numel for tensor in self.value(WEIGHT).values())

    def with_values(self, values: Mapping[str, Value]) -> Parameter:
        return replace(self, states={**self.states, **{state: Replicas.of(value) for state, value in values.items()}})

    def first_copy(self, keep_moments: bool) -> Parameter:
        """For a value that is about to be replaced or dropped, whose other copies no longer matter."""
        states = [state for state in self.states if not keep_moments or state not in self.moments]
        return replace(self.with_values({state: self.value(state) for state in states}), by_dp_rank=False)

    def derived(self, state: str, origin: str, dtype: DType) -> Parameter:
        """With every copy of `state` cast from the same copy of `origin`."""
        copies = self.states[origin].map(lambda value: cast_value(value, dtype))
        return replace(self, states={**self.states, state: copies})


def cast_value(value: Value, dtype: DType, label: str = "") -> Value:
    if all(tensor.dtype == dtype for tensor in value.values()):
        return value
    return {part: cast(tensor, dtype, label) for part, tensor in value.items()}
