"""Runs of bytes in a file, and the saved tensors that lie in them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from megatron_ext.core.dtypes import Array, DType
from megatron_ext.core.geometry import Shape, is_contiguous, strides_of


@dataclass(eq=False, slots=True)
class Storage:
    """A run of bytes in a file. Without a path it belongs to a file that is still being planned."""

    dtype: DType
    numel: int
    path: str = ""
    byte_offset: int = 0
    crc: int | None = None  # None if the file records none, or if it is not to be checked
    untyped: bool = False  # torch saved it as bytes, and each tensor in it has a dtype of its own
    content: bytes | None = None  # of a small new tensor, such as a step count

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return self.numel * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class View:
    """A saved tensor. Offset and strides count elements of `dtype`."""

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    requires_grad: bool = False

    @staticmethod
    def of(storage: Storage, shape: Shape, offset: int = 0, requires_grad: bool = False) -> View:
        """A row-major tensor in a storage."""
        return View(storage, storage.dtype, offset, tuple(shape), strides_of(shape), requires_grad)

    @staticmethod
    def holding(array: Array) -> View:
        """A small new tensor with these values, for a file that is being planned."""
        storage = Storage(array.dtype, array.size, content=array.tobytes())
        return View.of(storage, array.shape)

    @property
    def numel(self) -> int:
        """How many elements it has."""
        return prod(self.shape)

    @property
    def contiguous(self) -> bool:
        """Whether its elements lie in row-major order with no gaps."""
        return is_contiguous(self.shape, self.strides)
