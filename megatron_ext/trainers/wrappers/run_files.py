"""Takes what lies around a model and its optimizer to another job: the batch, the scheduler, the generators."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.core import quoting
from megatron_ext.core.checkpoint import Checkpoint, Edited, NativeT, Wrapper
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale
from megatron_ext.core.parameter import Kind
from megatron_ext.core.plan import Plan
from megatron_ext.storage.files import copy_file
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.batch import Batch, nearest_degrees, shared_out
from megatron_ext.trainers.wrappers import generator_files, schedulers, trainer_folder

SCALER = "scaler.pt"  # Trainer's and Accelerate's
COUNTS_ITS_OWN_STEPS = (Wrapper.TRAINER, Wrapper.LIGHTNING)  # and works out from them where it was in its data
RESUME_CALLS = {
    Wrapper.TRAINER: "trainer.train(resume_from_checkpoint={path})",
    Wrapper.LIGHTNING: "trainer.fit(..., ckpt_path={path})",
    Wrapper.ACCELERATE: "accelerator.load_state({path})",
}

_NEVER = 1 << 62  # steps
_FIRST_RANK_IN_NAME = re.compile(r"(?i)rank[-_]?0+(?!\d)")


def loss_scale_of(scaler: Any) -> LossScale | None:
    """The loss scale in the state of torch's GradScaler. None for any other value."""
    if not isinstance(scaler, dict) or not {"scale", "growth_factor", "growth_interval"} <= scaler.keys():
        return None
    history = {
        "cur_iter": scaler.get("_growth_tracker", 0),
        "last_overflow_iter": -1,
        "scale_factor": scaler["growth_factor"],
        "scale_window": scaler["growth_interval"],
    }
    return LossScale(scaler["scale"], dynamic=True, history=history)


def scaler_state(scale: LossScale) -> dict[str, Any]:
    """The state of a GradScaler that goes on from this loss scale."""
    factor = float(scale.history.get("scale_factor", 2.0))
    window = scale.history.get("scale_window", 1000) if scale.dynamic else _NEVER
    since_overflow = scale.history.get("cur_iter", 0) - 1 - scale.history.get("last_overflow_iter", -1)
    return {
        "scale": float(scale.value),
        "growth_factor": factor,
        "backoff_factor": 1 / factor,
        "growth_interval": window,
        "_growth_tracker": since_overflow % window,
    }


@dataclass
class Continuation:
    """How a job with another number of replicas keeps the run's global batch."""

    batch: Batch | None = None  # None if it stays as it is, or is not known
    lines: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)


def batch_advice(batch: Batch, wrapper: Wrapper | None) -> str:
    """The sentence that tells a job its new batch."""
    start = f"To keep the global batch of {batch.samples}"
    if wrapper == Wrapper.TRAINER:
        return f"{start}, and with it the place in the data and the schedule, use the flags below."
    if wrapper == Wrapper.LIGHTNING:
        return (
            f"{start}, and with it the place in the data and the schedule, give the DataLoader "
            f"batch_size={batch.micro} and the Trainer accumulate_grad_batches={batch.accumulation}."
        )
    return f"{start}, use a micro batch of {batch.micro} and {batch.accumulation} as gradient_accumulation_steps."


def _keeps_accumulation(checkpoint: Checkpoint) -> bool:
    """Whether the run's place depends on the samples that all ranks take in one forward pass."""
    save = checkpoint.location.save
    if checkpoint.wrapper == Wrapper.TRAINER and save:
        return checkpoint.progress.global_batch is None or trainer_folder.drops_last_batch(save)
    return checkpoint.wrapper == Wrapper.LIGHTNING


def continuation(checkpoint: Checkpoint, replicas: int) -> Continuation:
    """For a job whose `replicas` each take samples of their own."""
    old_replicas = checkpoint.topology.dp
    if replicas == old_replicas or not checkpoint.is_run:
        return Continuation()
    result = _with_same_batch(checkpoint, replicas)
    pace = scheduler_pace(checkpoint, checkpoint.progress.scheduler, old_replicas, replicas)
    return replace(result, notes=result.notes + pace.notes, losses=result.losses + pace.losses)


def scheduler_pace(checkpoint: Checkpoint, scheduler: Any, old_replicas: int, replicas: int) -> Continuation:
    """By default Accelerate steps a scheduler once for each process. One process's save does not show that."""
    position = scheduler.get("last_epoch") if isinstance(scheduler, dict) else None
    step = checkpoint.progress.step
    if checkpoint.wrapper != Wrapper.ACCELERATE or type(position) is not int or not step or replicas == old_replicas:
        return Continuation()
    if old_replicas == 1:
        return Continuation(notes=[Note.of("scheduler-may-step-by-process", dp=replicas)])
    why = Note.of("scheduler-steps-by-process", position=position, step=step, dp=replicas)
    return Continuation(losses=[Loss(LossName.SCHEDULER, why)] if position > step else [])


def _with_same_batch(checkpoint: Checkpoint, replicas: int) -> Continuation:
    progress = checkpoint.progress
    wrapper = checkpoint.wrapper
    old_replicas = checkpoint.topology.dp
    samples = progress.global_batch or old_replicas * (progress.micro_batch or 0)
    if not samples or samples % old_replicas:
        return Continuation(notes=[Note.of("batch-not-recorded", source_dp=old_replicas, target_dp=replicas)])

    old = shared_out(samples, old_replicas, largest_micro=progress.micro_batch or 1)
    keeps_accumulation = _keeps_accumulation(checkpoint)
    to_share = old.micro * old_replicas if keeps_accumulation else samples
    new = old.on(replicas, keeps_accumulation)
    if new is None or to_share % replicas:
        if wrapper not in COUNTS_ITS_OWN_STEPS:
            return Continuation(notes=[Note.of("batch-does-not-divide", samples=samples, dp=replicas)])
        facts = {"samples": to_share, "dp": replicas, "valid_degrees": nearest_degrees(to_share, replicas)}
        why = Note.of("place-in-data-lost", wrapper=wrapper and wrapper.value, **facts)
        return Continuation(losses=[Loss(LossName.GLOBAL_BATCH, why)])

    if wrapper != Wrapper.TRAINER:
        return Continuation(new, [batch_advice(new, wrapper)])
    flags = ["--per_device_train_batch_size", str(new.micro)]
    if progress.global_batch is None:
        line = "To keep the global batch, use the flags below, and leave gradient_accumulation_steps as it was."
        return Continuation(new, [line], flags)
    flags += ["--gradient_accumulation_steps", str(new.accumulation)]
    return Continuation(new, [batch_advice(new, wrapper)], flags)


def resume_advice(wrapper: Wrapper, path: Path) -> str:
    """The call with which a wrapper loads its folder."""
    return f"Resume with {RESUME_CALLS[wrapper].format(path=quoting.python_string(path))}."


def rank_file_losses(names: Sequence[str]) -> list[Loss]:
    """The loss if any of these files goes by a rank, for a job with other ranks. Such files include the first's."""
    names = [name for name in names if _FIRST_RANK_IN_NAME.search(name)]
    return [Loss(LossName.RANK_STATE, Note.of("rank-files-copied", names=names))] if names else []


def frozen_member_notes(checkpoint: Checkpoint) -> list[Note]:
    """For a loader that needs state for all that its job trains: a member without any may just have had no gradient."""
    members = [name for groups in checkpoint.groups for group in groups for name in group.names]
    names = [name for name in members if checkpoint.parameters[name].kind == Kind.FROZEN]
    return [Note.of("members-taken-for-frozen", names=names)] if names else []


def with_scheduler_for_trainer(checkpoint: Checkpoint[NativeT]) -> Checkpoint[NativeT]:
    """Without a scheduler's file, Trainer passes over the optimizer's too, and says nothing."""
    if checkpoint.wrapper != Wrapper.TRAINER or not checkpoint.optimizer or checkpoint.progress.scheduler is not None:
        return checkpoint
    scheduler = schedulers.at_step(checkpoint.progress.step or 0, checkpoint.groups[0])
    checkpoint = replace(checkpoint, progress=replace(checkpoint.progress, scheduler=scheduler))
    return checkpoint.losing(Loss(LossName.SCHEDULER, Note.of("scheduler-not-saved")))


@dataclass(frozen=True)
class Job:
    """The job that will load the files."""

    path: Path  # of the result
    gpus: int
    batch: Batch | None = None
    could_load_source: bool = False
    prefix: str = ""  # of the files' names inside the result


def write(plan: Plan, checkpoint: Checkpoint[NativeT], job: Job) -> Checkpoint[NativeT]:
    """Plans the side files and a wrapper's scheduler. Gives the checkpoint with what that has left out or lost."""
    files = dict(checkpoint.side_files)
    if job.gpus != checkpoint.topology.gpus:
        checkpoint = checkpoint.losing(*rank_file_losses(list(files)))
    if checkpoint.edited == Edited.MODEL:
        for name in [name for name, path in files.items() if model_folder.holds_weights(path)]:
            checkpoint = checkpoint.noting(Note.of("stale-weight-file-left-out", name=name))
            del files[name]

    generators = [name for name, path in files.items() if name == path.name and generator_files.is_generator_file(path)]
    generator_files.write(plan, [files.pop(name) for name in generators], job.gpus, job.prefix)
    if checkpoint.wrapper in (Wrapper.TRAINER, Wrapper.ACCELERATE) and checkpoint.progress.scheduler is not None:
        torch_write.save(plan, job.prefix + schedulers.file_name(checkpoint.wrapper), checkpoint.progress.scheduler)

    if checkpoint.config and not checkpoint.config.files:  # it was made for the names that the model now has
        files.pop(model_folder.CONFIG, None)
        plan.write(job.prefix + model_folder.CONFIG, json.dumps(checkpoint.config.settings, indent=2) + "\n")

    texts = dict(checkpoint.rewritten_files)
    if checkpoint.wrapper == Wrapper.TRAINER:
        path = files[trainer_folder.STATE_FILE]
        micro_batch = job.batch.micro if job.batch else None
        text, losses = trainer_folder.moved_state(path.parent, job.path, micro_batch, job.could_load_source)
        checkpoint = checkpoint.losing(*losses)
        if text:
            texts[path] = text
    for name, path in files.items():
        if path in texts:
            plan.write(job.prefix + name, texts[path])
        else:
            copy_file(plan, job.prefix + name, path)
    return checkpoint
