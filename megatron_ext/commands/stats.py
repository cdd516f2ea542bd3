"""stats: the size of each tensor's weights, moments and updates, and how they moved from checkpoint to checkpoint."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypedDict

from megatron_ext.commands import arguments, plot, printed_runs, reading
from megatron_ext.comparing import statistics
from megatron_ext.comparing.statistics import Figures, Measured, Outlier, Side
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.engine.scan import ReportProgress
from megatron_ext.options import PathLike, ReadOptions, check

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CheckpointFigures(TypedDict):
    """By name, and then by state: 'weight', each moment, 'update' and 'moved'."""

    path: str
    step: int | None
    tensors: dict[str, dict[str, Figures]]
    layers: dict[str, dict[str, Figures]]


class Standout(TypedDict):
    """A tensor that deserves a look."""

    path: str  # of the checkpoint
    step: int | None
    tensor: str
    layer: str
    state: str
    non_finite: int
    factor: float | None  # by which its rms is above what is usual. None if it has values that are not finite
    against: (
        str | None
    )  # "time": how other tensors grew since the checkpoint before. "layers": its like in other layers


@dataclass(frozen=True)
class Statistics:
    """What `stats` has found, by step. dataclasses.asdict gives what --json prints."""

    checkpoints: list[CheckpointFigures]
    standouts: list[Standout]  # the most striking first
    version: int = 1

    def plot(self, file: PathLike) -> None:
        """Draws the layers against the steps, as PNG, SVG or PDF."""
        plot.draw(self.checkpoints, plot.checked_path(file))

    def __repr__(self) -> str:
        return printed_runs.statistics(self)


def _figures(side: Side, measured: Measured) -> CheckpointFigures:
    location = side.checkpoint.location
    by_name = {measured.names[key]: states for key, states in measured.tensors.items()}
    tensors, layers = (
        {name: {state: sums.figures() for state, sums in states.items()} for name, states in each.items()}
        for each in (by_name, measured.by_layer())
    )
    step = side.checkpoint.progress.step
    return CheckpointFigures(path=str(location.file or location.folder), step=step, tensors=tensors, layers=layers)


def _standout(outlier: Outlier, measured: Measured, figures: CheckpointFigures) -> Standout:
    return Standout(
        path=figures["path"],
        step=figures["step"],
        tensor=measured.names[outlier.key],
        layer=statistics.layer_of(outlier.key),
        state=outlier.state,
        non_finite=measured.tensors[outlier.key][outlier.state].non_finite,
        factor=outlier.factor if math.isfinite(outlier.factor) else None,
        against=outlier.against or None,
    )


def _share_of(progress: ReportProgress | None, number: int, count: int) -> ReportProgress | None:
    """Takes the other checkpoints to be as large as this one."""
    if progress is None:
        return None
    return lambda done_bytes, total_bytes: progress(number * total_bytes + done_bytes, count * total_bytes)


def stats(
    checkpoints: PathLike | Sequence[PathLike],
    *,
    progress: Callable[[int, int], None] | None = None,
    **options: Unpack[ReadOptions],
) -> Statistics:
    """Reads every weight and moment of one checkpoint, or of several of one run. Those are taken in order of step."""
    check(options, ReadOptions)
    arguments.check({**options, "progress": progress})
    paths = [checkpoints] if isinstance(checkpoints, (str, os.PathLike)) else list(checkpoints)
    if not paths:
        raise CheckpointError("Give one checkpoint or more.")
    if len(paths) > 1:  # each is opened again in its turn, so that no more than two indexes are held
        steps = {path: reading.read(path, options).progress.step for path in paths}
        if None not in steps.values():
            paths.sort(key=lambda path: steps[path] or 0)

    series = []
    figures = []
    before = None
    for number, path in enumerate(paths):
        checkpoint = reading.read(path, options)
        with well_formed(checkpoint.location.folder):
            side = Side.of(checkpoint)
            if before and before.names.keys().isdisjoint(side.names):
                raise CheckpointError(f"{path} has none of the tensors of {paths[number - 1]}. Give saves of one run.")
            series.append(statistics.measure(side, before, _share_of(progress, number, len(paths))))
        figures.append(_figures(side, series[-1]))
        before = side
    standouts = [_standout(each, series[each.number], figures[each.number]) for each in statistics.outliers(series)]
    return Statistics(figures, standouts)
