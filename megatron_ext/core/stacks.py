"""Lazy tensors that are put together from others, or cut out of them, along the first dimension."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from megatron_ext.core.dtypes import Array, bits
from megatron_ext.core.geometry import Box
from megatron_ext.core.reading import Reader
from megatron_ext.core.tensors import Mosaic, Move, Tensor


class Stack(Tensor):
    """Tensors of one shape and dtype, along a new first dimension."""

    __slots__ = ("members",)

    def __init__(self, members: Sequence[Tensor]) -> None:
        super().__init__((len(members), *members[0].shape), members[0].dtype)
        self.members = members

    def seams(self, dim: int) -> set[int]:
        return set(range(self.shape[0])) if dim == 0 else set()

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        inner = Box(box.start[1:], box.stop[1:])
        for place, member in enumerate(self.members[box.start[0] : box.stop[0]]):
            member.gather(inner, out[place], reader)


class Member(Tensor):
    """One matrix of a stack."""

    __slots__ = ("number", "stack")

    def __init__(self, stack: Tensor, number: int) -> None:
        super().__init__(stack.shape[1:], stack.dtype)
        self.stack = stack
        self.number = number

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        self.stack.gather(Box((self.number, *box.start), (self.number + 1, *box.stop)), out[None], reader)


class RowsReordered(Tensor):
    """Another tensor with the rows of each block in another order. `order` has, for each row, the one it comes from."""

    __slots__ = ("order", "source")

    def __init__(self, source: Tensor, order: Sequence[int]) -> None:
        super().__init__(source.shape, source.dtype)
        self.source = source
        self.order = np.array(order)

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        rows = np.arange(box.start[0], box.stop[0])
        rows_in_block = rows % len(self.order)
        source_rows = rows - rows_in_block + self.order[rows_in_block]
        source_box = box.along(0, int(source_rows.min()), int(source_rows.max()) + 1)
        values = reader.scratch(source_box.shape, self.dtype)
        self.source.gather(source_box, values, reader)

        def reorder(reordered: Array, as_read: Array) -> None:
            reordered[...] = as_read[source_rows - source_box.start[0]]

        reader.then(reorder, (bits(out),), (bits(values),))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """One below the other. They must agree in dtype and in the other dimensions."""
    if len(tensors) == 1:
        return tensors[0]
    shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])
    sources: list[tuple[Tensor, Sequence[Move]]] = []
    row = 0
    for tensor in tensors:
        tile = Box.whole(shape).along(0, row, row + tensor.shape[0])
        sources.append((tensor, [(tile, (0,) * len(shape))]))
        row += tensor.shape[0]
    return Mosaic(shape, tensors[0].dtype, sources)


def chunks(tensor: Tensor, count: int) -> list[Tensor]:
    """The rows in equal parts. `count` must divide their number."""
    if count == 1:
        return [tensor]
    shape = (tensor.shape[0] // count, *tensor.shape[1:])
    origins = [(number * shape[0], *(0 for _ in shape[1:])) for number in range(count)]
    return [Mosaic(shape, tensor.dtype, [(tensor, [(Box.whole(shape), origin)])]) for origin in origins]
