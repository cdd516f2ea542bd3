"""Numbers on each tensor of a checkpoint, and which tensors stand out by them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, TypedDict

import numpy as np

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import Array
from megatron_ext.core.geometry import Box
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.scan import ReportProgress, Scan
from megatron_ext.formats import registry
from megatron_ext.models import module_order
from megatron_ext.trainers import torch_optimizer

UPDATE = "update"  # the step that Adam's moments make, before the learning rate and the weight decay
MOVED = "moved"  # the weight less that of the checkpoint before

_SMALLEST_FACTOR = 3.0  # by which a tensor must differ to stand out
_FEWEST_PEERS = 3
_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


class Figures(TypedDict):
    """Of one state of a tensor or a layer. Values that are not finite are only counted."""

    norm: float
    rms: float
    largest: float  # in magnitude
    non_finite: int


@dataclass
class Sums:
    """What Figures are made from."""

    numel: int = 0
    squares: float = 0.0
    largest: float = 0.0
    non_finite: int = 0

    def add(self, values: Array) -> None:
        """Takes in more values, in float64."""
        self.numel += values.size
        squares = float(np.einsum("i,i", values, values))
        if not math.isfinite(squares):
            finite = values[np.isfinite(values)]
            self.non_finite += values.size - finite.size
            values = finite
            squares = float(np.einsum("i,i", values, values))
        self.squares += squares
        self.largest = max(self.largest, float(values.max(initial=0)), -float(values.min(initial=0)))

    def include(self, other: Sums) -> None:
        """Takes in another tensor's."""
        self.numel += other.numel
        self.squares += other.squares
        self.largest = max(self.largest, other.largest)
        self.non_finite += other.non_finite

    @property
    def rms(self) -> float:
        """The root of the mean square."""
        return math.sqrt(self.squares / max(1, self.numel - self.non_finite))

    def figures(self) -> Figures:
        """For a report."""
        return Figures(norm=math.sqrt(self.squares), rms=self.rms, largest=self.largest, non_finite=self.non_finite)


class Side(NamedTuple):
    """A checkpoint whose tensors go by keys that are the same at any topology."""

    checkpoint: Checkpoint
    names: dict[str, str]  # by key, which is a tensor's role or else its name

    @staticmethod
    def of(checkpoint: Checkpoint) -> Side:
        """With its moments at their true size."""
        comparable = registry.format_of(checkpoint).comparable(checkpoint)
        checkpoint = comparable.checkpoint
        if comparable.unscale_moments:
            checkpoint = comparable.unscale_moments(checkpoint)
        roles = comparable.roles or {}
        names = [name for name, parameter in checkpoint.parameters.items() if parameter.holds_numbers]
        return Side(checkpoint, {roles.get(name, name): name for name in names})


@dataclass
class Measured:
    """One checkpoint's sums, by a tensor's key and then by state."""

    names: dict[str, str]
    tensors: dict[str, dict[str, Sums]] = field(default_factory=dict)

    def by_layer(self) -> dict[str, dict[str, Sums]]:
        """A tensor outside the numbered layers counts as a layer of its own."""
        layers: dict[str, dict[str, Sums]] = defaultdict(lambda: defaultdict(Sums))
        for key, states in self.tensors.items():
            for state, sums in states.items():
                layers[layer_of(key)][state].include(sums)
        return layers


def layer_of(key: str) -> str:
    """Such as 'model.layers.3', or 'lm_head'."""
    return module_order.layer_of(key) or key.removesuffix(".weight").removesuffix(".bias")


def _adams_update(moments: Mapping[str, Array], settings: Settings, step: int) -> Array:
    beta1, beta2 = settings["betas"][:2] if settings.get("bias_correction", True) else (0.0, 0.0)
    first, second = (moments[name] for name in torch_optimizer.ADAM_MOMENTS)
    update: Array = first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + settings["eps"])
    return update


def _measure(
    parameter: Parameter, earlier: Parameter | None, adam: tuple[Settings, int] | None, reader: Reader
) -> dict[str, Sums]:
    """Of the first copy of each state. The weight is the master, where there is one."""
    sums: dict[str, Sums] = defaultdict(Sums)
    for part, weight in parameter.value(parameter.best).items():
        tensors = {WEIGHT: weight} | {moment: parameter.value(moment)[part] for moment in parameter.moments}
        if earlier:
            tensors[MOVED] = earlier.value(earlier.best)[part]
        for box in piecewise.windows(Box.whole(weight.shape)):
            reader.recycle()
            values = {state: tensor.read(reader, box).astype(np.float64).ravel() for state, tensor in tensors.items()}
            with np.errstate(all="ignore"):
                if earlier:
                    values[MOVED] = values[WEIGHT] - values[MOVED]
                if adam:
                    values[UPDATE] = _adams_update(values, *adam)
                if parameter.kind == Kind.BUFFER:  # it may well be infinite: attention masks are
                    values = {WEIGHT: values[WEIGHT][~np.isinf(values[WEIGHT])]}
                for state, array in values.items():
                    sums[state].add(array)
    return sums


def nbytes_of(parameter: Parameter) -> int:
    """What a parameter counts for in the progress bar."""
    states = [parameter.best, *parameter.moments]
    return sum(parameter.numel * parameter.dtype(state).itemsize for state in states)


def measure(side: Side, before: Side | None, progress: ReportProgress | None) -> Measured:
    """Reads each tensor once, beside its counterpart in the checkpoint `before`. Raises if a file is damaged."""
    checkpoint = side.checkpoint
    settings_by_name = checkpoint.settings_by_name()
    steps = registry.format_of(checkpoint).run_state(checkpoint).optimizer_steps

    def examine(key: str, reader: Reader) -> dict[str, Sums]:
        name = side.names[key]
        parameter = checkpoint.parameters[name]
        earlier = before.checkpoint.parameters[before.names[key]] if before and key in before.names else None
        if earlier and earlier.placement.parts != parameter.placement.parts:
            earlier = None
        settings = settings_by_name.get(name) or {}
        is_adam = torch_optimizer.is_adam(settings) and set(torch_optimizer.ADAM_MOMENTS) <= set(parameter.moments)
        return _measure(parameter, earlier, (settings, steps[name]) if is_adam and steps.get(name) else None, reader)

    scan = Scan()
    nbytes_by_key = {key: nbytes_of(checkpoint.parameters[name]) for key, name in side.names.items()}
    measured = Measured(side.names, dict(zip(side.names, scan.each(examine, nbytes_by_key, progress))))
    scan.check_crcs()
    return measured


class Outlier(NamedTuple):
    """A state of one tensor, in one of the checkpoints."""

    factor: float  # infinite for values that are not finite
    number: int  # of the checkpoint
    key: str
    state: str
    against: str  # "time", "layers" or, for values that are not finite, ""


def _sizes(measured: Measured, state: str) -> dict[str, float]:
    """The second moment is a square, and would outshine all else."""
    power = 0.5 if state == "exp_avg_sq" else 1.0
    sizes = {key: states[state].rms ** power for key, states in measured.tensors.items() if state in states}
    return {key: size for key, size in sizes.items() if 0 < size < math.inf}


def _against_time(now: Measured, before: Measured, state: str) -> dict[str, float]:
    """How much more each has grown than most have."""
    sizes, old_sizes = _sizes(now, state), _sizes(before, state)
    growth = {key: size / old_sizes[key] for key, size in sizes.items() if key in old_sizes}
    usual = median(growth.values()) if growth else 1.0
    return {key: factor / usual for key, factor in growth.items()}


def _against_layers(measured: Measured, state: str) -> dict[str, float]:
    """How much larger each is than the same tensor of most layers."""
    peers: dict[str, dict[str, float]] = defaultdict(dict)
    for key, size in _sizes(measured, state).items():
        peers[_NUMBER.sub("", key)][key] = size
    factors = {}
    for sizes in peers.values():
        if len(sizes) >= _FEWEST_PEERS:
            usual = median(sizes.values())
            factors.update({key: size / usual for key, size in sizes.items()})
    return factors


def _outliers_in(series: Sequence[Measured], number: int) -> Iterator[Outlier]:
    measured = series[number]
    for key, states in measured.tensors.items():
        if state := next((state for state, sums in states.items() if sums.non_finite), None):
            yield Outlier(math.inf, number, key, state, "")
    if number == 0 and len(series) > 1:
        return

    for state in dict.fromkeys(state for states in measured.tensors.values() for state in states):
        if number > 0 and (state != MOVED or number > 1):
            against, factors = "time", _against_time(measured, series[number - 1], state)
        else:
            against, factors = "layers", _against_layers(measured, state)
        for key, factor in factors.items():
            if factor >= _SMALLEST_FACTOR:
                yield Outlier(factor, number, key, state, against)


def outliers(series: Sequence[Measured]) -> list[Outlier]:
    """Each tensor that stands out, once, the most striking first. Values that are not finite go by when they began."""
    found = [outlier for number in range(len(series)) for outlier in _outliers_in(series, number)]
    by_key: dict[str, Outlier] = {}
    for outlier in sorted(found, key=lambda outlier: (-outlier.factor, outlier.number)):
        by_key.setdefault(outlier.key, outlier)
    return list(by_key.values())
