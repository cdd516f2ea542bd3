"""Sets the trainer's counts and schedules back to their start."""

from __future__ import annotations

from typing import Any

from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import rank_state, trainer_args

_COUNTERS = ("iteration", "tokens", "global_steps", "global_samples", "skipped_steps")  # keys of a model file
_SCHEDULER_START = {
    "num_steps": 0,
    "num_tokens": 0,
    "num_iters": 0,
    "last_batch_iteration": -1,
    "last_epoch": 0,
    "_step_count": 1,
}


def with_progress(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Makes the run state follow the checkpoint's progress. A scheduler does as far as its keys are known."""
    if not checkpoint.progress.restarted:
        return checkpoint
    counters = [key for key in trainer_args.COUNTERS if key in checkpoint.native.args]
    checkpoint = trainer_args.changed(checkpoint, dict.fromkeys(counters, 0))
    return rank_state.changed_alike(checkpoint, _restarted)


def _restarted(state: dict[str, Any]) -> dict[str, Any]:
    restarted = dict(state)
    for key in _COUNTERS:
        if key in state:
            restarted[key] = 0
    if scheduler := run_state.section(state, "lr_scheduler"):
        restarted["lr_scheduler"] = {key: _SCHEDULER_START.get(key, value) for key, value in scheduler.items()}
    return restarted
