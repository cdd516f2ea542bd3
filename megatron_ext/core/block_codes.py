"""Optimizer state that is kept in 8 bits: one code for each element, and one scale for each block of elements.

A value is `book[code] * scale`, and a block's scale is the largest magnitude in it. Blocks run through the whole tensor
that the optimizer updates, so under ZeRO they cross the boundaries of parameters and move with every new partition.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from megatron_ext.core.dtypes import FLOAT32, UINT8, Array
from megatron_ext.core.geometry import Box, span_of
from megatron_ext.core.reading import Reader
from megatron_ext.core.tensors import Flat, Stored, Tensor
from megatron_ext.core.views import Storage, View

_SCALES_CHUNK_NUMEL = 1 << 18
_CHUNK_NUMEL = 1 << 16  # the arrays for so many elements stay in the CPU's cache
_BUCKET_SHIFT = 16  # a bucket is all float32 values that share their upper 16 bits


class _Buckets(NamedTuple):
    """Finds the nearest value in a code book, many times faster than a binary search."""

    lowest_code: Array  # of any value in each bucket
    upper_bounds: Array  # by code: the largest value that it stands for
    most_bounds: int  # that fall inside one bucket


@dataclass(frozen=True)
class BlockCode:
    """How one state is encoded."""

    book_bytes: bytes  # 256 float32 values in rising order, from -1 or 0 to 1
    block_numel: int

    @cached_property
    def book(self) -> Array:
        """The value of each code, before it is scaled."""
        return np.frombuffer(self.book_bytes, FLOAT32)

    def block_count(self, numel: int) -> int:
        """How many scales a tensor has. Its last block may be short."""
        return -(-numel // self.block_numel)

    @cached_property
    def _buckets(self) -> _Buckets:
        bounds = (self.book[:-1] + self.book[1:]) / 2
        first_bits = np.arange(1 << (32 - _BUCKET_SHIFT), dtype=np.uint32) << _BUCKET_SHIFT
        last_bits = first_bits | ((1 << _BUCKET_SHIFT) - 1)
        first_codes = np.searchsorted(bounds, first_bits.view(FLOAT32))
        last_codes = np.searchsorted(bounds, last_bits.view(FLOAT32))
        is_finite = np.isfinite(first_bits.view(FLOAT32))
        return _Buckets(
            lowest_code=np.minimum(first_codes, last_codes).astype(UINT8),
            upper_bounds=np.append(bounds, FLOAT32.type(np.inf)),
            most_bounds=int(np.abs(last_codes - first_codes)[is_finite].max()),
        )

    def nearest_codes(self, values: Array) -> Array:
        """The code whose value in the book is nearest to each of these float32 values."""
        buckets = self._buckets
        codes: Array = buckets.lowest_code.take(values.view(np.uint32) >> _BUCKET_SHIFT)
        for _ in range(buckets.most_bounds):
            codes += values > buckets.upper_bounds.take(codes)
        return codes


class SavedBlocks(NamedTuple):
    """The scales that go with one saved tensor of codes."""

    code: BlockCode
    codes: View
    scales: View


class Decoded(Tensor):
    """The float32 values of a parameter's codes. `blocks` has the scales for each storage that they lie in."""

    __slots__ = ("blocks", "codes")

    def __init__(self, codes: Flat, blocks: Mapping[Storage, SavedBlocks]) -> None:
        super().__init__(codes.shape, FLOAT32)
        self.codes = codes
        self.blocks = blocks

    def seams(self, dim: int) -> set[int]:
        return self.codes.seams(dim)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        for piece, view in self.codes.pieces(box):
            blocks = self.blocks[view.storage]
            first = view.offset - blocks.codes.offset
            first_block, start_in_block = divmod(first, blocks.code.block_numel)
            stop_block = blocks.code.block_count(first + span_of(view.shape, view.strides))

            codes = reader.scratch(view.shape, UINT8)
            reader.request(view, codes)
            scales = reader.scratch((stop_block - first_block,), FLOAT32)
            Stored(blocks.scales).gather(Box((first_block,), (stop_block,)), scales, reader)
            decode = partial(_decode, blocks.code, view, start_in_block)
            reader.then(decode, (out[piece.within(box)],), (codes, scales))


def _decode(code: BlockCode, view: View, start_in_block: int, out: Array, codes: Array, scales: Array) -> None:
    """`scales` begins with the block in which the view does."""
    if view.contiguous:
        scale_of_each = np.repeat(scales, code.block_numel)[start_in_block : start_in_block + codes.size]
    else:
        indices = np.indices(view.shape, sparse=True)
        offsets = sum(index * stride for index, stride in zip(indices, view.strides))
        scale_of_each = scales.take((start_in_block + offsets) // code.block_numel)
    with np.errstate(all="ignore"):
        np.multiply(code.book.take(codes), scale_of_each.reshape(codes.shape), out=out)


class Encoded(Tensor):
    """A flat float32 tensor as bytes, with a row for each block: its codes, and then the four bytes of its scale.

    `values` must be filled up to whole blocks.
    """

    __slots__ = ("code", "values")

    def __init__(self, values: Tensor, code: BlockCode) -> None:
        super().__init__((code.block_count(values.numel), code.block_numel + FLOAT32.itemsize), UINT8)
        self.values = values
        self.code = code

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        block_numel = self.code.block_numel
        if box.start[1] >= block_numel:
            self._gather_scales(box, out, reader)
            return
        flat_box = Box((box.start[0] * block_numel,), (box.stop[0] * block_numel,))
        values = reader.scratch(flat_box.shape, FLOAT32)
        self.values.gather(flat_box, values, reader)
        columns = slice(box.start[1], box.stop[1])
        reader.then(partial(self._encode, columns), (out,), (values.reshape(-1, block_numel),))

    def _gather_scales(self, box: Box, out: Array, reader: Reader) -> None:
        """A few bytes of scales stand for many values, so those are read at once and a chunk at a time."""
        block_numel = self.code.block_numel
        blocks = np.empty((max(1, _SCALES_CHUNK_NUMEL // block_numel), block_numel), FLOAT32)
        for start in range(0, len(out), len(blocks)):
            chunk = blocks[: len(out) - start]
            first = (box.start[0] + start) * block_numel
            self.values.read(reader, Box((first,), (first + chunk.size,)), chunk.reshape(-1))
            scales = np.abs(chunk).max(axis=1, keepdims=True).view(UINT8)
            out[start : start + len(chunk)] = scales[:, box.start[1] - block_numel : box.stop[1] - block_numel]

    def _encode(self, columns: slice, out: Array, blocks: Array) -> None:
        blocks_per_chunk = max(1, _CHUNK_NUMEL // self.code.block_numel)
        for start in range(0, len(blocks), blocks_per_chunk):
            chunk = blocks[start : start + blocks_per_chunk]
            scales = np.abs(chunk).max(axis=1, keepdims=True)
            with np.errstate(all="ignore"):
                codes = self.code.nearest_codes(chunk / np.where(scales > 0, scales, 1))
            rows = np.concatenate([codes, scales.view(UINT8)], axis=1)
            out[start : start + blocks_per_chunk] = rows[:, columns]
