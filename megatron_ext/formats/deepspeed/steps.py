"""The optimizer's step count, which lives in its state, in its groups, or nowhere."""

from __future__ import annotations

from collections import Counter

from megatron_ext.core.errors import DamagedError, some
from megatron_ext.core.parameter import Scalar
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint


def is_lost(checkpoint: DeepSpeedCheckpoint, name: str, settings: dict[str, object] | None) -> bool:
    """Old elastic saves leave out the groups, where FusedAdam then kept its count."""
    parameter = checkpoint.parameters[name]
    return settings is None and "step" not in parameter.scalars and "exp_avg_sq" in parameter.states


def optimizer_steps(checkpoint: DeepSpeedCheckpoint) -> dict[str, int]:
    """By parameter. A lost count is the updates made, and the zero-gradient step that old releases start with."""
    run, found = checkpoint.native.run, {}
    for name, settings in checkpoint.settings_by_name().items():
        step = checkpoint.parameters[name].scalars.get("step", (settings or {}).get("step"))
        step = step.value if isinstance(step, Scalar) else step
        if is_lost(checkpoint, name, settings):
            start_up = not checkpoint.native.release.since(release.NO_START_UP_STEP)
            step = run.get("global_steps", 0) - run.get("skipped_steps", 0) + start_up
        if isinstance(step, (int, float)) and abs(step) < 1e18:
            found[name] = int(step)
    return found


def check_stages(checkpoint: DeepSpeedCheckpoint) -> None:
    """A parameter that got no gradient may lag, but not a whole pipeline stage."""
    counts, holders = optimizer_steps(checkpoint), Counter(name for names in checkpoint.native.stages for name in names)
    own = (
        [counts[name] for name in names if name in counts and holders[name] == 1] for names in checkpoint.native.stages
    )
    latest = {stage: max(found) for stage, found in enumerate(own) if found}
    if len(set(latest.values())) > 1:
        found = some((f"{count} on stage {stage}" for stage, count in latest.items()), 16)
        raise DamagedError(f"The optimizer's files are from different steps: {found}. Restore one whole save.")


def _rates_disagree(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether a torch scheduler, saved in the model files, last set other rates than the optimizer's files have."""
    scheduled = run_state.section(checkpoint.native.run, "lr_scheduler").get("_last_lr")
    rates = [(group.settings or {}).get("lr") for group in checkpoint.groups[0]]
    if not isinstance(scheduled, list) or not all(isinstance(rate, float) for rate in (*scheduled, *rates)):
        return False
    return not set(rates) <= set(scheduled)


def _counts(checkpoint: DeepSpeedCheckpoint) -> tuple[int, int] | None:
    """The optimizer's highest count and the engine's, if both are recorded."""
    counts, made = optimizer_steps(checkpoint), checkpoint.native.run.get("global_steps")
    return (max(counts.values()), made) if counts and type(made) is int else None


def _lag(checkpoint: DeepSpeedCheckpoint) -> int:
    """The updates that the engine has made and the optimizer has not."""
    counted, made = _counts(checkpoint) or (0, 0)
    return max(0, made - int(checkpoint.native.run.get("skipped_steps") or 0) - counted)


def _both_counts(checkpoint: DeepSpeedCheckpoint) -> str:
    counted, made = _counts(checkpoint) or (0, 0)
    return f"The optimizer is at step {counted}, and the model files at {made}"


def disagreement(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """What shows that the optimizer's files and the model files are from two saves, if anything does.

    Old releases take one step at start-up. An optimizer that lags may be sound: see `noting_lag`.
    """
    counted, made = _counts(checkpoint) or (0, 0)
    if counted > made + 1:
        return f"{_both_counts(checkpoint)}."
    if _lag(checkpoint) and _rates_disagree(checkpoint):
        return f"{_both_counts(checkpoint)}, where the scheduler has another learning rate."
    return None


def noting_lag(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    if not _lag(checkpoint) or disagreement(checkpoint):
        return checkpoint
    return checkpoint.noting(
        f"{_both_counts(checkpoint)}. That is sound if the run was once resumed without its optimizer. "
        "If it never was, files of two saves are mixed."
    )
