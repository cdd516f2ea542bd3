"""What `list` and `stats` give, as text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron_ext.commands.printed import counted, text
from megatron_ext.core.errors import size_text

if TYPE_CHECKING:
    from megatron_ext.commands.listing import Listed, Listing
    from megatron_ext.commands.stats import CheckpointFigures, Standout, Statistics

_MOST_STANDOUTS = 8
_STATES = {"weight": "the weight", "update": "Adam's update", "moved": "the weight's change"}


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def _name(path: str, run: str) -> str:
    return path.removeprefix(f"{run}/")


def _state(listed: Listed) -> str:
    words = ["complete" if listed.complete else "INCOMPLETE"]
    if listed.has_optimizer is False:
        words.append("no optimizer")
    if listed.is_latest:
        words.append("latest")
    return ", ".join(words)


def listing(found: Listing) -> str:
    """A row for each checkpoint, and then what is wrong with any."""
    if not found.checkpoints:
        return text([f"{found.run} holds no checkpoint."])
    rows = [("Step", "Checkpoint", "Format", "Topology", "Size", "Written (UTC)", "State")]
    problems = []
    for listed in found.checkpoints:
        name = _name(listed.path, found.run)
        step = "?" if listed.step is None else str(listed.step)
        date = (listed.date or "")[:16].replace("T", " ")
        size = size_text(listed.nbytes)
        rows.append((step, name, listed.format or "?", listed.topology or "", size, date, _state(listed)))
        if listed.problem:
            problems.append(f"{name}: {listed.problem}")
    return text([*_table(rows), *[""] * bool(problems), *problems])


def _whole_model(checkpoint: CheckpointFigures, state: str) -> str:
    norms = [states[state]["norm"] for states in checkpoint["layers"].values() if state in states]
    return f"{math.hypot(*norms):.4g}" if norms else "-"


def _summary(checkpoint: CheckpointFigures, states: Sequence[str]) -> list[str]:
    layers = checkpoint["layers"].values()
    saved = [figures for each in layers for state, figures in each.items() if state not in ("update", "moved")]
    largest = max((each["weight"]["largest"] for each in layers if "weight" in each), default=0)
    step = checkpoint["path"] if checkpoint["step"] is None else str(checkpoint["step"])
    norms = [_whole_model(checkpoint, state) for state in states]
    return [step, *norms, f"{largest:.4g}", str(sum(figures["non_finite"] for figures in saved))]


def _standout(standout: Standout) -> list[str]:
    state = _STATES.get(standout["state"], standout["state"])
    if standout["factor"] is None:
        what = f"{state} has {counted(standout['non_finite'], 'value')} that are not finite"
    elif standout["against"] == "time":
        what = f"{state} grew {standout['factor']:.1f} times as much as most tensors'"
    else:
        what = f"{state} is {standout['factor']:.1f} times that in most layers"
    where = standout["path"] if standout["step"] is None else f"step {standout['step']}"
    return [f"  {where}", standout["layer"], standout["tensor"], what]


def statistics(found: Statistics) -> str:
    """The norms of each checkpoint, and the few tensors that stand out."""
    states = list(
        dict.fromkeys(state for each in found.checkpoints for layer in each["layers"].values() for state in layer)
    )
    rows = [["Step", *(f"|{state}|" for state in states), "Largest weight", "Not finite"]]
    rows += [_summary(checkpoint, states) for checkpoint in found.checkpoints]
    if not found.standouts:
        return text([*_table(rows), "", "No tensor stands out."])
    lines = _table([_standout(standout) for standout in found.standouts[:_MOST_STANDOUTS]])
    if len(found.standouts) > _MOST_STANDOUTS:
        lines.append(f"  ... and {len(found.standouts) - _MOST_STANDOUTS} more, which --json gives")
    return text([*_table(rows), "", "Standing out:", *lines])
