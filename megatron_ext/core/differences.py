"""How two checkpoints, A and B, can differ, as data. wording/differences.py makes a line of each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class DifferenceKind(Enum):
    """Each has a row in wording/differences.py, which shows the facts that it needs."""

    # Something is on one side only.
    ONE_SIDED = auto()  # a tensor, a file or a whole model
    ONE_SIDED_STATE = auto()
    ONE_SIDED_OPTIMIZER = auto()

    # One state of a tensor.
    SHAPE_OR_DTYPE = auto()
    VALUES = auto()
    PRECISION = auto()  # the values differ, and agree once the wider side is rounded

    # Rows of the vocabulary that only one side has, by why they are more than padding.
    TOKEN_ROWS = auto()
    POSSIBLE_TOKEN_ROWS = auto()
    ZERO_ROWS = auto()
    UNTRAINED_ROWS = auto()

    # A value in the run state, by where it lies.
    ENTRY = auto()
    RANK_ENTRY = auto()
    OPTIMIZER_ENTRY = auto()
    FILE_ENTRY = auto()

    # A side file as a whole.
    FILE_BYTES = auto()
    UNREADABLE_FILE = auto()


@dataclass(frozen=True)
class Difference:
    """One place where A and B differ."""

    kind: DifferenceKind
    name: str = ""  # of the tensor, file or model
    state: str = ""  # of the tensor
    count: int = 0  # values that differ
    largest_gap: float = 0.0
    side: str = ""  # "A" or "B", for what only one of them has
    facts: Mapping[str, object] = field(default_factory=dict)  # whatever else its kind tells
    tag: str = ""  # of the model, in saves that hold several
