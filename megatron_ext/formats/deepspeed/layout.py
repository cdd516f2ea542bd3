"""What DeepSpeed's reader knows about a save beyond the neutral checkpoint, and its writer needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint, Rename
from megatron_ext.core.losses import Loss
from megatron_ext.core.optimizer import Settings
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.trainers.megatron.model import Model

NATIVE, UNIVERSAL = "native", "universal"  # the two formats that have this layout


class Form(str, Enum):
    """The DeepSpeed class that wraps the optimizer, which decides how its state is saved."""

    ZERO = "DeepSpeedZeroOptimizer"
    BF16 = "BF16_Optimizer"
    ZERO3 = "DeepSpeedZeroOptimizer_Stage3"
    FLAT = "FP16_Optimizer"
    SHAPED = "FP16_UnfusedOptimizer"
    PLAIN = "none"


@dataclass(frozen=True)
class ZeroLayout:
    """How the optimizer's state is cut up and ordered."""

    form: Form | None = None  # None if no optimizer was saved
    extras: Settings = field(default_factory=dict)  # clip_grad, overflow and keys that we do not know
    round_robin: bool = False
    aligned: bool = False
    sub_group_size: int = 10**9
    order_unknown: Loss | None = None  # set if stage 3 cut a group up by dtype, and the group's own order is unknown
    counts_on_last: bool = False  # FusedAdam with an entry for each parameter counts steps in a group's last alone
    nested_entries: bool = False  # bitsandbytes keeps an entry's tensors in a dict of their own
    offloaded: bool = False  # the optimizer runs on the CPU, which changes how Muon keeps its momentum
    # The state_dict of each rank's torch optimizer, by model-parallel rank and then by DP rank or, in stage 0, EP rank.
    # Kept only where cutting the state anew would change it. A target that still has them writes them as they are.
    as_saved: Mapping[int, Sequence[dict[str, Any]]] = field(default_factory=dict, compare=False)


RankStates = dict[tuple[int, int], list[dict[str, Any]]]  # (pp, tp) -> model files by DP rank, less the weights


@dataclass(frozen=True)
class SaveLayout:
    """The `native` part of a DeepSpeed checkpoint."""

    release: Release
    modules: Modules
    args: dict[str, Any] = field(default_factory=dict)  # the trainer's, with what the user supplied on top
    model: Model | None = None
    stages: list[list[str]] = field(default_factory=list)  # the tensors of each pipeline stage
    zero_stage: int | None = None
    zero: ZeroLayout = ZeroLayout()
    ranks: RankStates = field(default_factory=dict)

    @property
    def run(self) -> dict[str, Any]:
        """The first rank's model file."""
        return self.ranks[0, 0][0] if self.ranks else {}

    def renamed(self, new_name: Rename, new_owner: Rename) -> SaveLayout:
        stages = [[owner for name in names if (owner := new_owner(name))] for names in self.stages]
        return replace(self, modules=self.modules.renamed(new_name), stages=stages)

    def stages_holding(self, name: str) -> list[int]:
        return [stage for stage, names in enumerate(self._stage_sets) if name in names]

    @cached_property
    def _stage_sets(self) -> list[set[str]]:
        return [set(names) for names in self.stages]


DeepSpeedCheckpoint = Checkpoint[SaveLayout]


def is_adopted(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether another trainer saved it, so that its location holds none of DeepSpeed's files."""
    return checkpoint.format not in (NATIVE, UNIVERSAL)
