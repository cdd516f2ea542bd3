"""What a format tells `diff` about a checkpoint, so that it can be held against one of any other format."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.trainers import torch_optimizer

Entries = Mapping[str, Any]  # unpickled data, under the trainer's own keys


@dataclass(frozen=True)
class Comparable:
    """A checkpoint, with what is needed to match its tensors with another's."""

    checkpoint: Checkpoint
    roles: Mapping[str, str] | None = None  # by name, for the tensors that have one. None if the trainer is unknown
    input_embeddings: Collection[str] = ()  # those that are not tied to the head, and so give no logits
    unscale_moments: Callable[[Checkpoint], Checkpoint] | None = None  # set if a loss scale is left in its moments


@dataclass(frozen=True)
class RunState:
    """What a run is resumed from besides its tensors, without what only describes the layout."""

    ranks: Mapping[tuple[int, int], Sequence[Entries]] = field(default_factory=dict)  # [stage, TP rank][DP rank]
    private_keys: Collection[str] = ()  # of the entries that each rank keeps for itself, such as its generators
    keys_by_dp_rank: Collection[str] = ()  # of the entries that are lists with an item for each DP rank
    optimizer_steps: Mapping[str, int] = field(default_factory=dict)  # by parameter
    uncut_state: Entries = field(default_factory=dict)  # optimizer state that is tied to the ranks that saved it
    settings: Entries | None = None  # the trainer's, if it records them in files of their own
    side_files: Mapping[str, Path] = field(default_factory=dict)  # by names that do not depend on the tag
    optional_settings: Collection[str] = ()  # the keys of a group that count only if both sides have them

    @staticmethod
    def of_portable(checkpoint: Checkpoint) -> RunState:
        """From the neutral fields alone, for a checkpoint that has all of its run in those."""
        entries = {key: value for key, value in checkpoint.client_state.items() if value != {}}  # DCP drops those
        entries["step"] = checkpoint.progress.step
        entries["scheduler"] = checkpoint.progress.scheduler
        return RunState(
            ranks={(0, 0): [entries]},
            optimizer_steps=torch_optimizer.step_counts(checkpoint),
            side_files=checkpoint.side_files,
            optional_settings=torch_optimizer.OPTIONAL_SETTINGS,
        )
