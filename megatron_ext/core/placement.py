"""How the tensor-parallel shards of one parameter relate to its logical tensors.

A parameter is one logical tensor, or several *parts* fused together (q, k and v; gate and up). A placement
is declared once and serves for merging and for splitting.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from megatron_ext.core.geometry import Box, Shape, with_dim

WHOLE = ""  # the name of the only part of a parameter that is not fused


class Block(NamedTuple):
    """`box` of a part lies in a shard, starting at `origin`."""

    part: str
    box: Box
    origin: Shape

    @property
    def shard_box(self) -> Box:
        return self.box.moved(self.box.start, self.origin)


def whole_block(shape: Shape, part: str = WHOLE) -> tuple[Block, ...]:
    return (Block(part, Box.whole(shape), (0,) * len(shape)),)


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor. If `summed`, the ranks' values add up to the logical one."""

    shape: Shape
    summed: bool = False

    @property
    def parts(self) -> dict[str, Shape]:
        return {WHOLE: self.shape}

    def shard_shape(self, rank: int, tp: int) -> Shape:
        return self.shape

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        return whole_block(self.shape)

    def obstacle(self, tp: int) -> str | None:
        return None


@dataclass(frozen=True)
class Sliced:
    """Cut along `dim`. There the fused tensor is a series of groups, each with an equal slice of every part.

    Ranks take whole groups. With `groups` None there is one group per rank, so the order depends on TP.
    TP must also divide `units`, a count of things that cannot be cut, such as heads.
    """

    shape: Shape
    dim: int
    sizes: tuple[tuple[str, int], ...]
    groups: int | None = None
    units: int = 0
    unit_name: str = ""
    role: str = ""  # "qkv" and "vocabulary" can be laid out anew

    @property
    def parts(self) -> dict[str, Shape]:
        return {part: with_dim(self.shape, self.dim, size) for part, size in self.sizes}

    @property
    def depends_on_tp(self) -> bool:
        """Whether the shards, side by side, differ from the unsharded tensor."""
        return len(self.sizes) > 1 and self.groups is None

    def shard_shape(self, rank: int, tp: int) -> Shape:
        return with_dim(self.shape, self.dim, self.shape[self.dim] // tp)

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        return _sliced_blocks(self, rank, tp)

    def obstacle(self, tp: int) -> str | None:
        if self.units % tp:
            return f"the model has {self.units} {self.unit_name}"
        if gcd(self.groups or 0, *(size for _, size in self.sizes)) % tp:
            return f"a tensor of shape {list(self.shape)} does not divide along dimension {self.dim}"
        return None


@lru_cache(maxsize=4096)
def _sliced_blocks(sliced: Sliced, rank: int, tp: int) -> tuple[Block, ...]:
    groups = sliced.groups or tp
    zero = (0,) * len(sliced.shape)
    blocks, position = [], 0
    for group in range(rank * groups // tp, (rank + 1) * groups // tp):
        for part, size in sliced.sizes:
            width = size // groups
            box = Box.whole(sliced.shape).along(sliced.dim, group * width, (group + 1) * width)
            blocks.append(Block(part, box, with_dim(zero, sliced.dim, position)))
            position += width
    return tuple(blocks)


@dataclass(frozen=True)
class Recorded:
    """Blocks that the checkpoint lists for its own TP degree (AutoTP). They can be merged, not cut anew."""

    shape: Shape
    shards: tuple[tuple[Shape, tuple[Block, ...]], ...]

    @property
    def parts(self) -> dict[str, Shape]:
        return {WHOLE: self.shape}

    def shard_shape(self, rank: int, tp: int) -> Shape:
        return self.shape if tp == 1 else self.shards[rank][0]

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        return whole_block(self.shape) if tp == 1 else self.shards[rank][1]

    def obstacle(self, tp: int) -> str | None:
        if tp in (1, len(self.shards)):
            return None
        return "AutoTP picks its own split at launch (for other degrees use to-universal)"


@dataclass(frozen=True)
class Opaque:
    """No rule is known, so each rank's shard is a part of its own and TP cannot change."""

    shapes: tuple[Shape, ...]
    reason: str = ""
    replicas: bool = False  # the rule is known, but the ranks' copies are being kept apart

    def _part(self, rank: int) -> str:
        return WHOLE if len(self.shapes) == 1 else f"tp{rank}"

    @property
    def parts(self) -> dict[str, Shape]:
        return {self._part(rank): shape for rank, shape in enumerate(self.shapes)}

    def shard_shape(self, rank: int, tp: int) -> Shape:
        return self.shapes[rank]

    def blocks(self, rank: int, tp: int) -> tuple[Block, ...]:
        return whole_block(self.shapes[rank], self._part(rank))

    def obstacle(self, tp: int) -> str | None:
        return None if tp == len(self.shapes) else self.reason


Placement = Replicated | Sliced | Recorded | Opaque
