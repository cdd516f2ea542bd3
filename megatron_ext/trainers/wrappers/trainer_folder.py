"""The files in which Hugging Face's Trainer keeps its own state, beside the model's and the optimizer's."""

from __future__ import annotations

import json
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import Record
from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json
from megatron_ext.wording import sentences

STATE_FILE = "trainer_state.json"
_SCHEDULER = "scheduler.pt"
_ARGUMENTS = "training_args.bin"
_BEST_KEYS = ("best_model_checkpoint", "best_global_step", "best_metric")


def read_state(save: Path) -> dict[str, Any]:
    """The content of trainer_state.json."""
    return read_json(save / STATE_FILE, limits.TRAINER_STATE_BYTES)


def _read_scheduler(save: Path) -> dict[str, Any]:
    """Empty if there is none. Trainer saves the scheduler only if it steps it itself."""
    if not folders.is_file(save / _SCHEDULER):
        return {}
    scheduler = torch_read.load(save / _SCHEDULER)
    return scheduler if isinstance(scheduler, dict) else {}


def argument(save: Path, name: str) -> object:
    """One of the run's TrainingArguments, or None if they were not saved."""
    if not folders.is_file(save / _ARGUMENTS):
        return None
    arguments = torch_read.load(save / _ARGUMENTS)
    if isinstance(arguments, Record) and isinstance(arguments.state, dict):
        return arguments.state.get(name)
    return None


def drops_last_batch(save: Path) -> bool:
    """Then the length of an epoch depends on the samples that all ranks take in one forward pass."""
    return argument(save, "dataloader_drop_last") is True


def _scheduler_step(save: Path) -> int | None:
    scheduler = _read_scheduler(save)
    if "patience" in scheduler:  # a plateau scheduler counts evaluations instead
        return None
    step = scheduler.get("last_epoch")
    return step if type(step) is int else None


def disagreement(checkpoint: Checkpoint) -> Note | None:
    """What shows that Trainer's own files are from another save than the engine's. Raises if they do not parse.

    Under gradient accumulation, some releases of Trainer count steps otherwise than the engine. So the engine's count
    tells against the state only if the folder's name sides with it.
    """
    save = checkpoint.location.save
    if save is None or not folders.is_file(save / STATE_FILE):
        return None
    trainer_step = read_state(save).get("global_step")
    scheduler_step = _scheduler_step(save)
    if type(trainer_step) is not int:
        return None
    steps_not_skipped = trainer_step - checkpoint.progress.skipped_steps
    if folders.is_file(save / "scaler.pt"):  # a GradScaler does not count the steps that it has skipped
        steps_not_skipped = 0
    if scheduler_step is not None and not steps_not_skipped <= scheduler_step <= trainer_step:
        return Note.of(
            "trainer-scheduler-at-other-step",
            path=save / STATE_FILE,
            trainer_step=trainer_step,
            other_step=scheduler_step,
        )
    engine_step = checkpoint.progress.step
    if engine_step != trainer_step and save.name == f"checkpoint-{engine_step}":
        return Note.of(
            "trainer-engine-at-other-step", path=save / STATE_FILE, trainer_step=trainer_step, other_step=engine_step
        )
    return None


def check(checkpoint: Checkpoint, trusting: bool) -> None:
    """Refuses to carry over Trainer's files if they are from another save, unless the user passed --trust."""
    if trusting:
        return
    if evidence := disagreement(checkpoint):
        raise CheckpointError(f"{sentences.sentence(evidence)} Restore one save, or go on with --trust masters.")


def check_scheduler_fits(source: Checkpoint, target: Checkpoint) -> None:
    """Refuses a target with fewer optimizer groups than the scheduler has.

    DeepSpeed drops a group that has nothing to train, and torch's scheduler then fails to load its state.
    """
    save = source.location.save
    if save is None or not target.groups:
        return
    schedules = _read_scheduler(save).get("lr_lambdas")
    if not isinstance(schedules, list):
        return
    has_one_for_each_group = len(schedules) == len(source.groups[0])
    if has_one_for_each_group and len(target.groups[0]) < len(schedules):
        raise CheckpointError(
            "An optimizer group would be left with nothing to train, and Trainer could then not load its scheduler. "
            "Leave a parameter of each group trainable, or export the model and start a new run."
        )


class MovedState(NamedTuple):
    """trainer_state.json as the target needs it."""

    text: str | None  # None if the file stays as it is
    losses: list[Loss]


def moved_state(save: Path, target: Path, micro_batch: int | None, unchanged: bool) -> MovedState:
    """Adapts Trainer's state to the target. `unchanged` says that the new job could load the source too."""
    old_state = read_state(save)
    state = dict(old_state)
    if micro_batch is not None and state.get("train_batch_size") is not None:
        state["train_batch_size"] = micro_batch  # in transformers 4 it overrides the user's
    losses = []
    if not unchanged:
        losses = _update_best_save(state, save, target)
    if state == old_state:
        return MovedState(None, losses)
    return MovedState(json.dumps(state, indent=2, sort_keys=True) + "\n", losses)


def _update_best_save(state: dict[str, Any], save: Path, target: Path) -> list[Loss]:
    """Points the record of the best save at the target if it is this save, and else clears it, which is a loss.

    The best save is loaded after the last step. That fails if it has another layout than the job, and undoes an edit.
    """
    best = state.get("best_model_checkpoint")
    if not isinstance(best, str):
        return []
    is_this_save = PurePosixPath(best).name in (f"checkpoint-{state.get('global_step')}", save.name)
    if is_this_save:
        state["best_model_checkpoint"] = str(target)
        if "best_global_step" in state:  # from it, the next save would work out the source's path again
            state["best_global_step"] = None
        return []
    if argument(save, "load_best_model_at_end") is False:
        return []
    for key in _BEST_KEYS:
        if key in state:
            state[key] = None
    return [Loss(LossName.BEST_CHECKPOINT, Note.of("best-checkpoint-cleared", best=best))]
