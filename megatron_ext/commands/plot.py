"""The picture of `stats`: a panel for each state, with a row for each layer and a column for each checkpoint."""

from __future__ import annotations

import importlib.util
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_ext.commands import arguments
from megatron_ext.core.dtypes import Array
from megatron_ext.core.errors import CheckpointError, choices, plain
from megatron_ext.options import PathLike
from megatron_ext.storage import changes
from megatron_ext.storage.access import OPEN_FILE

if TYPE_CHECKING:
    from megatron_ext.commands.stats import CheckpointFigures

_SUFFIXES = (".png", ".svg", ".pdf")
_TITLES = {"weight": "weights", "moved": "change of the weights", "update": "Adam's update"}
_MOST_LABELS = 48
_LONGEST_LABEL = 40
_LARGEST_FACTOR = 8.0  # at the ends of the colour scale


def checked_path(file: PathLike) -> Path:
    """Refuses what could not be drawn, before anything is read."""
    path = arguments.local_path(file, "--plot")
    if path.suffix.lower() not in _SUFFIXES:
        raise CheckpointError(f"--plot takes a file that ends in {choices(_SUFFIXES)}, not {path}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise CheckpointError("--plot needs matplotlib. Install megatron-ext[plot].")
    return path


def _grid(checkpoints: Sequence[CheckpointFigures], layers: Sequence[str], state: str, figure: str) -> Array:
    """NaN where a checkpoint has no such state."""
    grid = np.full((len(layers), len(checkpoints)), np.nan)
    for column, checkpoint in enumerate(checkpoints):
        for row, layer in enumerate(layers):
            figures: dict[str, Any] = dict(checkpoint["layers"].get(layer, {}).get(state, {}))
            grid[row, column] = figures.get(figure, np.nan)
    return grid


def _relative(sizes: Array) -> Array:
    """Each against the checkpoint before or, if there is a single one, against the median layer."""
    sizes = np.where(sizes > 0, sizes, np.nan)
    usual = np.full_like(sizes, np.nan)
    usual[:, 1:] = sizes[:, :-1]
    if sizes.shape[1] == 1 and not np.isnan(sizes).all():
        usual[:] = np.nanmedian(sizes)
    relative: Array = sizes / usual
    return relative


def _label(set_ticks: Any, labels: Sequence[str], most: int, **style: Any) -> None:
    places = range(0, len(labels), math.ceil(len(labels) / most))
    set_ticks(places, [plain(labels[place])[-_LONGEST_LABEL:] for place in places], parse_math=False, **style)


def draw(checkpoints: Sequence[CheckpointFigures], path: Path) -> None:
    """Writes the file."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    layers = list(dict.fromkeys(layer for checkpoint in checkpoints for layer in checkpoint["layers"]))
    all_states = (state for checkpoint in checkpoints for states in checkpoint["layers"].values() for state in states)
    states = list(dict.fromkeys(all_states))
    if not states:
        raise CheckpointError("There is nothing to draw: the checkpoint has no floating-point tensors.")
    steps = [f"#{number + 1}" if each["step"] is None else str(each["step"]) for number, each in enumerate(checkpoints)]

    height_inches = 1.9 + 0.22 * min(len(layers), _MOST_LABELS)
    figure = Figure((2.5 + 2.3 * len(states), height_inches), layout="constrained")
    panels = figure.subplots(1, len(states), sharey=True, squeeze=False)[0]
    scale = LogNorm(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    for panel, state in zip(panels, states):
        sizes = _relative(_grid(checkpoints, layers, state, "rms"))
        image = panel.imshow(sizes, cmap="RdBu_r", norm=scale, aspect="auto", interpolation="nearest")
        rows, columns = np.nonzero(_grid(checkpoints, layers, state, "non_finite") > 0)
        panel.scatter(columns, rows, marker="x", color="black")
        panel.set_facecolor("0.8")
        panel.set_title(plain(_TITLES.get(state, state)), fontsize=10, parse_math=False)
        panel.set_xlabel("step")
        _label(panel.set_xticks, steps, most=8, rotation=90 if len(steps[-1]) > 3 else 0)
    _label(panels[0].set_yticks, layers, _MOST_LABELS)

    bar = figure.colorbar(image, ax=panels, extend="both", aspect=30)
    bar.set_ticks([1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8], labels=["1/8", "1/4", "1/2", "1", "2", "4", "8"])
    bar.minorticks_off()
    against = "that in the checkpoint before" if len(checkpoints) > 1 else "the median layer"
    figure.suptitle(f"Root mean square, as a multiple of {against}. Grey: none. A cross: values that are not finite")
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix.lower().removeprefix("."))
    try:
        changes.write_file(path, content.getvalue(), OPEN_FILE)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror}. Choose another file for --plot.") from error
