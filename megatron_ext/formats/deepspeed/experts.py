"""The names of experts, in the whole model and on one EP rank.

DeepSpeed-MoE numbers experts globally in their weight files, and from 0 on each rank in the optimizer. AutoEP stacks a
rank's experts under one name, the same on every rank; we add the rank to it, and count that share as one expert.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_EXPERT = re.compile(r"(?P<layer>.*\bdeepspeed_moe\.)experts\.deepspeed_experts\.(?P<number>\d{1,6})(?P<tensor>\..+)")
_SHARE = re.compile(r"(?P<stack>(?P<layer>.*)experts\.w\d) on EP rank (?P<number>\d{1,6})")


def _match(name: str) -> re.Match[str] | None:
    return _EXPERT.fullmatch(name) or _SHARE.fullmatch(name)


def is_expert(name: str) -> bool:
    """Whether a tensor belongs to an expert."""
    return _match(name) is not None


def is_numbered_expert(name: str) -> bool:
    """Whether a tensor belongs to one of DeepSpeed-MoE's experts, which are modules of their own."""
    return _EXPERT.fullmatch(name) is not None


def layer_of(name: str) -> str | None:
    """The prefix of the MoE module that an expert's tensor belongs to. None for any other tensor."""
    match = _match(name)
    return match["layer"] if match else None


def number_of(name: str) -> int | None:
    """The number of the expert that a tensor belongs to. None for any other tensor."""
    match = _match(name)
    return int(match["number"]) if match else None


def share_name(stack: str, ep_rank: int) -> str:
    """Our name for one EP rank's share of one of AutoEP's stacks."""
    return f"{stack} on EP rank {ep_rank}"


def stack_of(name: str) -> str:
    """The stack that a share belongs to. Any other name passes through."""
    match = _SHARE.fullmatch(name)
    return match["stack"] if match else name


def with_shares(names: Iterable[str], stacks: Collection[str], ep: int) -> list[str]:
    """The names, with those of all EP ranks' shares in the place of each stack's."""
    expanded = []
    for name in names:
        if name in stacks:
            expanded += [share_name(name, ep_rank) for ep_rank in range(ep)]
        else:
            expanded.append(name)
    return expanded


def group_name(ep: int) -> str:
    """What DeepSpeed calls the ranks that share out the experts, and the optimizer's groups of experts."""
    return f"ep_size_{ep}"


def is_data_first(config: Mapping[str, Any]) -> bool:
    """Whether a DeepSpeed config gives the same experts to neighbouring ranks."""
    return config.get("use_data_before_expert_parallelism") is True


def holders(dp: int, ep: int, ep_rank: int, data_first: bool) -> range:
    """The DP ranks that hold one EP rank's experts: neighbours if `data_first`, and else every ep-th."""
    if data_first:
        return range(ep_rank * dp // ep, (ep_rank + 1) * dp // ep)
    return range(ep_rank, dp, ep)


def ep_rank_of(dp_rank: int, dp: int, ep: int, data_first: bool) -> int:
    """The EP rank among whose `holders` a DP rank is."""
    if data_first:
        return dp_rank * ep // dp
    return dp_rank % ep


class Experts:
    """Which experts of a model each EP rank holds, and what it calls them. Other tensors' names pass through."""

    def __init__(self, names: Iterable[str]) -> None:
        self.counts: dict[str, int] = {}  # of experts, by MoE layer
        self._stacks: set[str] = set()
        for name in names:
            match = _match(name)
            if match is None:
                continue
            layer = match["layer"]
            self.counts[layer] = max(self.counts.get(layer, 0), int(match["number"]) + 1)
            if match.re is _SHARE:
                self._stacks.add(match["stack"])

    def held(self, names: Iterable[str], ep: int, ep_rank: int) -> list[str]:
        """The names without those of other ranks' experts."""
        kept = []
        for name in names:
            match = _match(name)
            if match is None or int(match["number"]) in self._numbers_on(match["layer"], ep, ep_rank):
                kept.append(name)
        return kept

    def local(self, name: str, ep: int, ep_rank: int) -> str:
        """The name that a tensor has on the rank, from the one that it has in the whole model."""
        return self._renumbered(stack_of(name), ep, ep_rank, direction=-1)

    def overall(self, name: str, ep: int, ep_rank: int) -> str:
        """The name that a tensor has in the whole model, from the one that it has on the rank."""
        if name in self._stacks:
            return share_name(name, ep_rank)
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
