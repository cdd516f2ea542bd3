"""A state_dict with its tensors taken out, so that other tensors can be put back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from megatron_ext.containers.records import walk
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.views import Storage, View

SLOT = object()


def _is_branch(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    pending, count = [(prefix[:-1], tree, bool(prefix))], 0
    while pending:
        name, value, dotted = pending.pop()
        count += 1
        if count > 2 * limits.TENSORS_PER_FILE or len(name) > 4096:
            raise CheckpointError(f"A state_dict is over the limit of {limits.TENSORS_PER_FILE} entries.")
        if _is_branch(value):
            pending.extend((f"{name}.{key}" if dotted else key, value[key], True) for key in reversed(value))
        else:
            yield name, value


def _like(tree: dict[str, Any]) -> dict[str, Any]:
    """An empty dict of the same type, with torch's _metadata."""
    if not isinstance(tree, OrderedDict):
        return {}
    copy: OrderedDict[str, Any] = OrderedDict()
    vars(copy).update(vars(tree))
    return copy


def _rebuilt(tree: dict[str, Any], prefix: str, leaf: Callable[[str, Any], tuple[str, Any] | None]) -> Any:
    result = _like(tree)
    for key, value in tree.items():
        if _is_branch(value):
            result[key] = _rebuilt(value, f"{prefix}{key}.", leaf)
        elif entry := leaf(prefix + key, value):
            if not entry[0].startswith(prefix):
                raise CheckpointError(f"{prefix + key} is saved under '{prefix}' and must keep that prefix.")
            result[entry[0][len(prefix) :]] = entry[1]
    return result


def views_of(tree: Any, prefix: str = "") -> dict[str, View]:
    if not _is_branch(tree):
        raise CheckpointError("Expected a state_dict, a dictionary of named tensors, and found something else.")
    return {name: view for name, value in leaves(tree, prefix) if (view := as_view(value))}


@dataclass(frozen=True)
class StateDict:
    """A tensor's name is `prefix` and then its keys, joined by dots."""

    prefix: str
    tree: dict[str, Any]

    @staticmethod
    def emptied(tree: dict[str, Any], prefix: str = "") -> StateDict:
        views_of(tree, prefix)  # bounds the size of the tree
        return StateDict(prefix, _rebuilt(tree, prefix, lambda name, v: (name, SLOT if as_view(v) else v)))

    @staticmethod
    def of(names: Iterable[str], prefix: str = "") -> StateDict:
        return StateDict(prefix, OrderedDict((name[len(prefix) :], SLOT) for name in names))

    @property
    def names(self) -> list[str]:
        return [name for name, value in leaves(self.tree, self.prefix) if value is SLOT]

    @property
    def objects(self) -> dict[str, bool]:
        """Entries that are not plain tensors, and whether tensor data lies inside them."""
        return {
            name: any(isinstance(inner, (View, Storage)) for inner, _ in walk(value))
            for name, value in leaves(self.tree, self.prefix)
            if value is not SLOT and value is not None
        }

    @property
    def module_names(self) -> list[str]:
        """Every module of the model, with weights or without, if torch's _metadata was kept."""
        metadata = getattr(self.tree, "_metadata", None)
        return [name for name in metadata if isinstance(name, str) and name] if isinstance(metadata, dict) else []

    def filled(self, tensor: Callable[[str], View | None]) -> Any:
        """Names for which `tensor` gives None are left out."""

        def leaf(name: str, value: Any) -> tuple[str, Any] | None:
            value = tensor(name) if (is_slot := value is SLOT) else value
            return None if is_slot and value is None else (name, value)

        return _rebuilt(self.tree, self.prefix, leaf)

    def renamed(self, rename: Callable[[str], str | None]) -> StateDict:
        """Names for which `rename` gives None are dropped."""

        def leaf(name: str, value: Any) -> tuple[str, Any] | None:
            new = rename(name) if value is SLOT else name
            return None if new is None else (new, value)

        return StateDict(self.prefix, _rebuilt(self.tree, self.prefix, leaf))
