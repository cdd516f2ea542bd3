"""A weight with a low-rank update added, as LoRA trains it.

The bits of an ordinary matrix product depend on the order of its sums, and so on the window, the threads and the CPU.
Here each row and column is first rounded to about 24 bits below its largest value. Every partial sum is then exact in
float64, so any order gives the same bits, with no more error than a float32 product has.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from megatron_ext.core.dtypes import FLOAT32, Array
from megatron_ext.core.geometry import Box
from megatron_ext.core.reading import Reader
from megatron_ext.core.tensors import Tensor

_FLOAT64_BITS = 53
_CHUNK_NUMEL = 1 << 15  # so many sums stay in the CPU's cache


@dataclass(frozen=True)
class Factors:
    """The update `scale * up @ down`, for a weight of shape [outputs, inputs] or a convolution's.

    For a stack of E experts, expert e has `down[e * rank : (e + 1) * rank]` and `up[:, e::E]`.
    """

    up: Tensor  # [outputs, rank]
    down: Tensor  # [rank, inputs, ...]
    scale: float
    transposed: bool = False  # the weight is [inputs, outputs]
    experts: int | None = None  # the weight is a stack of so many


class Updated(Tensor):
    """A weight plus its update, in float32. Each output is then multiplied by its `gain`, if there is one."""

    __slots__ = ("factors", "gains", "weight")

    def __init__(self, weight: Tensor, factors: Factors, gains: Array | None = None) -> None:
        super().__init__(weight.shape, FLOAT32)
        self.weight = weight
        self.factors = factors
        self.gains = gains

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        weights = reader.scratch(box.shape, self.weight.dtype)
        self.weight.gather(box, weights, reader)
        if self.factors.experts is None:
            self._add_update(box, 0, out, weights, reader)
            return
        matrix_box = Box(box.start[1:], box.stop[1:])
        for index, expert in enumerate(range(box.start[0], box.stop[0])):
            self._add_update(matrix_box, expert, out[index], weights[index], reader)

    def _add_update(self, box: Box, expert: int, out: Array, weights: Array, reader: Reader) -> None:
        factors = self.factors
        if factors.transposed:
            box = Box(box.start[::-1], box.stop[::-1])
        experts = factors.experts or 1
        rank = factors.down.shape[0] // experts
        up = _queued(factors.up, Box.whole(factors.up.shape).along(0, box.start[0], box.stop[0]), reader)
        down = _queued(factors.down, box.along(0, expert * rank, (expert + 1) * rank), reader)
        gains = None if self.gains is None else self.gains[box.start[0] : box.stop[0]]
        reader.then(partial(self._compute, gains), (out,), (weights, up[:, expert::experts], down))

    def _compute(self, gains: Array | None, out: Array, weights: Array, up: Array, down: Array) -> None:
        rank = len(down)
        bits = (_FLOAT64_BITS - (rank - 1).bit_length()) // 2
        left = _on_grid(up.reshape(-1, rank), bits, axis=1)
        right = _on_grid(down.reshape(rank, -1), bits, axis=0)
        if self.factors.transposed:
            left, right = right.T, left.T

        rows_per_chunk = max(1, _CHUNK_NUMEL // right.shape[1])
        with np.errstate(all="ignore"):
            for start in range(0, len(out), rows_per_chunk):
                rows = slice(start, start + rows_per_chunk)
                update = (left[rows] @ right).astype(FLOAT32).reshape(out[rows].shape)
                update *= FLOAT32.type(self.factors.scale)
                np.add(update, weights[rows].astype(FLOAT32, copy=False), out=out[rows])
            if gains is not None:
                by_output = out if self.factors.transposed else out.T  # the outputs are its last dimension
                by_output *= gains


def _queued(tensor: Tensor, box: Box, reader: Reader) -> Array:
    values = reader.scratch(box.shape, tensor.dtype)
    tensor.gather(box, values, reader)
    return values


def _on_grid(matrix: Array, bits: int, axis: int) -> Array:
    """In float64, with each line along `axis` rounded to whole multiples of 2**-bits of a bound on its values."""
    values = matrix.astype(np.float64)
    with np.errstate(all="ignore"):
        _, exponents = np.frexp(np.abs(values).max(axis=axis, keepdims=True))
        step = np.ldexp(1.0, exponents - bits)
        rounded: Array = np.rint(values / step) * step
    return rounded
