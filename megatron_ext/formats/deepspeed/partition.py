"""Where DeepSpeed puts the stage boundaries. Both of its methods changed once, so the release matters.

Boundaries are one more than the stages: stage s runs layers boundaries[s] to boundaries[s + 1]. A layer's *weight*
is what it counts for when the stages are balanced.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import inf
from typing import NamedTuple

import numpy as np

from megatron_ext.core import patterns
from megatron_ext.core.dtypes import Array
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.release import Release

_ENDS_AT_A_TIME = 64
_BISECTION_TOLERANCE = 0.001


def boundaries(layer_types: Sequence[str], method: str, stages: int, writer: Release) -> list[int]:
    """The boundaries that a release picks by a partition method. Layers without parameters are numbered too."""
    if stages == 1:
        return [0, len(layer_types)]
    weights = layer_weights(layer_types, method)
    if method.lower() == "uniform" or len(weights) <= stages:
        return _uniform(len(weights), stages, writer)
    if writer.since(release.EXACT_BALANCED_PARTITION):
        return _by_least_spread(tuple(weights), stages)
    return _by_bisection(weights, stages)


def layer_weights(layer_types: Sequence[str], method: str) -> list[int]:
    """Each layer's weight: 1 if the method counts it, and else 0."""
    if method.lower() == "uniform":
        return [1] * len(layer_types)
    if not method.lower().startswith("type:"):
        raise CheckpointError(
            f"Cannot work out the stages of partition method '{method}'. "
            "Give the boundaries that the trainer prints with --pipeline-parts."
        )
    type_pattern = method.split(":")[1]
    anywhere_in_any_case = f"(?i).*(?:{type_pattern})"
    weights = {name: int(patterns.starts(anywhere_in_any_case, name)) for name in set(layer_types)}
    return [weights[name] for name in layer_types]


def _uniform(layers: int, stages: int, writer: Release) -> list[int]:
    if layers <= stages:
        return [min(stage, layers) for stage in range(stages + 1)]
    per_stage, left_over = divmod(layers, stages)
    if writer.since(release.EVEN_UNIFORM_PARTITION):  # the first stages take one more each
        return [stage * per_stage + min(stage, left_over) for stage in range(stages + 1)]
    starts = [stage * per_stage for stage in range(stages)]  # the last stage takes all that are left over
    return [*starts, layers]


def _by_bisection(weights: Sequence[int], stages: int) -> list[int]:
    """Up to 0.12.4: stages are filled in turn to just under a limit, which is found by bisection.

    Whether that search lands on a whole number decides the result, so its arithmetic is kept exactly.
    """
    running_totals = list(accumulate(weights))
    low = running_totals[-1] / stages
    high = float(running_totals[-1])
    while high > low + _BISECTION_TOLERANCE:
        middle = low + (high - low) / 2
        if _filled_to(middle, running_totals, stages) is None:
            low = middle + _BISECTION_TOLERANCE
        else:
            high = middle
    bounds = _filled_to(high, running_totals, stages)
    if bounds is None:
        return [0] + [len(weights)] * stages
    return bounds


def _filled_to(limit: float, running_totals: list[int], stages: int) -> list[int] | None:
    """The boundaries if each stage takes layers up to this weight. None if the layers do not fit."""
    layers = len(running_totals)
    total = running_totals[-1]
    bounds = [0]
    reach = limit  # the running total at which the current stage is full
    while len(bounds) < stages:
        stop = bisect_left(running_totals, reach)
        if stop == layers:  # this stage takes all the rest, and the later ones stay empty
            if total - running_totals[bounds[-1]] >= limit:
                return None
            return bounds + [layers] * (stages + 1 - len(bounds))
        bounds.append(stop)
        reach = running_totals[stop - 1] + limit
    if reach < total:
        return None
    return [*bounds, layers]


class _Splits(NamedTuple):
    """The best split of the first n layers into some number of stages, for every n. Infinite if there is none."""

    heaviest: Array  # the weight of one stage
    lightest: Array
    last_cut: Array  # where the last stage starts


def _by_least_spread(weights: tuple[int, ...], stages: int) -> list[int]:
    """From 0.12.5: the heaviest and the lightest stage differ as little as DeepSpeed's search can find."""
    splits = _splits_by_stage_count(weights)
    weight_before = np.cumsum([0, *weights], dtype=np.float64)
    while len(splits) <= stages:
        splits.append(_with_one_more_stage(splits[-1], weight_before, len(splits)))
    bounds = [len(weights)]
    for count in range(stages, 0, -1):
        bounds.append(int(splits[count].last_cut[bounds[-1]]))
    return bounds[::-1]


@lru_cache(maxsize=4)
def _splits_by_stage_count(weights: tuple[int, ...]) -> list[_Splits]:
    """It starts with those into no stages, and grows as more are asked for."""
    heaviest = np.array([0] + [inf] * len(weights))
    return [_Splits(heaviest, np.full(len(heaviest), inf), np.zeros(len(heaviest), np.int64))]


def _with_one_more_stage(fewer: _Splits, weight_before: Array, stages: int) -> _Splits:
    """Each split extends a best one into one stage fewer. The arrays have a row for each end, and a column per cut."""
    size = len(weight_before)
    splits = _Splits(np.full(size, inf), np.full(size, inf), np.zeros(size, np.int64))
    possible_cuts = np.flatnonzero(np.isfinite(fewer.heaviest))
    for first_stop in range(stages, size, _ENDS_AT_A_TIME):
        stops = np.arange(first_stop, min(size, first_stop + _ENDS_AT_A_TIME))
        cuts = possible_cuts[possible_cuts < stops[-1]][::-1]  # among equals, the latest cut wins
        last_stage = weight_before[stops, None] - weight_before[cuts]
        heaviest = np.maximum(fewer.heaviest[cuts], last_stage)
        lightest = np.minimum(fewer.lightest[cuts], last_stage)
        best = np.where(cuts < stops[:, None], heaviest - lightest, inf).argmin(axis=1)
        rows = np.arange(len(stops))
        splits.heaviest[stops] = heaviest[rows, best]
        splits.lightest[stops] = lightest[rows, best]
        splits.last_cut[stops] = cuts[best]
    return splits
