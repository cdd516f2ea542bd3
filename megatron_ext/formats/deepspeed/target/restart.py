"""Sets the counts and schedules in the model files back to their start."""

from __future__ import annotations

from typing import Any

from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

_COUNTERS = ("iteration", "tokens", "global_steps", "global_samples", "skipped_steps")


_ARG_COUNTERS = (
    "iteration",
    "curr_iteration",
    "consumed_train_samples",
    "consumed_valid_samples",
    "consumed_train_tokens",
)


_SCHEDULER_START = {
    "num_steps": 0,
    "num_tokens": 0,
    "num_iters": 0,
    "last_batch_iteration": -1,
    "last_epoch": 0,
    "_step_count": 1,
}


def _restarted(state: dict[str, Any]) -> dict[str, Any]:
    args = {key: 0 if key in _ARG_COUNTERS else value for key, value in run_state.args_of(state).items()}
    state = run_state.with_args(state, args)
    if scheduler := run_state.section(state, "lr_scheduler"):
        state = {**state, "lr_scheduler": {key: _SCHEDULER_START.get(key, value) for key, value in scheduler.items()}}
    return {key: 0 if key in _COUNTERS else value for key, value in state.items()}


def with_progress(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Makes the model files follow the checkpoint's progress. A scheduler does as far as its keys are known."""
    if not checkpoint.progress.restarted:
        return checkpoint
    ranks = {rank: list(map(_restarted, states)) for rank, states in checkpoint.native.ranks.items()}
    return checkpoint.with_native(ranks=ranks)
