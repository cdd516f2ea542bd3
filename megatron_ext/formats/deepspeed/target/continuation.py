"""Keeps a run's place in its data and its schedule when DP changes.

Megatron and GPT-NeoX state the global batch, and stop if it does not divide. Trainer and Lightning state only each
rank's share of it, and work out from their step count where they were: under another global batch, the wrong place.
"""

from __future__ import annotations

from typing import Any

from megatron_ext.core.checkpoint import Wrapper
from megatron_ext.core.errors import choices
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.formats.deepspeed import batch as batches
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.batch import Batch
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.wrappers import trainer_folder

_COUNTS_ITS_OWN_STEPS = (Wrapper.TRAINER, Wrapper.LIGHTNING)
_BATCH_PROGRESS = "epoch_loop.batch_progress"


def _drops_last_batch(source: DeepSpeedCheckpoint) -> bool:
    """Then the length of Trainer's epoch depends on the samples that all ranks take in one forward pass."""
    save = source.location.save
    if save is None or source.wrapper != Wrapper.TRAINER:
        return False
    return trainer_folder.argument(save, "dataloader_drop_last") is True


def target_batch(source: DeepSpeedCheckpoint, replicas: int) -> Batch | None:
    """The source's global batch on this many replicas. Lightning counts forward passes, so it keeps their number."""
    old = batches.of(source)
    is_lightning = source.wrapper == Wrapper.LIGHTNING
    return old.on(replicas, keep_accumulation=is_lightning or _drops_last_batch(source)) if old else None


def _with_passes_recounted(state: dict[str, Any], old: Batch, new: Batch) -> dict[str, Any]:
    """Lightning's position is a count of forward passes, in the epoch and in all."""
    loops = run_state.section(state, "loops")
    fit_loop = run_state.section(loops, "fit_loop")
    progress = dict(run_state.section(fit_loop, _BATCH_PROGRESS))
    if not progress:
        return state
    for span in ("total", "current"):
        counts = run_state.section(progress, span)
        # A save in the middle of a pass has counted it as begun, and not yet as completed.
        begun = max(counts.values(), default=0)
        recounted = -(-begun * new.accumulation // old.accumulation)
        progress[span] = {key: recounted - (begun - count) for key, count in counts.items()}
    return {**state, "loops": {**loops, "fit_loop": {**fit_loop, _BATCH_PROGRESS: progress}}}


def _undividable(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, samples: int) -> DeepSpeedCheckpoint:
    replicas = batches.replicas_of(target)
    what = f"The global batch of {samples} no longer divides by DP {replicas}."
    wrapper = source.wrapper
    if wrapper is None or wrapper not in _COUNTS_ITS_OWN_STEPS:
        return target.noting(f"{what} Change the global batch, or DP.")
    nearest = sorted(sorted(batches.divisors(samples), key=lambda dp: abs(dp - replicas))[:6])
    return target.losing(
        Loss(
            LossName.GLOBAL_BATCH,
            f"{what} With another batch, {wrapper.value} resumes at another place in its data and its schedule.",
            f"DP {choices(nearest)} keeps it.",
        )
    )


def continued(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """`target` has its run state already. Records the loss if no launch can continue the run where it was."""
    old_replicas, replicas = batches.replicas_of(source), batches.replicas_of(target)
    samples = batches.global_size(source)
    if samples is None:
        if replicas == old_replicas or not target.optimizer or not source.is_run:
            return target
        return target.noting(
            f"DP goes from {old_replicas} to {replicas}, and the save does not record its batch. To keep the global "
            f"batch, multiply the samples that each rank takes in a step by {old_replicas}/{replicas}."
        )
    if samples % replicas:
        return _undividable(source, target, samples)
    old, new = batches.of(source), target_batch(source, replicas)
    is_lightning = source.wrapper == Wrapper.LIGHTNING
    if old and new and new.accumulation != old.accumulation and _drops_last_batch(source):
        what = f"Under dataloader_drop_last, an epoch at DP {replicas} may have another number of steps."
        remedy = f"A DP that divides {old.micro * old.replicas} keeps it."
        return target.losing(Loss(LossName.GLOBAL_BATCH, what, remedy))
    if is_lightning and old and new and new.accumulation != old.accumulation:
        ranks = {
            rank: [_with_passes_recounted(state, old, new) for state in states]
            for rank, states in target.native.ranks.items()
        }
        return target.with_native(ranks=ranks)
    if old and new and new.micro < old.micro and source.wrapper not in _COUNTS_ITS_OWN_STEPS:
        return target.noting(
            f"The global batch of {samples} no longer divides by micro batch {old.micro} x DP {replicas}. "
            f"Use a micro batch of {new.micro}."
        )
    return target
