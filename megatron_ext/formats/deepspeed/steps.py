"""The optimizer's step count, which lives in its state, in its groups, or nowhere."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from megatron_ext.core.errors import DamagedError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.parameter import Scalar
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.zero import zenflow
from megatron_ext.trainers.wrappers import schedulers

_IMPOSSIBLE_COUNT = 1e18  # no run gets there, and infinity or NaN is not below it


class _Counts(NamedTuple):
    """How far a run has come by each of its two records. All are 0 unless both were saved."""

    optimizer: int = 0  # the highest count of any parameter
    engine: int = 0  # global_steps in the model files
    lag: int = 0  # the updates that the engine has made and the optimizer has not


def count_was_not_saved(checkpoint: DeepSpeedCheckpoint, name: str, settings: Settings | None) -> bool:
    """Whether a parameter's step count was not saved. `settings` are its group's.

    Old elastic saves leave out the groups, where FusedAdam then kept its count.
    """
    parameter = checkpoint.parameters[name]
    return settings is None and "step" not in parameter.scalars and "exp_avg_sq" in parameter.states


def optimizer_steps(checkpoint: DeepSpeedCheckpoint) -> dict[str, int]:
    """The step count of each parameter that has one. A count that was not saved is worked out from the engine's."""
    counts = {}
    for name, settings in checkpoint.settings_by_name().items():
        if count_was_not_saved(checkpoint, name, settings):
            count = _count_by_engine(checkpoint)
        else:
            count = _saved_count(checkpoint, name, settings)
        if isinstance(count, (int, float)) and abs(count) < _IMPOSSIBLE_COUNT:
            counts[name] = int(count)
    return counts


def _saved_count(checkpoint: DeepSpeedCheckpoint, name: str, settings: Settings | None) -> Any:
    """The count in the parameter's own state, or else in its group."""
    count = checkpoint.parameters[name].scalars.get("step")
    if count is None and settings:
        count = settings.get("step")
    return count.value if isinstance(count, Scalar) else count


def _count_by_engine(checkpoint: DeepSpeedCheckpoint) -> Any:
    """The updates made, and the zero-gradient step that old releases start with."""
    run = checkpoint.native.run
    updates = run.get("global_steps", 0) - run.get("skipped_steps", 0)
    if checkpoint.native.release.since(release.NO_START_UP_STEP):
        return updates
    return updates + 1


def check_stages(checkpoint: DeepSpeedCheckpoint) -> None:
    """Refuses pipeline stages at different steps. A parameter that got no gradient may lag, but not a whole stage."""
    counts = optimizer_steps(checkpoint)
    stages_holding: Counter[str] = Counter()
    for names in checkpoint.native.stages:
        stages_holding.update(names)

    latest_by_stage = {}
    for stage, names in enumerate(checkpoint.native.stages):
        untied_counts = [counts[name] for name in names if name in counts and stages_holding[name] == 1]
        if untied_counts:
            latest_by_stage[stage] = max(untied_counts)
    if len(set(latest_by_stage.values())) > 1:
        steps = [f"{count} on stage {stage}" for stage, count in latest_by_stage.items()]
        raise DamagedError(
            f"The optimizer's files are from different steps: {some(steps, 16)}. Restore one whole save."
        )


def disagreement(checkpoint: DeepSpeedCheckpoint) -> Note | None:
    """What shows that the optimizer's files and the model files are from two saves, if anything does.

    An optimizer that lags may be sound: see `noting_lag`.
    """
    counts = _counts(checkpoint)
    is_ahead = counts.optimizer > counts.engine + 1  # old releases take one step at start-up
    if is_ahead and not zenflow.is_on(checkpoint.native.run):  # its optimizer counts every forward pass
        return Note.of("optimizer-ahead", optimizer_step=counts.optimizer, engine_step=counts.engine)
    if counts.lag and schedulers.has_other_rates(checkpoint.native.run.get("lr_scheduler"), checkpoint.groups[0]):
        return Note.of("optimizer-behind-with-other-rate", optimizer_step=counts.optimizer, engine_step=counts.engine)
    return None


def noting_lag(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The checkpoint, with a note if its optimizer lags behind the engine and nothing else speaks against it."""
    counts = _counts(checkpoint)
    if not counts.lag or disagreement(checkpoint):
        return checkpoint
    return checkpoint.noting(Note.of("optimizer-behind", optimizer_step=counts.optimizer, engine_step=counts.engine))


def _counts(checkpoint: DeepSpeedCheckpoint) -> _Counts:
    by_parameter = optimizer_steps(checkpoint)
    engine_steps = checkpoint.native.run.get("global_steps")
    if not by_parameter or type(engine_steps) is not int:
        return _Counts()
    highest = max(by_parameter.values())
    updates = engine_steps - int(checkpoint.native.run.get("skipped_steps") or 0)
    return _Counts(optimizer=highest, engine=engine_steps, lag=max(0, updates - highest))
