"""Nested dicts, and the flat entries that DCP makes of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from megatron_ext.containers.dcp.index_read import KeyPath
from megatron_ext.containers.records import Global, Record
from megatron_ext.containers.torch_objects import as_view


def nested(entries: Mapping[KeyPath, Any]) -> Any:
    """The dict that these entries came from. An empty dict inside it has left no trace."""
    if () in entries:
        return entries[()]
    by_first_step: dict[str | int, dict[KeyPath, Any]] = {}
    for path, value in entries.items():
        by_first_step.setdefault(path[0], {})[path[1:]] = value
    children = {step: nested(below) for step, below in by_first_step.items()}
    if children and children.keys() == set(range(len(children))):
        return [children[position] for position in range(len(children))]
    return children


def _as_dict(value: Any) -> dict[Any, Any] | None:
    """The items of a dict, or of a Counter or defaultdict, which are unpickled as records."""
    if isinstance(value, Record) and value.maker == Global("collections", "Counter"):
        return dict(*value.args)
    if isinstance(value, Record) and value.maker == Global("collections", "defaultdict"):
        return value.entries
    return value if isinstance(value, dict) else None


def _is_or_holds_branch(item: Any) -> bool:
    """Whether it is a tensor or a dict, or a list that holds one at any depth."""
    if isinstance(item, list):
        return any(map(_is_or_holds_branch, item))
    return _as_dict(item) is not None or as_view(item) is not None


def flattened(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """The entries that torch 2.4 and later make of a value. It opens every dict, some lists, and no tuple."""
    if (items := _as_dict(value)) is not None:
        for key, item in items.items():
            yield from flattened(item, (*path, str(key)))
    elif isinstance(value, list) and _is_or_holds_branch(value):
        for position, item in enumerate(value):
            yield from flattened(item, (*path, position))
    else:
        yield path, value


def below(entries: Mapping[KeyPath, Any], prefix: KeyPath) -> dict[KeyPath, Any]:
    """The entries under a prefix, by the rest of their paths."""
    return {path[len(prefix) :]: value for path, value in entries.items() if path[: len(prefix)] == prefix}
