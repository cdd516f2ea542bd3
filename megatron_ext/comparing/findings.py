"""What one part of a comparison found."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Findings:
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # tensors whose shards cannot be matched up
    compared: int = 0  # tensors, counting each state

    def add(self, other: Findings) -> None:
        self.differences += other.differences
        self.notes += other.notes
        self.undecided += other.undecided
        self.compared += other.compared


def only_in(subject: str, in_a: bool) -> str:
    return f"{subject}: only in {'A' if in_a else 'B'}"
