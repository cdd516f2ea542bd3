"""Where one rank of a running engine keeps a parameter's master, moments and 16-bit copy.

DeepSpeed's safe_get and safe_set functions do not suffice: they know neither stage 0's masters nor frozen
parameters, they go wrong under round_robin_gradients, and they cannot create the state of a new optimizer.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind

ParamGroup = dict[str, Any]  # one of a torch optimizer's param_groups


class ElementRange(NamedTuple):
    """Some elements of a tensor's flattened TP shard."""

    start: int
    stop: int

    @property
    def numel(self) -> int:
        return self.stop - self.start


@dataclass(eq=False)
class MasterBuffer:
    """A tensor that the base optimizer updates: a flat partition, or one parameter's master."""

    tensor: torch.Tensor
    group: ParamGroup
    optimizer_state: dict[Any, dict[str, Any]]  # the base optimizer's, for all its tensors
    partitioned: bool  # whether each data-parallel rank has another part
    names: list[str] = field(default_factory=list)  # of the parameters that lie in it

    @property
    def state(self) -> dict[str, Any]:
        """The optimizer's moments and counts for this tensor. Empty before its first step."""
        return self.optimizer_state.get(self.tensor, {})

    @property
    def moments(self) -> list[str]:
        """The names of the states that have a value for each element."""
        moments = []
        for key, value in self.state.items():
            if key != "step" and torch.is_tensor(value) and value.shape == self.tensor.shape:
                moments.append(key)
        return moments


@dataclass(eq=False)
class LocalTensor:
    """One of the model's parameters or buffers, as this rank has it."""

    tensor: Any  # the module's own. At stage 3 it has DeepSpeed's ds_* attributes, and no values
    kind: Kind
    master_buffer: MasterBuffer | None = None  # None if it is not trained
    master_range: ElementRange = field(default=ElementRange(0, 0))  # what this rank's optimizer holds of it
    offset_in_buffer: int = 0  # where that range starts, in elements
    on_first_dp_rank: bool = True  # of the data-parallel ranks that hold it

    @property
    def is_stage3(self) -> bool:
        return hasattr(self.tensor, "ds_tensor")

    @property
    def shape(self) -> Shape:
        """That of its whole TP shard."""
        if self.is_stage3:
            return tuple(self.tensor.ds_shape)
        return tuple(self.tensor.shape)

    @property
    def moments(self) -> list[str]:
        """The names of the moments that the optimizer has for it so far."""
        if self.master_buffer is None:
            return []
        return self.master_buffer.moments

    def range_of(self, state: str) -> ElementRange:
        """The elements that this rank holds of a state."""
        if state != WEIGHT:
            return self.master_range
        numel = prod(self.shape)
        if not self.is_stage3:
            return ElementRange(0, numel)
        partition_numel = self.tensor.ds_tensor.ds_numel
        start = dist.get_rank(self.tensor.ds_process_group) * partition_numel
        return ElementRange(min(numel, start), min(numel, start + partition_numel))

    def is_partitioned(self, state: str) -> bool:
        """Whether each data-parallel rank holds another part of a state."""
        if state == WEIGHT or self.master_buffer is None:
            return self.is_stage3
        return self.master_buffer.partitioned

    def part(self, state: str) -> torch.Tensor | None:
        """This rank's part of a state, to read or to write into. Whole tensors keep their shape."""
        if state == WEIGHT:
            return self._part_of_weight()
        if self.master_buffer is None:
            return None
        if state == MASTER:
            values = self.master_buffer.tensor.data
        elif state in self.master_buffer.moments:
            values = self.master_buffer.state[state].data
        else:
            return None
        if values.dim() != 1:
            return values
        return values[self.offset_in_buffer : self.offset_in_buffer + self.master_range.numel]

    def _part_of_weight(self) -> torch.Tensor:
        weight: torch.Tensor = self.tensor.data
        if self.is_stage3:
            weight = self.tensor.ds_tensor.data[: self.range_of(WEIGHT).numel]
        return weight
