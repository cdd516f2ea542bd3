"""What an optimizer keeps besides its tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from megatron_ext.core.losses import Loss
from megatron_ext.core.notes import Note

Settings = dict[str, Any]


@dataclass(frozen=True)
class Group:
    """An optimizer's parameter group on one pipeline stage. Experts of all EP ranks are listed."""

    settings: Settings | None  # None if they were not saved
    names: tuple[str, ...]


@dataclass(frozen=True)
class LossScale:
    """The factor that keeps fp16 gradients from vanishing."""

    value: float
    dynamic: bool  # whether it falls after an overflow, and rises after a stretch without one
    history: Settings = field(default_factory=dict)  # the scaler's counts and settings, by DeepSpeed's and apex's names


@dataclass(frozen=True)
class OptimizerState:
    """What holds for the optimizer as a whole. The moments and counts lie with their parameters."""

    loss_scale: LossScale | None = None
    has_masters: bool = True  # False if it updates the model's own weights
    has_weights: bool = True  # False if only its masters were saved, and the weights are rounded from them
    weights_follow_masters: bool = True  # False if one may move without the other: ZenFlow, schedule-free eval()
    obstacle: Note | None = None  # why it is unknown whose the moments are
    incomplete: bool = False  # some state is tied to the source's own partitions, and no parameter has it
    losses_if_cut: tuple[Loss, ...] = ()  # what is lost unless the target has the source's own partitions
    conflict: Note | None = None  # what shows that it is from another save than the model
    damage: Note | None = None  # what shows that its masters and moments are wrong, and only the weights right
    losses: tuple[Loss, ...] = ()  # what any job that carries the state over would lose
    assumed_order: Loss | None = None  # set if the files do not prove which entry is which parameter's
    unknown_order: Loss | None = None  # set if they do not tell in which order a job lists each group's parameters
