"""Where DeepSpeed puts the stage boundaries. Both of its methods changed once, so the release matters."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import inf

from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.release import Release


def _uniform(count: int, stages: int, writer: Release) -> list[int]:
    if count <= stages:
        return [min(stage, count) for stage in range(stages + 1)]
    size, rest = divmod(count, stages)
    if writer.since(release.EVEN_UNIFORM_PARTITION):
        return [stage * size + min(stage, rest) for stage in range(stages + 1)]
    return [*(stage * size for stage in range(stages)), count]


def _by_bisection(weights: Sequence[int], stages: int) -> list[int]:
    """Up to 0.12.4: stages are filled in turn to just under a limit, found by bisection to within 0.001.

    Whether that search lands on a whole number decides the result, so its arithmetic is kept exactly.
    """
    sums, count = list(accumulate(weights)), len(weights)

    def fill(limit: float) -> list[int] | None:
        bounds, reach = [0], limit
        while len(bounds) < stages:
            bounds.append(bisect_left(sums, reach))
            if bounds[-1] == count:
                fits = sums[-1] - sums[bounds[-2]] < limit
                return bounds + [count] * (stages + 1 - len(bounds)) if fits else None
            reach = sums[bounds[-1] - 1] + limit
        return [*bounds, count] if reach >= sums[-1] else None

    low, high = sums[-1] / stages, float(sums[-1])
    while high > low + 0.001:
        middle = low + (high - low) / 2
        low, high = (low, middle) if fill(middle) else (middle + 0.001, high)
    return fill(high) or [0] + [count] * stages


@lru_cache(maxsize=1024)
def _least_spread(weights: tuple[int, ...], stages: int) -> list[tuple[float, float, tuple[int, ...]]]:
    """From 0.12.5. For every prefix of the layers: heaviest stage, lightest stage and boundaries.

    Each extends the best answer for one stage fewer. Among equals, the latest cut wins.
    """
    if stages == 0:
        return [(0, inf, (0,))] + [(inf, inf, ())] * len(weights)
    shorter, sums = _least_spread(weights, stages - 1), [0, *accumulate(weights)]
    table: list[tuple[float, float, tuple[int, ...]]] = [(inf, inf, ())] * stages
    for stop in range(stages, len(weights) + 1):
        options = [
            (max(heavy, sums[stop] - sums[cut]), min(light, sums[stop] - sums[cut]), bounds)
            for cut, (heavy, light, bounds) in enumerate(shorter[:stop])
        ]
        heavy, light, bounds = min(reversed(options), key=lambda option: option[0] - option[1])
        table.append((heavy, light, (*bounds, stop)))
    return table


def counted(layer_types: Sequence[str], method: str) -> list[int]:
    """1 for each layer that the method counts."""
    if method.lower() == "uniform":
        return [1] * len(layer_types)
    if not method.lower().startswith("type:"):
        raise CheckpointError(
            f"Cannot work out the stages of partition method '{method}'. "
            "Give the boundaries that the trainer prints with --pipeline-parts."
        )
    pattern = f"(?i).*(?:{method.split(':')[1]})"
    return [int(patterns.starts(pattern, name)) for name in layer_types]


def boundaries(layer_types: Sequence[str], method: str, stages: int, writer: Release) -> list[int]:
    """Stage s runs layers result[s] to result[s + 1], those without parameters included."""
    if stages == 1:
        return [0, len(layer_types)]
    weights = counted(layer_types, method)
    if method.lower() == "uniform" or len(weights) <= stages:
        return _uniform(len(weights), stages, writer)
    if writer.since(release.EXACT_BALANCED_PARTITION):
        for fewer in range(stages):  # fills the cache, which keeps the recursion shallow
            _least_spread(tuple(weights), fewer)
        return list(_least_spread(tuple(weights), stages)[-1][2])
    return _by_bisection(weights, stages)
