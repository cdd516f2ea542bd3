"""Searches for the names of an optimizer's numbered entries.

An assignment must keep the model's order within each group and match every shape, and every master if
there are any. It is accepted only if it is the only one.

The search takes the parameters in the model's order. Each is either frozen or the next entry of some group.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from megatron_ext.core.notes import Note

Fits = Callable[[int, str], bool]  # whether this entry can be this parameter's
_MOST_VISITS = 200_000  # after which the search gives up


class Assignment(NamedTuple):
    """The name of each entry, and what had to be assumed to make it the only possible one."""

    names: dict[int, str]
    assumption: Note | None = None


@dataclass(eq=False, slots=True)
class _Choice:
    """One entry's name, and through `earlier` all that were chosen before it."""

    entry: int
    name: str
    earlier: _Choice | None


_Progress = tuple[int, ...]  # how many entries of each group have a name
_Ways = dict[_Progress, list[_Choice | None]]  # the last choice of up to two ways there: two show that there is doubt


def assign(groups: Sequence[Sequence[int]], decayed: set[int], names: Sequence[str], fits: Fits) -> Assignment | None:
    """The only way to name the entries, under as few assumptions as it takes. None if it stays open.

    `groups` has each group's entries, `decayed` those with weight decay, and `names` the model's parameters.
    """
    one_by_one = [[name] for name in names]
    solution = _only_solution(groups, one_by_one, fits)
    if solution is not None:
        return Assignment(solution)

    by_layer = [list(layer) for _, layer in groupby(names, key=lambda name: name.rpartition(".")[0])]
    solution = _only_solution(groups, by_layer, fits)
    if solution is not None:
        return Assignment(solution, Note.of("entries-matched-by-layer"))

    def fits_with_undecayed_biases(entry: int, name: str) -> bool:
        return fits(entry, name) and not (entry in decayed and name.endswith("bias"))

    solution = _only_solution(groups, by_layer, fits_with_undecayed_biases)
    if solution is not None:
        return Assignment(solution, Note.of("entries-matched-by-layer-and-decay"))
    return None


def _only_solution(
    groups: Sequence[Sequence[int]], units: Sequence[Sequence[str]], fits: Fits
) -> dict[int, str] | None:
    """The name of each entry, if one way alone fits. A unit's parameters are all in the optimizer, or none are."""
    start = (0,) * len(groups)
    goal = tuple(len(entries) for entries in groups)
    entry_count = sum(goal)
    names_to_come = sum(len(unit) for unit in units)
    ways: _Ways = {start: [None]}
    visits = 0
    for unit in units:
        if_trained = ways
        for name in unit:
            if_trained = _advanced(if_trained, name, groups, fits)
        names_to_come -= len(unit)
        ways = _merged(if_trained, ways, fewest_named=entry_count - names_to_come)
        visits += len(ways)
        if visits > _MOST_VISITS:
            return None

    solutions = ways.get(goal, [])
    if len(solutions) != 1:
        return None
    return _names_chosen(solutions[0])


def _advanced(ways: _Ways, name: str, groups: Sequence[Sequence[int]], fits: Fits) -> _Ways:
    """Every way to go on by giving this name to the next entry of some group."""
    advanced: _Ways = {}
    for progress, last_choices in ways.items():
        for group, named in enumerate(progress):
            if named == len(groups[group]):
                continue
            entry = groups[group][named]
            if not fits(entry, name):
                continue
            further = (*progress[:group], named + 1, *progress[group + 1 :])
            ways_there = advanced.setdefault(further, [])
            for earlier in last_choices:
                if len(ways_there) < 2:
                    ways_there.append(_Choice(entry, name, earlier))
    return advanced


def _merged(if_trained: _Ways, if_frozen: _Ways, fewest_named: int) -> _Ways:
    """Both sets of ways, less those that have named too few entries to reach the goal."""
    merged = {}
    for progress in if_trained | if_frozen:
        if sum(progress) >= fewest_named:
            ways_there = if_trained.get(progress, []) + if_frozen.get(progress, [])
            merged[progress] = ways_there[:2]
    return merged


def _names_chosen(last: _Choice | None) -> dict[int, str]:
    names = {}
    choice = last
    while choice is not None:
        names[choice.entry] = choice.name
        choice = choice.earlier
    return names
