"""DeepSpeed-MoE numbers experts globally in their weight files, and from 0 on each rank in the optimizer."""

from __future__ import annotations

import re
from collections.abc import Iterable

_EXPERT = re.compile(r"(?P<layer>.*\bdeepspeed_moe\.)experts\.deepspeed_experts\.(?P<number>\d{1,6})(?P<tensor>\..+)")


def is_expert(name: str) -> bool:
    """Whether a tensor belongs to an expert."""
    return _EXPERT.fullmatch(name) is not None


def layer_of(name: str) -> str | None:
    """The prefix of the MoE module that an expert's tensor belongs to. None for any other tensor."""
    match = _EXPERT.fullmatch(name)
    return match["layer"] if match else None


def number_of(name: str) -> int | None:
    """The number of the expert that a tensor belongs to. None for any other tensor."""
    match = _EXPERT.fullmatch(name)
    return int(match["number"]) if match else None


def holders(dp: int, ep: int, ep_rank: int, data_first: bool) -> list[int]:
    """The DP ranks that hold one EP rank's experts: neighbours if `data_first`, and else every ep-th."""
    if data_first:
        return list(range(ep_rank * dp // ep, (ep_rank + 1) * dp // ep))
    return list(range(ep_rank, dp, ep))


class Experts:
    """Which experts of a model each EP rank holds, and what it calls them. Other tensors' names pass through."""

    def __init__(self, names: Iterable[str]) -> None:
        self.counts: dict[str, int] = {}  # of experts, by MoE layer
        for name in names:
            if match := _EXPERT.fullmatch(name):
                layer = match["layer"]
                self.counts[layer] = max(self.counts.get(layer, 0), int(match["number"]) + 1)

    def held(self, names: Iterable[str], ep: int, ep_rank: int) -> list[str]:
        """The names without those of other ranks' experts."""
        kept = []
        for name in names:
            match = _EXPERT.fullmatch(name)
            if match is None or int(match["number"]) in self._numbers_on(match["layer"], ep, ep_rank):
                kept.append(name)
        return kept

    def local(self, name: str, ep: int, ep_rank: int) -> str:
        """The name that a tensor has on the rank, from the one that it has in the whole model."""
        return self._renumbered(name, ep, ep_rank, direction=-1)

    def overall(self, name: str, ep: int, ep_rank: int) -> str:
        """The name that a tensor has in the whole model, from the one that it has on the rank."""
        return self._renumbered(name, ep, ep_rank, direction=1)

    def _numbers_on(self, layer: str, ep: int, ep_rank: int) -> range:
        """A layer with fewer experts than EP ranks spreads them over only that many."""
        count = self.counts.get(layer, 1)
        layer_ep = min(ep, count)
        rank = ep_rank % layer_ep
        return range(rank * count // layer_ep, (rank + 1) * count // layer_ep)

    def _renumbered(self, name: str, ep: int, ep_rank: int, direction: int) -> str:
        match = _EXPERT.fullmatch(name)
        if match is None:
            return name
        first_on_rank = self._numbers_on(match["layer"], ep, ep_rank).start
        number = int(match["number"]) + direction * first_on_rank
        return f"{match['layer']}experts.deepspeed_experts.{number}{match['tensor']}"
