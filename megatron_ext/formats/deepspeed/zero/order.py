"""Where the parameters of a group lie in its flat buffer, in stages 0 to 2."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from megatron_ext.core.geometry import Shape


def shuffled(names: Sequence[str], ranks: int) -> list[str]:
    """A group in the order that round_robin_gradients gives it over so many ranks."""
    return [names[position] for position in _round_robin_positions(len(names), ranks)]


def unshuffled(names: Sequence[str], ranks: int) -> list[str]:
    """The group's own order, from the one that `shuffled` gives."""
    name_at = dict(zip(_round_robin_positions(len(names), ranks), names))
    return [name_at[position] for position in sorted(name_at)]


def _round_robin_positions(count: int, ranks: int) -> list[int]:
    """With W ranks, positions 0, W, 2W... come first, then 1, W + 1... and so on."""
    positions: list[int] = []
    for first in range(min(ranks, count)):
        positions += range(first, count, ranks)
    return positions


def piece_numel(used_numel: int, ranks: int) -> int:
    """The elements that each rank has of a buffer in stages 1 and 2. It is padded until that number is even."""
    return 2 * -(-used_numel // (2 * ranks))


def offsets(names: Sequence[str], shapes: Mapping[str, Shape], gaps: Sequence[int] = ()) -> list[int]:
    """The element at which each parameter starts, and last the one at which the padding does.

    `gaps` are the elements left free after each parameter, to align the next.
    """
    starts = [0]
    for index, name in enumerate(names):
        gap = gaps[index] if index < len(gaps) else 0
        starts.append(starts[-1] + prod(shapes[name]) + gap)
    return starts
