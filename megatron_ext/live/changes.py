"""New values for a running model wait here until every rank has all of its own, so that a failure changes nothing."""

from __future__ import annotations

import torch

from megatron_ext.core.parameter import WEIGHT
from megatron_ext.live.engine import partitions_only
from megatron_ext.live.model import LiveModel


class Changes:
    """This rank's parts of the new values, on the CPU. The model stays as it is until `commit`."""

    def __init__(self, model: LiveModel) -> None:
        self.model = model
        self._parts: dict[tuple[str, str], torch.Tensor | None] = {}  # by name and state. None stands for zeros

    def set_part(self, name: str, state: str, part: torch.Tensor) -> None:
        """Stages what this rank holds of one state."""
        self._parts[name, state] = part

    def set_whole(self, name: str, state: str | None, whole: torch.Tensor) -> None:
        """Stages this rank's part of an unsharded tensor, if it has one.

        With no state it is the value itself: the master, and the weight that is rounded from it.
        """
        local = self.model.local.get(name)
        if local is None:
            return
        if state is not None:
            self.set_part(name, state, self.model.part_of(name, state, whole))
            return
        if local.master_buffer:
            whole = whole.to(local.master_buffer.tensor.dtype)
        for value_state in dict.fromkeys([self.model.entries[name].best, WEIGHT]):
            self.set_part(name, value_state, self.model.part_of(name, value_state, whole))

    def reset_moments(self, name: str) -> None:
        """Stages zeros for all the moments that this rank holds of a tensor."""
        if local := self.model.local.get(name):
            for moment in local.moments:
                self._parts[name, moment] = None

    def default_to_zeros(self, name: str, state: str) -> None:
        """Stages zeros for a state, unless a value is staged."""
        self._parts.setdefault((name, state), None)

    def commit(self) -> None:
        """Writes everything into the engine. It is a collective call."""
        with partitions_only(self.model.engine), torch.no_grad():
            for (name, state), new_part in self._parts.items():
                present_part = self.model.local[name].part(state)
                if present_part is None:
                    continue
                if new_part is None:
                    present_part.zero_()
                else:
                    present_part.copy_(new_part.view(present_part.shape))
