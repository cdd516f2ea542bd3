"""Searches for the names of an optimizer's numbered entries.

An assignment must keep the model's order within each group and match every shape, and every master if
there are any. It is accepted only if it is the only one.

The search takes the parameters in the model's order. Each is either frozen or the next entry of some group. It can take
the optimizers of several pipeline stages at once, and then goes on to a stage once the one before it is complete.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed.shards import Shapes

Fits = Callable[[int, str], bool]  # whether this entry can be this parameter's
_MOST_VISITS = 200_000  # after which the search gives up


class Assignment(NamedTuple):
    """The name of each entry, and what had to be assumed to make it the only possible one."""

    names: dict[int, str]
    assumption: Note | None = None


class Entry(NamedTuple):
    """What an entry shows of its parameter, besides the shape."""

    is_decayed: bool
    is_vector: bool | None  # None if it is empty


OptimizerEntries = list[list[Entry]]  # by group


class _Group(NamedTuple):
    """One group's entries, by their numbers."""

    numbers: range
    earlier_stages: int  # how many entries the stages before its own have


class _Attempt(NamedTuple):
    """One search, and what it assumes."""

    units: list[list[str]]  # the parameters, with those together that are frozen together
    fits: Fits
    assumption: Note | None


@dataclass(eq=False, slots=True)
class _Choice:
    """One entry's name, and through `earlier` all that were chosen before it."""

    entry: int
    name: str
    earlier: _Choice | None


_Progress = tuple[int, ...]  # how many entries of each group have a name
_Ways = dict[_Progress, list[_Choice | None]]  # the last choice of up to two ways there: two show that there is doubt


def assign(stages: Sequence[OptimizerEntries], shapes: Shapes, fits: Fits) -> Assignment | None:
    """The only way to name the entries, under as few assumptions as it takes. None if it stays open.

    The entries are numbered through all groups and stages. `shapes` has the parameters, in the model's order.
    """
    groups: list[_Group] = []
    entries: list[Entry] = []
    kinds_in_group: list[set[bool | None]] = []  # by entry: whether its group's filled ones are vectors
    for stage in stages:
        earlier_stages = len(entries)
        for group in stage:
            groups.append(_Group(range(len(entries), len(entries) + len(group)), earlier_stages))
            entries += group
            kinds_in_group += [{entry.is_vector for entry in group} - {None}] * len(group)

    def fits_with_undecayed_biases(entry: int, name: str) -> bool:
        return fits(entry, name) and not (entries[entry].is_decayed and name.endswith("bias"))

    def fits_its_group(entry: int, name: str) -> bool:
        kinds = kinds_in_group[entry]
        return fits(entry, name) and (not kinds or (len(shapes[name]) == 1) in kinds)

    def fits_in_emptiness(entry: int, name: str) -> bool:
        return fits_its_group(entry, name) and (entries[entry].is_vector is None) == (0 in shapes[name])

    one_by_one = [[name] for name in shapes]
    by_layer = [list(layer) for _, layer in groupby(shapes, key=lambda name: name.rpartition(".")[0])]
    attempts = [
        _Attempt(one_by_one, fits, None),
        _Attempt(by_layer, fits, Note.of("entries-matched-by-layer")),
        _Attempt(by_layer, fits_with_undecayed_biases, Note.of("entries-matched-by-layer-and-decay")),
    ]
    if any(entry.is_vector is None for entry in entries):
        attempts.append(_Attempt(one_by_one, fits_its_group, Note.of("entries-matched-by-dimensions")))
        attempts.append(_Attempt(one_by_one, fits_in_emptiness, Note.of("entries-matched-by-emptiness")))
    for attempt in attempts:
        solution = _only_solution(groups, attempt.units, attempt.fits)
        if solution is not None:
            return Assignment(solution, attempt.assumption)
    return None


def _only_solution(groups: Sequence[_Group], units: Sequence[Sequence[str]], fits: Fits) -> dict[int, str] | None:
    """The name of each entry, if one way alone fits. A unit's parameters are all in the optimizer, or none are."""
    start = (0,) * len(groups)
    goal = tuple(len(group.numbers) for group in groups)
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


def _advanced(ways: _Ways, name: str, groups: Sequence[_Group], fits: Fits) -> _Ways:
    """Every way to go on by giving this name to the next entry of some group."""
    advanced: _Ways = {}
    for progress, last_choices in ways.items():
        named_in_all = sum(progress)
        for group, named in enumerate(progress):
            numbers, earlier_stages = groups[group]
            if named == len(numbers) or named_in_all < earlier_stages:
                continue
            entry = numbers[named]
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
