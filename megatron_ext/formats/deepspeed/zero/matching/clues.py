"""What goes into matching one rank's buffers to its parameters, and what comes out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_ext.core.block_codes import BlockCode
from megatron_ext.core.losses import Loss
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Scalar
from megatron_ext.core.tensors import Tensor
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.shards import Shapes
from megatron_ext.formats.deepspeed.zero.saved_optimizer import Buffer


@dataclass(frozen=True)
class Clues:
    """What the rest of the checkpoint knows about one model-parallel rank."""

    mp_rank: int
    param_shapes: list[Shapes]  # as it was saved. Empty if it was not
    lists_buffer_order: bool  # whether this release's param_shapes is in the order of the buffers
    stated_names: list[str]  # the groups of the user's rules file, end to end
    shapes: Shapes  # of this rank's shard of every tensor
    weights: dict[str, Tensor]  # those that this rank's masters must round to
    pools: list[list[str]]  # guesses at the parameters that it has, in the model's order. The likeliest is first
    experts: Experts
    is_known_trainer: bool  # if so, its groups are in the model's order

    @property
    def label(self) -> str:
        """The rank as a refusal names it."""
        return f"mp_rank_{self.mp_rank:02d} of the checkpoint"


@dataclass(frozen=True)
class ExpertRank:
    """One EP rank. A dense model has a single one, which passes all names through."""

    experts: Experts
    ep: int
    ep_rank: int

    def among(self, names: Iterable[str]) -> list[str]:
        """The names without those of other ranks' experts."""
        return self.experts.held(names, self.ep, self.ep_rank)

    def own(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        """The buffers without those of other ranks' experts."""
        return [buffer for buffer in buffers if self.ep_rank % buffer.ep == buffer.ep_rank]

    def global_names(self, local_names: Iterable[str]) -> list[str]:
        """From the optimizer's names, which count this rank's experts from 0, to the model's."""
        return [self.experts.overall(name, self.ep, self.ep_rank) for name in local_names]


class NamedBuffer(NamedTuple):
    """A buffer and the parameters in it, in their order."""

    buffer: Buffer
    names: list[str]


@dataclass
class Match:
    """One model-parallel rank's optimizer state, by parameter."""

    ep: int = 1
    states: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # each parameter's masters and moments
    scalars: dict[str, dict[str, Scalar]] = field(default_factory=dict)
    encodings: dict[str, dict[str, BlockCode]] = field(default_factory=dict)  # of the states saved in 8 bits
    group_of: dict[str, int] = field(default_factory=dict)
    buffers: list[NamedBuffer] = field(default_factory=list)  # those of the first EP rank
    mismatched: list[str] = field(default_factory=list)  # weights that their masters do not round to
    notes: list[Note] = field(default_factory=list)
    assumed_order: Loss | None = None  # set if the files do not prove which entry is which parameter's
    by_value: bool = False  # the order was not recorded, and was found by holding masters against weights

    def add(self, name: str, buffer: Buffer, states: dict[str, Tensor]) -> None:
        """Records a parameter's state. Of one that several EP ranks have, the first rank's counts."""
        self.group_of.setdefault(name, buffer.group)
        if states and name not in self.states:
            self.states[name] = states
            self.scalars[name] = buffer.scalars
