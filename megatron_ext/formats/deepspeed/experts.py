"""DeepSpeed-MoE numbers experts globally in their weight files, and from 0 on each rank in the optimizer."""

from __future__ import annotations

import re
from collections.abc import Iterable

_EXPERT = re.compile(r"(.*\bdeepspeed_moe\.)experts\.deepspeed_experts\.(\d{1,6})(\..+)")


def is_expert(name: str) -> bool:
    return _EXPERT.fullmatch(name) is not None


def layer_of(name: str) -> str | None:
    """The prefix of the MoE module that the expert belongs to."""
    found = _EXPERT.fullmatch(name)
    return found[1] if found else None


def number_of(name: str) -> int | None:
    found = _EXPERT.fullmatch(name)
    return int(found[2]) if found else None


def holders(dp: int, ep: int, ep_rank: int, data_first: bool) -> list[int]:
    """The DP ranks that hold one EP rank's experts."""
    return list(range(ep_rank * dp // ep, (ep_rank + 1) * dp // ep) if data_first else range(ep_rank, dp, ep))


class Experts:
    """A layer with fewer experts than EP ranks spreads them over only that many. Other names pass through."""

    def __init__(self, names: Iterable[str]) -> None:
        self.counts: dict[str, int] = {}
        for found in filter(None, map(_EXPERT.fullmatch, names)):
            self.counts[found[1]] = max(self.counts.get(found[1], 0), int(found[2]) + 1)

    def _share(self, layer: str, ep: int, ep_rank: int) -> range:
        count = self.counts.get(layer, 1)
        ep = min(ep, count)
        return range(ep_rank % ep * count // ep, (ep_rank % ep + 1) * count // ep)

    def _shifted(self, name: str, ep: int, ep_rank: int, sign: int) -> str:
        found = _EXPERT.fullmatch(name)
        if not found:
            return name
        number = int(found[2]) + sign * self._share(found[1], ep, ep_rank).start
        return f"{found[1]}experts.deepspeed_experts.{number}{found[3]}"

    def held(self, names: Iterable[str], ep: int, ep_rank: int) -> list[str]:
        found = ((name, _EXPERT.fullmatch(name)) for name in names)
        return [name for name, at in found if not at or int(at[2]) in self._share(at[1], ep, ep_rank)]

    def local(self, name: str, ep: int, ep_rank: int) -> str:
        return self._shifted(name, ep, ep_rank, -1)

    def overall(self, name: str, ep: int, ep_rank: int) -> str:
        return self._shifted(name, ep, ep_rank, 1)
