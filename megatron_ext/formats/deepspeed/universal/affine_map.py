"""AutoTP's affine map: for each TP rank, the pieces of a whole tensor that its shard is made of.

A piece has a shape and two addresses, `source` in the whole tensor and `dest` in the shard. An address is an offset
in elements, and strides.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import Any

from megatron_ext.containers.torch_objects import checked_shape
from megatron_ext.core.geometry import Box, Shape, strides_of
from megatron_ext.core.placement import WHOLE, Block, Placement, Recorded, Replicated
from megatron_ext.models.rules import MisfitError


def placement(tensor_map: dict[str, Any], shard_shapes: Sequence[Shape]) -> Placement:
    """The placement that one tensor's map describes. Raises MisfitError for a map that no placement can express."""
    whole_shape = checked_shape(tensor_map["logical_shape"])
    map_by_rank = {int(tp_rank): rank_map for tp_rank, rank_map in tensor_map["ranks"].items()}
    shards = []
    boxes: list[Box] = []
    for tp_rank, shard_shape in enumerate(shard_shapes):
        blocks = _blocks(map_by_rank[tp_rank]["pieces"], whole_shape, shard_shape)
        shards.append((shard_shape, blocks))
        boxes.extend(block.box for block in blocks)

    if all(box.shape == whole_shape for box in boxes) and all(shape == whole_shape for shape in shard_shapes):
        return Replicated(whole_shape)
    if not _cover_once(boxes, whole_shape):
        raise MisfitError("its affine map has parts that several ranks share")
    return Recorded(whole_shape, tuple(shards))


def _blocks(pieces: Sequence[dict[str, Any]], whole_shape: Shape, shard_shape: Shape) -> tuple[Block, ...]:
    blocks = []
    for piece in pieces:
        piece_shape = checked_shape(piece["shape"])
        if piece.get("scale", 1) != 1:
            raise MisfitError("its affine map scales it")
        if prod(piece_shape) == 0:
            continue
        start_in_whole = _start_index(piece["source"], whole_shape, piece_shape)
        start_in_shard = _start_index(piece["dest"], shard_shape, piece_shape)
        box = Box.whole(piece_shape).moved((0,) * len(piece_shape), start_in_whole)
        blocks.append(Block(WHOLE, box, start_in_shard))
    if sum(block.box.numel for block in blocks) != prod(shard_shape):
        raise MisfitError("its affine map does not fit its shards")
    return tuple(blocks)


def _start_index(address: Sequence[Any], tensor_shape: Shape, piece_shape: Shape) -> Shape:
    """The index of a piece's first element in a tensor."""
    offset = operator.index(address[0])
    if not _is_plain_box(piece_shape, address[1], tensor_shape):
        raise MisfitError("its affine map is not made of plain boxes")
    start = tuple(offset // stride % max(size, 1) for stride, size in zip(strides_of(tensor_shape), tensor_shape))
    ends_inside = all(0 <= width <= size - first for first, width, size in zip(start, piece_shape, tensor_shape))
    if not 0 <= offset < prod(tensor_shape) or not ends_inside:
        raise MisfitError("its affine map points outside the tensor")
    return start


def _is_plain_box(piece_shape: Shape, piece_strides: Sequence[int], tensor_shape: Shape) -> bool:
    if len(piece_shape) != len(tensor_shape):
        return False
    for width, piece_stride, tensor_stride in zip(piece_shape, piece_strides, strides_of(tensor_shape)):
        if width > 1 and piece_stride != tensor_stride:
            return False
    return True


def _cover_once(boxes: list[Box], shape: Shape) -> bool:
    if sum(box.numel for box in boxes) != prod(shape):
        return False
    return not any(one.intersect(other) for one, other in combinations(boxes, 2))
