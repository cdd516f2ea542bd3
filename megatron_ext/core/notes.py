"""Facts that a user should hear of. They travel as data, and wording/ makes sentences of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Note:
    """One thing to say, as a code and the facts that go into its sentence."""

    code: str  # its row in a table of wording/
    facts: Mapping[str, object] = field(default_factory=dict)

    @staticmethod
    def of(code: str, **facts: object) -> Note:
        """Facts are plain values: numbers, names, paths, and lists of them."""
        return Note(code, facts)


def distinct(items: Iterable[Item]) -> list[Item]:
    """Each note or loss once, in the order in which they came."""
    kept: list[Item] = []
    for item in items:
        if item not in kept:
            kept.append(item)
    return kept
