"""What a pickle becomes: plain data, inert records of everything else, and views of storages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from megatron_ext.dtypes import Array, DType
from megatron_ext.geometry import Shape, is_contiguous, strides_of


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Record:
    """An object that the pickle would have built by calling `maker`, or its __new__ if `new`."""

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.maker if isinstance(self.maker, Global) else 'object'}>"


def instance(module: str, name: str, attributes: dict[str, Any]) -> Record:
    return Record(Global(module, name), state=attributes, new=True)


class Size(tuple[int, ...]):
    """torch.Size."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Storage:
    """A run of bytes in a file. Without a path it belongs to a file that is still being planned."""

    dtype: DType
    numel: int
    path: str = ""
    byte_offset: int = 0
    crc: int | None = None
    untyped: bool = False
    content: bytes | None = None  # of a small new tensor, such as a step count

    @property
    def nbytes(self) -> int:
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
        return View(storage, storage.dtype, offset, tuple(shape), strides_of(shape), requires_grad)

    @staticmethod
    def holding(array: Array) -> View:
        return View.of(Storage(array.dtype, array.size, content=array.tobytes()), array.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def contiguous(self) -> bool:
        return is_contiguous(self.shape, self.strides)


def children(value: Any) -> Iterator[Any]:
    """The objects that `value` holds directly."""
    if isinstance(value, dict):
        yield from value.keys()
        yield from value.values()
        if getattr(value, "__dict__", None):
            yield vars(value)
    elif isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, Record):
        yield from (value.maker, value.args, value.state, value.items, value.entries)


def walk(root: Any) -> Iterator[tuple[Any, int]]:
    """Every container, record, name and tensor under `root` once, with its depth. Safe on cycles."""
    seen = set()
    stack = [(root, 0)]
    while stack:
        value, depth = stack.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value, depth
            stack.extend((c, depth + 1) for c in children(value) if not isinstance(c, (str, int, float)))
