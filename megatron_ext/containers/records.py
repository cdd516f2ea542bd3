"""What a pickle becomes: plain data, inert records of everything else, and views of storages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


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
