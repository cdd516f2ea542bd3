"""Names the entries of a stage 0 optimizer that has one per parameter and knows them only by number.

An assignment must keep the model's order within each group and match every shape, and every master if
there are any. It is accepted only if it is the only one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

Fits = Callable[[int, str], bool]  # whether this entry can be this parameter
_STATES = 200_000


def _solve(groups: Sequence[Sequence[int]], units: Sequence[Sequence[str]], fits: Fits) -> list[dict[int, str]]:
    """Up to two assignments. A unit's parameters are all in the optimizer, or none are."""
    Trail = tuple[int, str, object] | None
    Paths = dict[tuple[int, ...], list[Trail]]
    paths: Paths = {(0,) * len(groups): [None]}
    left, wanted, visited = sum(map(len, units)), sum(map(len, groups)), 0
    for unit in units:
        taken = paths
        for name in unit:
            following: Paths = {}
            for cursors, trails in taken.items():
                for group, cursor in enumerate(cursors):
                    if cursor < len(groups[group]) and fits(groups[group][cursor], name):
                        moved = following.setdefault((*cursors[:group], cursor + 1, *cursors[group + 1 :]), [])
                        moved[:] = [*moved, *((groups[group][cursor], name, trail) for trail in trails)][:2]
            taken = following
        left -= len(unit)
        merged = {cursors: [*taken.get(cursors, []), *paths.get(cursors, [])][:2] for cursors in {**taken, **paths}}
        paths = {cursors: trails for cursors, trails in merged.items() if wanted - sum(cursors) <= left}
        visited += len(paths)
        if visited > _STATES:
            return []
    solutions = []
    for last in paths.get(tuple(map(len, groups)), []):
        solution, trail = {}, last
        while trail is not None:
            solution[trail[0]] = trail[1]
            trail = trail[2]  # type: ignore[assignment]
        solutions.append(solution)
    return solutions


def assign(
    groups: Sequence[Sequence[int]], decayed: set[int], names: Sequence[str], fits: Fits
) -> tuple[dict[int, str], str | None] | None:
    """The name of each entry, and what had to be assumed to make it unique. None if it stays open."""
    singly = [[name] for name in names]
    by_module = [list(found) for _, found in groupby(names, key=lambda name: name.rpartition(".")[0])]

    def fits_decay(entry: int, name: str) -> bool:
        return fits(entry, name) and not (entry in decayed and name.endswith("bias"))

    for units, test, assumption in (
        (singly, fits, None),
        (by_module, fits, "a layer's weight and bias are frozen together"),
        (by_module, fits_decay, "a layer's weight and bias are frozen together, and biases are not decayed"),
    ):
        solutions = _solve(groups, units, test)
        if len(solutions) == 1:
            return solutions[0], assumption
    return None
