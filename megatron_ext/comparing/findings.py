"""What a comparison has found, and the words that all its parts use for the two sides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict, TypeVar

from megatron_ext.core.differences import Difference
from megatron_ext.core.notes import Note

Item = TypeVar("Item")


class Pair(NamedTuple):
    """The names under which A and B hold one tensor."""

    name_a: str
    name_b: str


class TensorGap(TypedDict):
    """How far one state of a tensor is apart. None stands for a distance that is not finite."""

    name: str
    state: str
    elements: int
    differing: int
    largest: float | None  # of the differences, in magnitude
    norm: float | None  # of the differences


@dataclass
class Findings:
    """What a comparison, or one part of it, has found."""

    differences: list[Difference] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # tensors whose shards cannot be matched up
    compared: int = 0  # tensors, counting each state
    gaps: list[TensorGap] = field(default_factory=list)  # of each that has the same shape on both sides

    def add(self, other: Findings) -> None:
        """Takes in what another part has found."""
        self.differences += other.differences
        self.notes += other.notes
        self.undecided += other.undecided
        self.compared += other.compared
        self.gaps += other.gaps


def side_name(is_a: bool) -> str:
    """What the user calls a side."""
    return "A" if is_a else "B"


def side_by_side(a: Sequence[Item], b: Sequence[Item]) -> Iterator[tuple[Item, Item]]:
    """Pairs rank with rank. Where one side has fewer, its last stands for the rest."""
    for index in range(max(len(a), len(b))):
        yield a[min(index, len(a) - 1)], b[min(index, len(b) - 1)]
