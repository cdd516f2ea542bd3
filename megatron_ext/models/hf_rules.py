"""The rules by which transformers 5 turns the names in a model's files into those in memory, and back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_ext.models import hf_table
from megatron_ext.models.hf_table import Part

# What a rule does on loading. Any other word is transformers' name for an operation that we do not have.
RENAME = "rename"
OLD_PREFIX = "old prefix"  # a renaming that saving does not undo
LEVEL = "level"  # removes the 'vision_model.' or 'text_model.' that version 4 has in a CLIP tower
STACK = "stack"  # stacks the experts' matrices, each expert's one below the other
CHUNK = "chunk"  # cuts the rows into equal parts
ORIENT = "orient"  # transposes each expert's matrix, unless it has the model's shape already
_RENAMINGS = (RENAME, OLD_PREFIX, LEVEL)


class Side(NamedTuple):
    """A rule's names on disk, or in memory."""

    patterns: Sequence[str]  # regular expressions that find them
    texts: Sequence[str]  # what stands in place of the other side's match. '\1' is its group, '*' an expert's number


class Found(NamedTuple):
    """Where a rule's pattern lies in a name."""

    which: int  # of the side's patterns
    before: str
    match: re.Match[str]

    def replaced_by(self, text: str) -> str:
        """The name with this in place of the match."""
        match = self.match
        if r"\1" in text:
            text = text.replace(r"\1", match[1])
        return self.before + match.string[: match.start()] + text + match.string[match.end() :]


@dataclass(frozen=True, eq=False)
class Rule:
    """One step from the files to memory."""

    action: str
    disk: Side
    memory: Side
    path: str = ""  # of the model whose rule it is
    scopes: tuple[str, ...] = ("",)  # it holds for what follows the first of these with which a name begins

    def find(self, side: Side, name: str) -> Found | None:
        """Looks for one side's patterns in a name."""
        scope = next((scope for scope in self.scopes if name.startswith(scope)), None)
        if scope is None:
            return None
        for which, pattern in enumerate(side.patterns):
            if match := re.search(pattern, name[len(scope) :]):
                return Found(which, scope, match)
        return None


def _scopes(path: str, base_prefix: str) -> tuple[str, ...]:
    """An inner model is found with or without the base model's prefix."""
    if not path:
        return ("",)
    below = f"{path.removeprefix(base_prefix)}.".removeprefix(".")
    return (f"{base_prefix}.{below}".removeprefix("."), below)


def _recorded(key: str, path: str = "", base_prefix: str = "") -> Iterator[Rule]:
    table = hf_table.facts()
    for number in table["rules_of"][key]:
        action, disk_patterns, disk_texts, memory_patterns, memory_texts = table["rules"][number]
        disk = Side(disk_patterns, disk_texts)
        memory = Side(memory_patterns, memory_texts)
        yield Rule(action, disk, memory, path, _scopes(path, base_prefix))


def _rules_of(parts: Sequence[Part]) -> Iterator[Rule]:
    """A class's own rules go before those of its model_type. None is taken again below a model that has taken it."""
    recorded = hf_table.facts()["rules_of"]
    taken: set[tuple[str, str]] = set()  # a class or a type, and the path of the model that took its rules
    types: dict[object, str] = {}  # by config: a model that gets its holder's config has that one's type
    for part in parts:
        name = part.model_class.name
        model_type = types.setdefault(part.path if part.keys is None else part.keys, part.model_class.model_type)
        key = name if name in recorded else model_type
        above = {what for what, path in taken if not path or part.path.startswith(f"{path}.")}
        if key in recorded and not above & {name, key}:
            taken |= {(name, part.path), (key, part.path)}
            yield from _recorded(key, part.path, parts[0].model_class.prefix)


def _in_turn(name: str, steps: Iterable[tuple[Rule, Side, Side]]) -> str:
    for rule, old, new in steps:
        if found := rule.find(old, name):
            name = found.replaced_by(new.texts[0])
    return name


def numberless(name: str) -> str:
    """The name with '#' for the number of each layer or expert."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


class Rules:
    """All rules of one model. On loading, each renaming has its turn, and then at most one conversion."""

    def __init__(self, parts: Sequence[Part]) -> None:
        rules = list(_rules_of(parts))
        self.renamings = [rule for rule in rules if rule.action in _RENAMINGS]
        self.conversions = [rule for rule in rules if rule.action not in _RENAMINGS]
        self._loading = [(rule, rule.disk, rule.memory) for rule in (*self.renamings, *_recorded("legacy"))]
        self._flat = parts[0].model_class.flat
        self.has_levels = any(map(self._is_level, self.renamings))

    def loaded(self, name: str) -> str:
        """A name on disk after the renamings."""
        return _in_turn(name, self._loading)

    def saved(self, name: str, with_levels: bool) -> str:
        """A name with the renamings undone."""
        steps = []
        for rule in reversed(self.renamings):
            if rule.action == RENAME or (with_levels and self._is_level(rule)):
                steps.append((rule, rule.memory, rule.disk))
        return _in_turn(name, steps)

    def _is_level(self, rule: Rule) -> bool:
        """Whether the rule removes a level that transformers 4 needs."""
        return rule.action == LEVEL and rule.path not in self._flat

    def on_loading(self, name: str) -> tuple[Rule, Found] | None:
        """The conversion that takes a name after the renamings."""
        for rule in self.conversions:
            if found := rule.find(rule.disk, name):
                return rule, found
        return None

    def on_saving(self, name: str) -> tuple[Rule, Found] | None:
        """The conversion that gave a name in memory."""
        for rule in reversed(self.conversions):
            if found := rule.find(rule.memory, name):
                return rule, found
        return None
