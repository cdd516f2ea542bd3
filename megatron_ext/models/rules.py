"""A rule says how tensor parallelism cuts a parameter. With the shards' shapes it gives a placement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from megatron_ext.core.geometry import Box, Shape, with_dim
from megatron_ext.core.placement import WHOLE, Block, Placement, Recorded, Replicated, Sliced


class MisfitError(ValueError):
    """No rule fits a tensor. The message completes 'it has no rule: ...'."""


@dataclass(frozen=True)
class Rule:
    """A way to cut a parameter of any size. The fields from `dim` to `role` are for a sliced one: see `Sliced`."""

    kind: Literal["replicated", "summed", "sliced"]
    dim: int = 0
    parts: tuple[tuple[str, int], ...] = ((WHOLE, 1),)  # each one's name and relative size
    groups: int | None = None  # how many times the parts alternate. None for once on each rank
    units: int = 0  # a count of things that cannot be cut, such as heads
    unit_name: str = ""
    role: str = ""  # "qkv" and "vocabulary" can be laid out anew
    average: bool = False  # replicas are expected to differ, and their mean is wanted

    def place(self, shapes: Sequence[Shape]) -> Placement:
        """The placement of a parameter whose TP ranks hold shards of these shapes. Raises MisfitError."""
        if any(shape != shapes[0] for shape in shapes):
            if self.kind != "sliced" or len(self.parts) > 1:
                raise MisfitError("its shards differ in shape")
            return side_by_side(shapes, self.dim)
        if self.kind == "sliced":
            return self._sliced(shapes[0], tp=len(shapes))
        return Replicated(shapes[0], summed=self.kind == "summed")

    def _sliced(self, shard_shape: Shape, tp: int) -> Sliced:
        if self.dim >= len(shard_shape):
            raise MisfitError(f"it has no dimension {self.dim}")
        size = shard_shape[self.dim] * tp
        all_shares = sum(share for _, share in self.parts)
        part_sizes = tuple((part, size * share // all_shares) for part, share in self.parts)
        shape = with_dim(shard_shape, self.dim, size)
        sliced = Sliced(shape, self.dim, part_sizes, self.groups, self.units, self.unit_name, self.role)

        parts_fill_it = sum(part_size for _, part_size in part_sizes) == size
        groups_are_equal = all(part_size % (self.groups or 1) == 0 for _, part_size in part_sizes)
        if not parts_fill_it or not groups_are_equal or sliced.obstacle(tp):
            raise MisfitError(f"its size of {size} along dimension {self.dim} does not fit the rule at TP={tp}")
        return sliced


REPLICATED = Rule("replicated")
SUMMED = Rule("summed")
COLUMN = Rule("sliced")
ROW = Rule("sliced", dim=1)
VOCABULARY = Rule("sliced", role="vocabulary")


def side_by_side(shapes: Sequence[Shape], dim: int, widths: Sequence[Sequence[int]] = ()) -> Recorded:
    """The placement of uneven shards, joined along `dim`. If they are fused, widths[part][rank] says how."""
    for shape in shapes:
        if dim >= len(shape) or with_dim(shape, dim, 0) != with_dim(shapes[0], dim, 0):
            raise MisfitError(f"its shards cannot be joined along dimension {dim}")
    shard_widths = [shape[dim] for shape in shapes]
    if not widths:
        widths = [shard_widths]
    if [sum(on_one_rank) for on_one_rank in zip(*widths)] != shard_widths:
        raise MisfitError("the recorded widths do not add up to its shards")

    whole_width = sum(sum(part_widths) for part_widths in widths)
    whole = Box.whole(with_dim(shapes[0], dim, whole_width))
    blocks_by_rank: list[list[Block]] = [[] for _ in shapes]
    start = 0
    for part_widths in widths:
        for blocks, width in zip(blocks_by_rank, part_widths):
            start_in_shard = sum(block.box.shape[dim] for block in blocks)
            origin = with_dim(whole.start, dim, start_in_shard)
            blocks.append(Block(WHOLE, whole.along(dim, start, start + width), origin))
            start += width
    shards = tuple((shape, tuple(blocks)) for shape, blocks in zip(shapes, blocks_by_rank))
    return Recorded(whole.shape, shards)
