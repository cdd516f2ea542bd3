"""What a pickle becomes: plain data, inert records of everything else, and views of storages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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
    """An object that the pickle would have built, as the steps that would have built it."""

    maker: Any  # the class or function to call, usually a Global
    args: tuple[Any, ...] = ()
    state: Any = None  # what __setstate__ would get, usually the attributes
    new: bool = False  # the call is to the maker's __new__
    items: list[Any] = field(default_factory=list)  # what would be appended to it, as to a list
    entries: dict[Any, Any] = field(default_factory=dict)  # what would be set in it, as in a dict

    def __repr__(self) -> str:
        if isinstance(self.maker, Global):
            return f"<{self.maker}>"
        return "<object>"


def instance(module: str, name: str, attributes: dict[str, Any]) -> Record:
    """The record of an ordinary object of this class."""
    return Record(Global(module, name), state=attributes, new=True)


class Size(tuple[int, ...]):
    """torch.Size."""

    __slots__ = ()


def _children(value: Any) -> Iterator[Any]:
    """The objects that `value` holds directly."""
    if isinstance(value, dict):
        yield from value.keys()
        yield from value.values()
        if getattr(value, "__dict__", None):  # a state_dict has the attribute _metadata
            yield vars(value)
    elif isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, Record):
        yield from (value.maker, value.args, value.state, value.items, value.entries)


def walk(root: Any, skipped_ids: Iterable[int] = ()) -> Iterator[tuple[Any, int]]:
    """Every container, record, name and tensor under `root` once, with its depth. Safe on cycles."""
    seen_ids = set(skipped_ids)
    pending = [(root, 0)]
    while pending:
        value, depth = pending.pop()
        if id(value) in seen_ids:
            continue
        seen_ids.add(id(value))
        yield value, depth
        for child in _children(value):
            if not isinstance(child, (str, int, float)):
                pending.append((child, depth + 1))
