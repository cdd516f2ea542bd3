"""What a job cannot carry over. docs/safety.md has the table of names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.notes import Note


class LossName(str, Enum):
    """The names that --accept-loss takes."""

    OPTIMIZER_STATE = "optimizer-state"  # moments, step counts or group settings that the job will not get back
    FROZEN_WEIGHTS = "frozen-weights"  # frozen weights or buffers that the target's loader skips
    RANK_STATE = "rank-state"  # state that differs between ranks, and cannot be cut for the new ones
    GLOBAL_BATCH = "global-batch"  # a DP at which the run cannot keep its batch, and so its place in the data
    SCHEDULER = "scheduler"  # a schedule that only the source's trainer can go on with
    ROTARY_SCALING = "rotary-scaling"  # a scaling that differs from the one built into the trainer
    BEST_CHECKPOINT = "best-checkpoint"  # Trainer's record of the best save so far
    RANDOM_STREAMS = "random-streams"  # dropout streams that ranks would share
    UNKNOWN_LAYOUT = "unknown-layout"  # a layout that the files do not tell, and that we would have to assume


@dataclass(frozen=True)
class Loss:
    """Something of the source that the job which loads the result would not get."""

    name: LossName
    why: Note  # its code names a row of a LOSSES table in wording/


AcceptedLosses = Sequence[str] | str | None


def accepted_names(given: AcceptedLosses) -> frozenset[LossName]:
    """The names that the user gave, one by one or with commas between them."""
    items = [given] if isinstance(given, str) else given or []
    if not isinstance(items, (list, tuple, set, frozenset)) or not all(isinstance(item, str) for item in items):
        raise CheckpointError(f"accept_loss takes a name or a list of names, not {given!r}.")
    known = {name.value: name for name in LossName}
    accepted = set()
    for item in items:
        for word in item.replace(",", " ").split():
            name = known.get(word.lower().replace("_", "-"))
            if name is None:
                raise CheckpointError(f"--accept-loss takes {choices(known)}, not '{word}'.")
            accepted.add(name)
    return frozenset(accepted)
