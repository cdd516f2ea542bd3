"""What a job must know before it carries an optimizer's state over."""

from __future__ import annotations

from megatron_ext.core.checkpoint import Checkpoint, NativeT
from megatron_ext.core.errors import CheckpointError
from megatron_ext.wording import sentences


def carried_over(checkpoint: Checkpoint[NativeT], keeps_entries: bool = False) -> Checkpoint[NativeT]:
    """Refuses state that cannot be carried over, and records what would be lost.

    `keeps_entries`: the target numbers its entries as the source does, so it does not matter whose they are.
    """
    if checkpoint.unusable_optimizer:
        return checkpoint.losing(checkpoint.unusable_optimizer)
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return checkpoint
    if optimizer.obstacle:
        raise CheckpointError(sentences.sentence(optimizer.obstacle))
    if optimizer.assumed_order and not keeps_entries:
        checkpoint = checkpoint.losing(optimizer.assumed_order)
    return checkpoint.losing(*optimizer.losses)
