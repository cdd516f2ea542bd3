"""Measures and mends drift: differences between the TP ranks' copies of a tensor that each of them holds whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.placement import Replicated
from megatron_ext.live.changes import Changes
from megatron_ext.live.model import Arguments, LiveModel, Names, byte_view
from megatron_ext.live.weights import checked_selection
from megatron_ext.options import PathLike

Drift = dict[str, dict[str, float]]  # the largest difference from TP rank 0's copy, by name and then state


class _Disagreement(NamedTuple):
    """One state of a tensor, whose copies are not all the same."""

    name: str
    state: str
    copies: list[torch.Tensor]  # by TP rank

    def largest_difference(self) -> float:
        first = self.copies[0].double()
        return max(float((copy.double() - first).abs().max()) for copy in self.copies)


def measure_drift(engine: Any, names: Names = None, *, args: Arguments = None, rules: PathLike | None = None) -> Drift:
    """For each replicated tensor whose TP ranks disagree, the largest difference from rank 0, by state.

    Call it on every rank.
    """
    drift: Drift = {}
    for disagreement in _disagreements(LiveModel(engine, args, rules), names):
        drift.setdefault(disagreement.name, {})[disagreement.state] = disagreement.largest_difference()
    return drift


def sync_replicas(
    engine: Any,
    how: Literal["average", "first"],
    names: Names = None,
    *,
    args: Arguments = None,
    rules: PathLike | None = None,
) -> Drift:
    """Brings drifted replicas back in step, moments included. Gives the drift that there was. Call it on every rank."""
    if how not in ("average", "first"):
        raise CheckpointError(f"how takes 'average' or 'first', not {how!r}.")
    model = LiveModel(engine, args, rules)
    changes = Changes(model)
    drift: Drift = {}
    for disagreement in _disagreements(model, names):
        name, state, copies = disagreement
        drift.setdefault(name, {})[state] = disagreement.largest_difference()
        settled = copies[0]
        if how == "average" and settled.is_floating_point():
            settled = sum(copies[1:], copies[0]) / len(copies)
        is_value = state == model.entries[name].best
        changes.set_whole(name, None if is_value else state, settled)
    changes.commit()
    return drift


def _disagreements(model: LiveModel, names: Names) -> Iterator[_Disagreement]:
    """It makes collective calls, so every rank must take all its items."""
    for name in checked_selection(model, names):
        if model.tp == 1 or not isinstance(model.placement(name), Replicated):
            continue
        entry = model.entries[name]
        for state in (entry.best, *entry.moments):
            if model.is_summed(name, state):
                continue
            copies = [model.gather(name, state, replica=tp_rank) for tp_rank in range(model.tp)]
            if not all(torch.equal(byte_view(copy), byte_view(copies[0])) for copy in copies):
                yield _Disagreement(name, state, copies)
