"""Words for replicas that have moved apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ext.core.errors import some
from megatron_ext.core.problems import Between, Drift

_RANKS = {Between.TP_RANKS: "TP ranks", Between.DP_RANKS: "DP ranks", Between.STAGES: "pipeline stages"}


def _phrase(drift: Drift) -> str:
    state = drift.telling_state
    return f"{drift.name} ({state} differs by up to {drift.largest_gaps[state]:.3g} between {_RANKS[drift.between]})"


@dataclass(frozen=True)
class Drifts:
    """Drifts as a note's fact. A template asks for {drifts.worst} or {drifts.summary}."""

    each: Sequence[Drift]

    @property
    def worst(self) -> str:
        """A phrase that names the three that have moved furthest."""
        worst_first = sorted(self.each, key=lambda drift: -drift.gap_in_value)
        return some(map(_phrase, worst_first), 3)

    @property
    def summary(self) -> str:
        """A sentence that also counts them."""
        noun = "tensors" if len(self.each) > 1 else "tensor"
        return f"Replicas differ in {len(self.each)} {noun}: {self.worst}."
