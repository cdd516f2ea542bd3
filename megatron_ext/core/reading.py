"""What a lazy tensor asks of whoever reads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from megatron_ext.core.dtypes import Array, DType
from megatron_ext.core.geometry import Box, Shape
from megatron_ext.core.views import View


class Matrix(Protocol):
    """A lazy tensor of two dimensions."""

    shape: Shape
    dtype: DType


class Reader(Protocol):
    """One thread's access to the source. Work is queued, and its arrays are valid after `flush`."""

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """An array for values on their way."""

    def request(self, view: View, out: Array) -> None:
        """Queues the reading of a saved tensor into `out`."""

    def peek(self, runs: list[tuple[View, int, int]], dtype: DType) -> Array:
        """Reads (contiguous view, first element, count) end to end, at once."""

    def stripes(self, views: Sequence[View], offset: int, width: int) -> Array:
        """A row for each contiguous view, with its `width` elements from `offset` on, at once."""

    def transposed(self, matrix: Matrix, box: Box, out: Array, gather: Callable[[Box, Array], None]) -> None:
        """Fills `out` with a box of a matrix whose columns are contiguous. `gather` queues the reading of any box."""

    def then(self, function: Callable[..., object], outputs: tuple[Array, ...], inputs: tuple[Array, ...]) -> None:
        """Queues an elementwise function, to be called once its inputs are valid."""

    def flush(self) -> None:
        """Carries out all that is queued."""

    def check_touched(self) -> None:
        """Raises if a storage that was read from has a wrong CRC."""
