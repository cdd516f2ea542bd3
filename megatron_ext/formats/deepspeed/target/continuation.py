"""Keeps a run's place in its data and its schedule when DP changes.

Megatron and GPT-NeoX state the global batch, and stop if it does not divide. Trainer and Lightning state only each
rank's share of it, and work out from their step count where they were: under another global batch, the wrong place.
"""

from __future__ import annotations

from megatron_ext.containers import torch_read
from megatron_ext.core.checkpoint import Wrapper
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import batch as batches
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import rank_state
from megatron_ext.formats.deepspeed.target.rank_state import ModelFile
from megatron_ext.formats.deepspeed.zero import zenflow
from megatron_ext.formats.deepspeed.zero.write import divide_rounding_up
from megatron_ext.storage import folders
from megatron_ext.trainers.batch import Batch, nearest_degrees
from megatron_ext.trainers.wrappers import run_files, schedulers, trainer_folder
from megatron_ext.trainers.wrappers.run_files import COUNTS_ITS_OWN_STEPS

_BATCH_PROGRESS = "epoch_loop.batch_progress"


def changed_batch(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> Batch | None:
    """The batch settings that keep the global batch, if DP has changed and any do."""
    replicas = batches.replicas_of(target)
    if replicas == batches.replicas_of(source):
        return None
    return _batch_on(source, replicas)


def continued(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Lets the target resume where the source was, or records the loss if no launch can.

    `target` has its run state already.
    """
    replicas = batches.replicas_of(target)
    pace = run_files.scheduler_pace(source, _scheduler_of(source), batches.replicas_of(source), replicas)
    target = target.noting(*pace.notes).losing(*pace.losses)
    samples = batches.global_size(source)
    if samples is None:
        return _with_unknown_batch(source, target)
    if samples % replicas:
        return _with_indivisible_batch(source, target, samples)

    old = batches.of(source)
    new = _batch_on(source, replicas)
    if old is None or new is None:
        return target
    if new.accumulation != old.accumulation:
        if _drops_last_batch(source):
            why = Note.of("epoch-length-may-change", dp=replicas, samples_per_pass=old.micro * old.replicas)
            return target.losing(Loss(LossName.GLOBAL_BATCH, why))
        if source.wrapper == Wrapper.LIGHTNING:
            return rank_state.changed_alike(target, lambda state: _with_passes_recounted(state, old, new))
    if new.micro < old.micro and source.wrapper not in COUNTS_ITS_OWN_STEPS:
        note = Note.of("micro-batch-shrinks", samples=samples, dp=replicas, old_micro=old.micro, new_micro=new.micro)
        return target.noting(note)
    return target


def _scheduler_of(source: DeepSpeedCheckpoint) -> object:
    """The one that Accelerate keeps beside the tag folder. The engine steps any other once for each update."""
    if source.wrapper != Wrapper.ACCELERATE or source.location.save is None:
        return None
    path = source.location.save / schedulers.file_name(source.wrapper)
    return torch_read.load(path) if folders.is_file(path) else None


def _batch_on(source: DeepSpeedCheckpoint, replicas: int) -> Batch | None:
    """The source's global batch on this many replicas. Lightning counts forward passes, so it keeps their number."""
    batch = batches.of(source)
    if batch is None:
        return None
    keep_accumulation = source.wrapper == Wrapper.LIGHTNING or _drops_last_batch(source)
    if zenflow.is_on(source.native.run):  # its update_interval takes the place of any other accumulation
        keep_accumulation = True
    return batch.on(replicas, keep_accumulation=keep_accumulation)


def _drops_last_batch(source: DeepSpeedCheckpoint) -> bool:
    """Then the length of Trainer's epoch depends on the samples that all ranks take in one forward pass."""
    save = source.location.save
    if save is None or source.wrapper != Wrapper.TRAINER:
        return False
    return trainer_folder.drops_last_batch(save)


def _with_unknown_batch(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    source_dp = batches.replicas_of(source)
    target_dp = batches.replicas_of(target)
    if source_dp == target_dp or not target.optimizer or not source.is_run:
        return target
    return target.noting(Note.of("batch-not-recorded", source_dp=source_dp, target_dp=target_dp))


def _with_indivisible_batch(
    source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, samples: int
) -> DeepSpeedCheckpoint:
    replicas = batches.replicas_of(target)
    wrapper = source.wrapper
    if wrapper is None or wrapper not in COUNTS_ITS_OWN_STEPS:
        return target.noting(Note.of("batch-does-not-divide", samples=samples, dp=replicas))
    nearest = nearest_degrees(samples, replicas)
    why = Note.of("place-in-data-lost", samples=samples, dp=replicas, wrapper=wrapper.value, valid_degrees=nearest)
    return target.losing(Loss(LossName.GLOBAL_BATCH, why))


def _with_passes_recounted(state: ModelFile, old: Batch, new: Batch) -> ModelFile:
    """Lightning's position is a count of forward passes, in the epoch and in all."""
    loops = run_state.section(state, "loops")
    fit_loop = run_state.section(loops, "fit_loop")
    progress = dict(run_state.section(fit_loop, _BATCH_PROGRESS))
    if not progress:
        return state
    for span in ("total", "current"):
        counts = run_state.section(progress, span)
        # A save in the middle of a pass has counted it as begun, and not yet as completed.
        old_begun = max(counts.values(), default=0)
        new_begun = divide_rounding_up(old_begun * new.accumulation, old.accumulation)
        progress[span] = {key: new_begun - (old_begun - count) for key, count in counts.items()}
    fit_loop = {**fit_loop, _BATCH_PROGRESS: progress}
    loops = {**loops, "fit_loop": fit_loop}
    return {**state, "loops": loops}
