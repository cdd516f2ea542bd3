"""The optimizer's step count, which lives in its state, in its groups, or nowhere."""

from __future__ import annotations

from megatron_ext import release
from megatron_ext.formats.checkpoint import Checkpoint, Scalar


def is_lost(checkpoint: Checkpoint, name: str, settings: dict[str, object] | None) -> bool:
    """Old elastic saves leave out the groups, where FusedAdam then kept its count."""
    parameter = checkpoint.parameters[name]
    return settings is None and "step" not in parameter.scalars and "exp_avg_sq" in parameter.copies


def optimizer_steps(checkpoint: Checkpoint) -> dict[str, int]:
    """By parameter. A lost count is the updates made, and the zero-gradient step that old releases start with."""
    run, found = checkpoint.run, {}
    for name, settings in checkpoint.settings_by_name().items():
        step = checkpoint.parameters[name].scalars.get("step", (settings or {}).get("step"))
        step = step.value if isinstance(step, Scalar) else step
        if is_lost(checkpoint, name, settings):
            start_up = not checkpoint.release.since(release.NO_START_UP_STEP)
            step = run.get("global_steps", 0) - run.get("skipped_steps", 0) + start_up
        if isinstance(step, (int, float)) and abs(step) < 1e18:
            found[name] = int(step)
    return found
