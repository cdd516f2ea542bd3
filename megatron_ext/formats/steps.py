"""The optimizer's step count, which lives in its state, in its groups, or nowhere."""

from __future__ import annotations

from collections import Counter

from megatron_ext import release
from megatron_ext.errors import DamagedError, some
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


def check_stages(checkpoint: Checkpoint) -> None:
    """A parameter that got no gradient may lag, but not a whole pipeline stage."""
    counts, holders = optimizer_steps(checkpoint), Counter(name for names in checkpoint.stages for name in names)
    own = ([counts[name] for name in names if name in counts and holders[name] == 1] for names in checkpoint.stages)
    latest = {stage: max(found) for stage, found in enumerate(own) if found}
    if len(set(latest.values())) > 1:
        found = some((f"{count} on stage {stage}" for stage, count in latest.items()), 16)
        raise DamagedError(f"The optimizer's files are from different steps: {found}. Restore one whole save.")


def ahead(checkpoint: Checkpoint) -> dict[str, int]:
    """Counts beyond the engine's own and a step at start-up."""
    made = checkpoint.run.get("global_steps")
    return {
        name: count for name, count in optimizer_steps(checkpoint).items() if type(made) is int and count > made + 1
    }
