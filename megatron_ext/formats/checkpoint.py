"""A checkpoint as logical tensors and run state. Readers make one, transforms change it, writers lay it out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

from megatron_ext.dtypes import FLOAT32, DType, is_float
from megatron_ext.families.custom import Custom
from megatron_ext.families.megatron import Model
from megatron_ext.formats.folder import Location
from megatron_ext.formats.modules import Modules
from megatron_ext.losses import Loss
from megatron_ext.placement import Placement
from megatron_ext.release import Release
from megatron_ext.tensors import Tensor, Value, cast, shard

WEIGHT = "weight"  # the value that the model computes with
MASTER = "fp32"  # the optimizer's copy of it; other states go by the optimizer's own names

Settings = dict[str, Any]


@dataclass(frozen=True)
class Hints:
    """What the user says about a source."""

    tag: str | None = None
    custom: Custom = field(default_factory=Custom)
    check_crc: bool = True


@dataclass(frozen=True)
class Topology:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    def __str__(self) -> str:
        return f"TP{self.tp} PP{self.pp} DP{self.dp}" + (f" EP{self.ep}" if self.ep > 1 else "")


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
class Parameter:
    kind: Kind
    placement: Placement
    copies: dict[str, list[list[Value]]]  # state -> [pipeline stage that holds it][TP replica]
    scalars: dict[str, Scalar] = field(default_factory=dict)
    averaged: bool = False  # the checkpoint itself asks for the mean of its replicas
    by_dp_rank: bool = False  # a stage 3 buffer that differs between DP ranks: its replicas are theirs, not TP's
    packed: bool = False  # its bytes are not numbers of its dtype, or only its module knows: never cast
    needs_gradient: bool = False  # not trained, yet not in the save's own list of frozen parameters

    def value(self, state: str) -> Value:
        """The first copy, which is the only one once replicas are resolved."""
        return self.copies[state][0][0]

    def weight_on(self, dp_rank: int) -> Value:
        return self.copies[WEIGHT][0][dp_rank if self.by_dp_rank else 0]

    def whole(self, state: str) -> Tensor:
        return shard(self.value(state), self.placement)

    def dtype(self, state: str = WEIGHT) -> DType:
        return next(iter(self.value(state).values())).dtype

    @property
    def best(self) -> str:
        """The most precise state that holds the parameter's value."""
        return MASTER if MASTER in self.copies else WEIGHT

    @property
    def holds_numbers(self) -> bool:
        """Whether it is of floating-point values, which may be cast and must be finite."""
        return is_float(self.dtype()) and not self.packed

    @property
    def moments(self) -> list[str]:
        return [state for state in self.copies if state not in (WEIGHT, MASTER)]

    @property
    def ndim(self) -> int:
        return len(next(iter(self.placement.parts.values())))

    @property
    def numel(self) -> int:
        return sum(tensor.numel for tensor in self.value(WEIGHT).values())

    def with_values(self, values: Mapping[str, Value]) -> Parameter:
        return replace(self, copies={**self.copies, **{state: [[value]] for state, value in values.items()}})

    def first_copy(self, keep_moments: bool) -> Parameter:
        """For a value that is about to be replaced or dropped, whose other copies no longer matter."""
        states = [state for state in self.copies if not keep_moments or state not in self.moments]
        return replace(self.with_values({state: self.value(state) for state in states}), by_dp_rank=False)

    def derived(self, state: str, origin: str, dtype: DType) -> Parameter:
        """With every copy of `state` cast from the same copy of `origin`."""
        copies = [[cast_value(value, dtype) for value in stage] for stage in self.copies[origin]]
        return replace(self, copies={**self.copies, state: copies})


def cast_value(value: Value, dtype: DType, label: str = "") -> Value:
    if all(tensor.dtype == dtype for tensor in value.values()):
        return value
    return {part: cast(tensor, dtype, label) for part, tensor in value.items()}


@dataclass(frozen=True)
class Group:
    """An optimizer's parameter group on one pipeline stage. Experts of all EP ranks are listed."""

    settings: Settings | None  # None if they were not saved
    names: tuple[str, ...]


class Form(str, Enum):
    """The DeepSpeed class that wraps the optimizer, which decides how its state is saved."""

    ZERO = "DeepSpeedZeroOptimizer"
    BF16 = "BF16_Optimizer"
    ZERO3 = "DeepSpeedZeroOptimizer_Stage3"
    FLAT = "FP16_Optimizer"
    SHAPED = "FP16_UnfusedOptimizer"
    PLAIN = "none"


@dataclass(frozen=True)
class Optimizer:
    form: Form
    scale: Settings | None = None  # the attributes of a DynamicLossScaler or LossScaler
    extras: Settings = field(default_factory=dict)  # clip_grad, overflow and keys that we do not know
    round_robin: bool = False
    aligned: bool = False
    sub_group_size: int = 10**9
    obstacle: str | None = None  # why the moments cannot be carried over
    losses: tuple[Loss, ...] = ()  # what any job that carries the state over would lose
    assumed_order: Loss | None = None  # set if the files do not prove which entry is which parameter's
    merged_order: Loss | None = None  # set if stage 3 cut a group up by dtype, and the group's own order is unknown
    counts_on_last: bool = False  # FusedAdam with an entry for each parameter counts steps in a group's last alone


RankStates = dict[tuple[int, int], list[dict[str, Any]]]  # (pp, tp) -> model files by DP rank, less the weights


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    format: str  # "native", "universal" or "state_dict"
    release: Release
    topology: Topology
    parameters: dict[str, Parameter]  # in the model's order
    modules: Modules
    args: dict[str, Any] = field(default_factory=dict)
    model: Model | None = None
    aliases: dict[str, str] = field(default_factory=dict)
    stages: list[list[str]] = field(default_factory=list)
    groups: list[list[Group]] = field(default_factory=list)  # by stage; empty if unknown
    zero_stage: int | None = None
    optimizer: Optimizer | None = None
    ranks: RankStates = field(default_factory=dict)
    placeholders: dict[str, DType] = field(default_factory=dict)  # saved without values
    excluded: tuple[str, ...] | None = None  # if frozen weights were left out: where they may have been
    mismatched: tuple[str, ...] = ()  # weights that disagree with their masters, or with their frozen fragments
    other_engines: tuple[str, ...] = ()  # the tags of other models in the same save, unless the user chose this one
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()  # harmless information
    losses: tuple[Loss, ...] = ()  # what the job so far cannot carry over; nothing is written until all are accepted

    def noting(self, *notes: str) -> Checkpoint:
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def losing(self, *losses: Loss) -> Checkpoint:
        return replace(self, losses=(*self.losses, *losses))

    @property
    def run(self) -> dict[str, Any]:
        """The first rank's run state."""
        return self.ranks[0, 0][0] if self.ranks else {}

    @property
    def dtype(self) -> DType:
        """The precision that most of the model is in."""
        counts: Counter[DType] = Counter()
        for parameter in self.parameters.values():
            if parameter.holds_numbers:
                counts[parameter.dtype()] += parameter.numel if parameter.kind != Kind.BUFFER else 0
        return counts.most_common(1)[0][0] if counts else FLOAT32

    @property
    def missing(self) -> list[str]:
        return [*self.placeholders, *(self.excluded or ())]

    def settings_by_name(self) -> dict[str, Settings | None]:
        return {name: group.settings for stage in reversed(self.groups) for group in stage for name in group.names}
