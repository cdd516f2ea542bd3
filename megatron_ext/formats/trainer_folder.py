"""The files in which Hugging Face's Trainer keeps its own state, beside DeepSpeed's tag folder."""

from __future__ import annotations

import json
from pathlib import Path, PurePosixPath
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.containers.files import read_json
from megatron_ext.containers.records import Record
from megatron_ext.errors import DamagedError
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.losses import Loss, LossName

STATE = "trainer_state.json"
_BEST_KEYS = ("best_model_checkpoint", "best_global_step", "best_metric")


def check(checkpoint: Checkpoint, save: Path) -> None:
    """Refuses a state file that does not parse, or a scheduler from another step.

    Trainer saves scheduler.pt only when it steps the scheduler itself: once for every step that was not skipped.
    """
    step = read_json(save / STATE).get("global_step")
    if not (save / "scheduler.pt").is_file() or type(step) is not int:
        return
    scheduler = torch_read.load(save / "scheduler.pt")
    scheduled = scheduler.get("last_epoch") if isinstance(scheduler, dict) else None
    skipped = checkpoint.run.get("skipped_steps") or 0
    if type(scheduled) is int and not step - skipped <= scheduled <= step:
        raise DamagedError(
            f"{save / STATE} is at step {step}, and scheduler.pt beside it at {scheduled}. Restore both from one save."
        )


def _loads_best_at_end(save: Path) -> bool:
    """True unless the saved arguments say otherwise."""
    path = save / "training_args.bin"
    arguments = torch_read.load(path) if path.is_file() else None
    if isinstance(arguments, Record) and isinstance(arguments.state, dict):
        return arguments.state.get("load_best_model_at_end") is not False
    return True


def moved_state(save: Path, target: Path, micro_batch: int | None, same_layout: bool) -> tuple[str | None, list[Loss]]:
    """trainer_state.json for the target, or None if it stays as it is, and what that loses.

    Its train_batch_size overrides the user's in transformers 4. The best save is loaded after the last step, which
    fails if that save has another layout than the job.
    """
    old = read_json(save / STATE)
    new: dict[str, Any] = dict(old)
    losses = []
    if micro_batch is not None and new.get("train_batch_size") is not None:
        new["train_batch_size"] = micro_batch
    best = old.get("best_model_checkpoint")
    if isinstance(best, str) and not same_layout:
        if PurePosixPath(best).name in (f"checkpoint-{old.get('global_step')}", save.name):
            new["best_model_checkpoint"] = str(target)
            if "best_global_step" in new:  # from it, the next save would work out the source's path again
                new["best_global_step"] = None
        elif _loads_best_at_end(save):
            new |= {key: None for key in _BEST_KEYS if key in new}
            what = (
                f"Trainer's best checkpoint so far is {best}, which the new job cannot load at its end. The record of "
                "it and of its metric would be cleared, so that the best later save is chosen."
            )
            losses.append(Loss(LossName.BEST_CHECKPOINT, what))
    if new == old:
        return None, losses
    return json.dumps(new, indent=2, sort_keys=True) + "\n", losses
