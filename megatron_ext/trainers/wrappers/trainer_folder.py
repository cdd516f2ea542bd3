"""The files in which Hugging Face's Trainer keeps its own state, beside DeepSpeed's tag folder."""

from __future__ import annotations

import json
from pathlib import Path, PurePosixPath
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import Record
from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.storage.files import read_json

STATE = "trainer_state.json"
_BEST_KEYS = ("best_model_checkpoint", "best_global_step", "best_metric")


def read_state(save: Path) -> dict[str, Any]:
    return read_json(save / STATE, limits.TRAINER_STATE_BYTES)


def _scheduled_steps(save: Path) -> int | None:
    """Trainer saves scheduler.pt only if it steps it itself. A plateau scheduler counts evaluations instead."""
    path = save / "scheduler.pt"
    scheduler = torch_read.load(path) if path.is_file() else None
    if not isinstance(scheduler, dict) or "patience" in scheduler or type(scheduler.get("last_epoch")) is not int:
        return None
    return int(scheduler["last_epoch"])


def disagreement(checkpoint: Checkpoint) -> str | None:
    """What shows that Trainer's own files are from another save than the engine's. Raises if they do not parse.

    Under gradient accumulation, some releases of Trainer count steps otherwise than the engine. So the engine's count
    tells against the state only if the folder's name sides with it.
    """
    save = checkpoint.location.save
    if save is None or not (save / STATE).is_file():
        return None
    step, scheduled = read_state(save).get("global_step"), _scheduled_steps(save)
    if type(step) is not int:
        return None
    made, skipped = checkpoint.progress.step, checkpoint.progress.skipped_steps
    if scheduled is not None and not step - skipped <= scheduled <= step:
        return f"{save / STATE} is at step {step}, and scheduler.pt beside it at {scheduled}."
    if made != step and save.name == f"checkpoint-{made}":
        return f"{save / STATE} is at step {step}, and the model files and their folder at {made}."
    return None


def check(checkpoint: Checkpoint, trusting: bool) -> None:
    """For a command that carries Trainer's files over."""
    if not trusting and (text := disagreement(checkpoint)):
        raise CheckpointError(f"{text} Restore one save, or go on with --trust masters.")


def check_scheduler_fits(source: Checkpoint, target: Checkpoint) -> None:
    """DeepSpeed drops a group that has nothing to train, and torch's scheduler then fails to load its state."""
    save = source.location.save
    if save is None or not (save / "scheduler.pt").is_file() or not target.groups:
        return
    scheduler = torch_read.load(save / "scheduler.pt")
    functions = scheduler.get("lr_lambdas") if isinstance(scheduler, dict) else None
    if isinstance(functions, list) and len(source.groups[0]) == len(functions) > len(target.groups[0]):
        raise CheckpointError(
            "An optimizer group would be left with nothing to train, and Trainer could then not load its scheduler. "
            "Leave a parameter of each group trainable, or export the model and start a new run."
        )


def argument(save: Path, name: str) -> object:
    """One of the run's TrainingArguments, or None if they were not saved."""
    path = save / "training_args.bin"
    arguments = torch_read.load(path) if path.is_file() else None
    return arguments.state.get(name) if isinstance(arguments, Record) and isinstance(arguments.state, dict) else None


def moved_state(save: Path, target: Path, micro_batch: int | None, unchanged: bool) -> tuple[str | None, list[Loss]]:
    """trainer_state.json for the target, or None if it stays as it is, and what that loses.

    Its train_batch_size overrides the user's in transformers 4. The best save is loaded after the last step, which
    fails if that save has another layout than the job, and undoes an edit.
    """
    old = read_state(save)
    new: dict[str, Any] = dict(old)
    losses = []
    if micro_batch is not None and new.get("train_batch_size") is not None:
        new["train_batch_size"] = micro_batch
    best = old.get("best_model_checkpoint")
    if isinstance(best, str) and not unchanged:
        if PurePosixPath(best).name in (f"checkpoint-{old.get('global_step')}", save.name):
            new["best_model_checkpoint"] = str(target)
            if "best_global_step" in new:  # from it, the next save would work out the source's path again
                new["best_global_step"] = None
        elif argument(save, "load_best_model_at_end") is not False:
            new |= {key: None for key in _BEST_KEYS if key in new}
            what = (
                f"Trainer's best checkpoint so far is {best}, which the new job cannot use at its end. The record of "
                "it and of its metric would be cleared, so that the best later save is chosen."
            )
            losses.append(Loss(LossName.BEST_CHECKPOINT, what))
    if new == old:
        return None, losses
    return json.dumps(new, indent=2, sort_keys=True) + "\n", losses
