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
    kind: Literal["replicated", "summed", "sliced"]
    dim: int = 0
    parts: tuple[tuple[str, int], ...] = ((WHOLE, 1),)  # names and relative sizes
    groups: int | None = None
    units: int = 0
    unit_name: str = ""
    role: str = ""
    average: bool = False  # replicas are expected to differ, and their mean is wanted

    def place(self, shapes: Sequence[Shape]) -> Placement:
        shape, tp = shapes[0], len(shapes)
        if any(other != shape for other in shapes):
            if self.kind != "sliced" or len(self.parts) > 1:
                raise MisfitError("its shards differ in shape")
            return side_by_side(shapes, self.dim)
        if self.kind != "sliced":
            return Replicated(shape, summed=self.kind == "summed")
        if self.dim >= len(shape):
            raise MisfitError(f"it has no dimension {self.dim}")
        size, weight = shape[self.dim] * tp, sum(share for _, share in self.parts)
        sizes = tuple((part, size * share // weight) for part, share in self.parts)
        whole = with_dim(shape, self.dim, size)
        sliced = Sliced(whole, self.dim, sizes, self.groups, self.units, self.unit_name, self.role)
        uneven = sum(n for _, n in sizes) != size or any(n % (self.groups or 1) for _, n in sizes)
        if uneven or sliced.obstacle(tp):
            raise MisfitError(f"its size of {size} along dimension {self.dim} does not fit the rule at TP={tp}")
        return sliced


def side_by_side(shapes: Sequence[Shape], dim: int, widths: Sequence[Sequence[int]] = ()) -> Recorded:
    """Uneven shards joined along dim. If they are fused, widths[part][rank] says how they are made up."""
    if any(dim >= len(shape) or with_dim(shape, dim, 0) != with_dim(shapes[0], dim, 0) for shape in shapes):
        raise MisfitError(f"its shards cannot be joined along dimension {dim}")
    widths = widths or [[shape[dim] for shape in shapes]]
    if [sum(column) for column in zip(*widths)] != [shape[dim] for shape in shapes]:
        raise MisfitError("the recorded widths do not add up to its shards")
    whole = Box.whole(with_dim(shapes[0], dim, sum(map(sum, widths))))
    blocks: list[list[Block]] = [[] for _ in shapes]
    start = 0
    for part in widths:
        for held, width in zip(blocks, part):
            origin = with_dim(whole.start, dim, sum(block.box.shape[dim] for block in held))
            held.append(Block(WHOLE, whole.along(dim, start, start + width), origin))
            start += width
    return Recorded(whole.shape, tuple(zip(shapes, map(tuple, blocks))))


REPLICATED = Rule("replicated")
SUMMED = Rule("summed")
COLUMN = Rule("sliced")
ROW = Rule("sliced", dim=1)
VOCABULARY = Rule("sliced", role="vocabulary")


def qkv(heads: int, kv_heads: int, layout: str) -> Rule:
    """'grouped' rows are [kv group][q heads, k, v]. In the 'blocked' layout each shard is [all q, all k, all v].

    In the 'interleaved' layout each query head is followed by an equal slice of all k, and then of all v.
    """
    parts = (("q", heads), ("k", kv_heads), ("v", kv_heads))
    unit_name = "attention heads" if heads == kv_heads else "key/value heads"
    groups = {"grouped": kv_heads, "interleaved": heads, "blocked": None}[layout]
    return Rule("sliced", 0, parts, groups, kv_heads, unit_name, "qkv")
