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

from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.release import Release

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
    return [int(patterns.starts(anywhere_in_any_case, name)) for name in layer_types]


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


class _Split(NamedTuple):
    """Some first layers, split into stages."""

    heaviest: float  # the weight of one stage
    lightest: float
    bounds: tuple[int, ...]


_IMPOSSIBLE = _Split(inf, inf, ())


def _by_least_spread(weights: tuple[int, ...], stages: int) -> list[int]:
    """From 0.12.5: the heaviest and the lightest stage differ as little as DeepSpeed's search can find."""
    for fewer in range(stages):  # fills the cache, which keeps the recursion shallow
        _best_splits(weights, fewer)
    return list(_best_splits(weights, stages)[-1].bounds)


@lru_cache(maxsize=1024)
def _best_splits(weights: tuple[int, ...], stages: int) -> list[_Split]:
    """The best split of the first n layers, for every n. Each extends a best split into one stage fewer."""
    if stages == 0:
        return [_Split(0, inf, (0,))] + [_IMPOSSIBLE] * len(weights)
    one_stage_fewer = _best_splits(weights, stages - 1)
    weight_before = [0, *accumulate(weights)]
    splits = [_IMPOSSIBLE] * stages
    for stop in range(stages, len(weights) + 1):
        best = _IMPOSSIBLE
        least_spread = inf
        for cut, earlier in enumerate(one_stage_fewer[:stop]):
            last_stage = weight_before[stop] - weight_before[cut]
            heaviest = max(earlier.heaviest, last_stage)
            lightest = min(earlier.lightest, last_stage)
            if heaviest - lightest <= least_spread:  # among equals, the latest cut wins
                least_spread = heaviest - lightest
                best = _Split(heaviest, lightest, (*earlier.bounds, stop))
        splits.append(best)
    return splits
