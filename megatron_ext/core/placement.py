"""How the tensor-parallel shards of one parameter relate to its logical tensors.

A parameter is one logical tensor, or several *parts* fused together (q, k and v; gate and up). A placement
is declared once and serves for merging and for splitting. There are four kinds, and each answers the same questions.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from megatron_ext.core.geometry import Box, Shape, with_dim

WHOLE = ""  # the name of the only part of a parameter that is not fused


class Block(NamedTuple):
    """A box of a logical part that lies in a shard."""

    part: str
    box: Box  # in the part's coordinates
    origin: Shape  # the index in the shard at which the box starts

    @property
    def shard_box(self) -> Box:
        """The same elements in the shard's coordinates."""
        return self.box.moved(self.box.start, self.origin)


def whole_block(shape: Shape, part: str = WHOLE) -> tuple[Block, ...]:
    """The blocks of a shard that is all of one part."""
    return (Block(part, Box.whole(shape), (0,) * len(shape)),)


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor."""

    shape: Shape
    summed: bool = False  # the ranks' values add up to the logical one

    @property
    def parts(self) -> dict[str, Shape]:
        """The shape of each logical tensor."""
        return {WHOLE: self.shape}

    def shard_shape(self, rank: int, tp: int) -> Shape:
        """The shape of a rank's tensor, which is the same on all."""
        return self.shape

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        """What a rank holds: everything."""
        return whole_block(self.shape)

    def obstacle(self, tp: int) -> str | None:
        """Why it cannot be laid out for this TP degree. It always can."""
        return None


@dataclass(frozen=True)
class Sliced:
    """Cut along `dim`. There the fused tensor is a series of groups, each with an equal slice of every part.

    Ranks take whole groups. With parts q, k and v in two groups, the order is q0 k0 v0 q1 k1 v1.
    """

    shape: Shape  # of the fused tensor
    dim: int
    sizes: tuple[tuple[str, int], ...]  # each part's name, and its size along `dim`
    groups: int | None = None  # None for one group per rank, so that the order depends on TP
    units: int = 0  # a count of things that cannot be cut, such as heads. TP must divide it too
    unit_name: str = ""
    role: str = ""  # "qkv" and "vocabulary" can be laid out anew

    @property
    def parts(self) -> dict[str, Shape]:
        """The shape of each logical tensor."""
        return {part: with_dim(self.shape, self.dim, size) for part, size in self.sizes}

    @property
    def depends_on_tp(self) -> bool:
        """Whether the shards, side by side, differ from the unsharded tensor."""
        return len(self.sizes) > 1 and self.groups is None

    def shard_shape(self, rank: int, tp: int) -> Shape:
        """The shape of a rank's tensor, which is the same on all."""
        return with_dim(self.shape, self.dim, self.shape[self.dim] // tp)

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        """What a rank holds: a slice of every part for each of its groups."""
        return _sliced_blocks(self, rank, tp)

    def obstacle(self, tp: int) -> str | None:
        """Why it cannot be laid out for this TP degree, as the middle of a refusal. None if it can."""
        if self.units % tp:
            return f"the model has {self.units} {self.unit_name}"
        part_sizes = [size for _, size in self.sizes]
        if gcd(self.groups or 0, *part_sizes) % tp:
            return f"a tensor of shape {list(self.shape)} does not divide along dimension {self.dim}"
        return None


@lru_cache(maxsize=4096)
def _sliced_blocks(sliced: Sliced, rank: int, tp: int) -> tuple[Block, ...]:
    groups = sliced.groups or tp
    whole = Box.whole(sliced.shape)
    blocks = []
    position_in_shard = 0
    for group in range(rank * groups // tp, (rank + 1) * groups // tp):
        for part, size in sliced.sizes:
            width = size // groups
            box = whole.along(sliced.dim, group * width, (group + 1) * width)
            origin = with_dim(whole.start, sliced.dim, position_in_shard)
            blocks.append(Block(part, box, origin))
            position_in_shard += width
    return tuple(blocks)


@dataclass(frozen=True)
class Recorded:
    """Blocks that the checkpoint lists for its own TP degree (AutoTP). They can be merged, not cut anew."""

    shape: Shape
    shards: tuple[tuple[Shape, tuple[Block, ...]], ...]  # each rank's shape and blocks

    @property
    def parts(self) -> dict[str, Shape]:
        """The shape of each logical tensor."""
        return {WHOLE: self.shape}

    def shard_shape(self, rank: int, tp: int) -> Shape:
        """The shape of a rank's tensor."""
        if tp == 1:
            return self.shape
        shape, _ = self.shards[rank]
        return shape

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        """What a rank holds."""
        if tp == 1:
            return whole_block(self.shape)
        _, blocks = self.shards[rank]
        return blocks

    def obstacle(self, tp: int) -> str | None:
        """Why it cannot be laid out for this TP degree, as the middle of a refusal. None if it can."""
        if tp in (1, len(self.shards)):
            return None
        return "AutoTP picks its own split at launch (for other degrees use to-universal)"


@dataclass(frozen=True)
class Opaque:
    """No rule is known, so each rank's shard is a part of its own and TP cannot change."""

    shapes: tuple[Shape, ...]  # by rank
    reason: str = ""  # why there is no rule
    replicas: bool = False  # the rule is known, but the ranks' copies are being kept apart

    def _part(self, rank: int) -> str:
        return WHOLE if len(self.shapes) == 1 else f"tp{rank}"

    @property
    def parts(self) -> dict[str, Shape]:
        """The shape of each logical tensor."""
        return {self._part(rank): shape for rank, shape in enumerate(self.shapes)}

    def shard_shape(self, rank: int, tp: int) -> Shape:
        """The shape of a rank's tensor."""
        return self.shapes[rank]

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        """What a rank holds: all of its own part."""
        return whole_block(self.shapes[rank], self._part(rank))

    def obstacle(self, tp: int) -> str | None:
        """Why it cannot be laid out for this TP degree, as the middle of a refusal. None if it can."""
        if tp == len(self.shapes):
            return None
        return self.reason


Placement = Replicated | Sliced | Recorded | Opaque


def with_shape(placement: Placement, shape: Shape) -> Placement:
    """The same split for a tensor of another shape. It must be of one part, and if Opaque or Recorded of one rank."""
    if isinstance(placement, Sliced):
        return replace(placement, shape=shape, sizes=((WHOLE, shape[placement.dim]),))
    if isinstance(placement, Replicated):
        return replace(placement, shape=shape)
    if isinstance(placement, Recorded):
        return Recorded(shape, ((shape, whole_block(shape)),))
    return replace(placement, shapes=(shape,))
