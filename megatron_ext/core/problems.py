"""What can be wrong with one checkpoint, as data. wording/ makes sentences of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT


class FaultKind(Enum):
    """The values are what `verify --json` prints."""

    FILE = "file"  # a file cannot be opened
    CRC = "crc"  # its bytes are not those that were saved
    STRUCTURE = "structure"  # the files do not make one save
    MISMATCH = "mismatch"  # a weight disagrees with its master, or with a second copy
    DRIFT = "drift"  # replicas differ
    NOT_FINITE = "not finite"


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a checkpoint."""

    kind: FaultKind
    subject: str  # the file or tensor
    why: Note


class Between(Enum):
    """The ranks that each keep a copy of a tensor."""

    TP_RANKS = "tp"
    DP_RANKS = "dp"
    STAGES = "pp"


@dataclass(frozen=True)
class Drift:
    """How far the replicas of one parameter have moved apart."""

    name: str
    largest_gaps: dict[str, float]  # for each state that differs
    between: Between

    @property
    def telling_state(self) -> str:
        """The state that says most about it: the master, else the weight, else the moment that differs most."""
        for state in (MASTER, WEIGHT):
            if state in self.largest_gaps:
                return state
        return max(self.largest_gaps, key=lambda state: self.largest_gaps[state])

    @property
    def gap_in_value(self) -> float:
        """How far the parameter's own value has moved. 0 if only moments have."""
        if MASTER in self.largest_gaps:
            return self.largest_gaps[MASTER]
        return self.largest_gaps.get(WEIGHT, 0)
