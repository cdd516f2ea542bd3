"""A state_dict with its tensors taken out, so that other tensors can be put back.

Megatron nests state_dicts, so one is a tree: its branches are dicts with names for keys, and all else is a leaf.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_ext.containers.records import walk
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.views import Storage, View

SLOT = object()  # stands where a tensor was
_MAX_NAME_CHARACTERS = 4096

Leaf = tuple[str, Any]  # (dotted name, value)
_ChangeLeaf = Callable[[str, Any], Leaf | None]  # None drops the leaf


def _is_branch(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)


def leaves(tree: dict[str, Any], prefix: str) -> Iterator[Leaf]:
    """Every leaf in order, named by `prefix` and its keys. The prefix is empty or ends with a dot."""
    pending = [(prefix[:-1], tree)]
    visited = 0
    while pending:
        name, value = pending.pop()
        visited += 1
        if visited > limits.STATE_DICT_ENTRIES:
            raise CheckpointError(f"A state_dict is over the limit of {limits.STATE_DICT_ENTRIES:,} entries.")
        if len(name) > _MAX_NAME_CHARACTERS:
            raise CheckpointError(f"The name {name[:60]}... is over the limit of {_MAX_NAME_CHARACTERS:,} characters.")
        if not _is_branch(value):
            yield name, value
            continue
        is_unnamed_root = visited == 1 and not prefix
        branch_prefix = "" if is_unnamed_root else f"{name}."
        for key in reversed(value):
            pending.append((branch_prefix + key, value[key]))


def views_of(tree: Any, prefix: str = "") -> dict[str, View]:
    """The tensors of an unpickled state_dict, by name."""
    if not _is_branch(tree):
        raise CheckpointError("Expected a state_dict, a dictionary of named tensors, and found something else.")
    views = {}
    for name, value in leaves(tree, prefix):
        if view := as_view(value):
            views[name] = view
    return views


def _empty_like(tree: dict[str, Any]) -> dict[str, Any]:
    """An empty dict of the same type, with torch's _metadata."""
    if not isinstance(tree, OrderedDict):
        return {}
    empty: OrderedDict[str, Any] = OrderedDict()
    vars(empty).update(vars(tree))
    return empty


def _with_leaves_changed(tree: dict[str, Any], prefix: str, change: _ChangeLeaf) -> dict[str, Any]:
    """A copy of the tree. A leaf may get another name, but cannot move to another branch."""
    copy = _empty_like(tree)
    for key, value in tree.items():
        name = prefix + key
        if _is_branch(value):
            copy[key] = _with_leaves_changed(value, f"{name}.", change)
            continue
        changed = change(name, value)
        if changed is None:
            continue
        new_name, new_value = changed
        if not new_name.startswith(prefix):
            raise CheckpointError(f"{name} is saved under '{prefix}' and must keep that prefix.")
        copy[new_name.removeprefix(prefix)] = new_value
    return copy


def _holds_tensor_data(value: Any) -> bool:
    return any(isinstance(inner, (View, Storage)) for inner, _ in walk(value))


@dataclass(frozen=True)
class StateDict:
    """A state_dict with a SLOT for each tensor. A tensor's name is `prefix` and then its keys, joined by dots."""

    prefix: str
    tree: dict[str, Any]

    @staticmethod
    def emptied(tree: dict[str, Any], prefix: str = "") -> StateDict:
        """An unpickled state_dict with its tensors taken out."""

        def take_out(name: str, value: Any) -> Leaf:
            if as_view(value):
                return name, SLOT
            return name, value

        views_of(tree, prefix)  # refuses a tree that is too large to copy
        return StateDict(prefix, _with_leaves_changed(tree, prefix, take_out))

    @staticmethod
    def of(names: Iterable[str], prefix: str = "") -> StateDict:
        """A flat state_dict for tensors of these names, which all start with the prefix."""
        keys = [name[len(prefix) :] for name in names]
        return StateDict(prefix, OrderedDict.fromkeys(keys, SLOT))

    @property
    def names(self) -> list[str]:
        """The names of its tensors."""
        return list(self._names)

    @cached_property
    def _names(self) -> list[str]:
        return [name for name, value in leaves(self.tree, self.prefix) if value is SLOT]

    @property
    def objects(self) -> dict[str, bool]:
        """Entries that are not plain tensors, and whether tensor data lies inside them."""
        objects = {}
        for name, value in leaves(self.tree, self.prefix):
            if value is not SLOT and value is not None:
                objects[name] = _holds_tensor_data(value)
        return objects

    @property
    def module_names(self) -> list[str]:
        """Every module of the model, with weights or without, if torch's _metadata was kept."""
        metadata = getattr(self.tree, "_metadata", None)
        if not isinstance(metadata, dict):
            return []
        return [name for name in metadata if isinstance(name, str) and name]

    def filled(self, tensor: Callable[[str], View | None]) -> Any:
        """The state_dict to save, with a tensor in each slot. Names for which `tensor` gives None are left out."""

        def fill(name: str, value: Any) -> Leaf | None:
            if value is not SLOT:
                return name, value
            view = tensor(name)
            if view is None:
                return None
            return name, view

        return _with_leaves_changed(self.tree, self.prefix, fill)

    def renamed(self, rename: Callable[[str], str | None]) -> StateDict:
        """With new names for its tensors. Those for which `rename` gives None are dropped."""

        def rename_slot(name: str, value: Any) -> Leaf | None:
            if value is not SLOT:
                return name, value
            new_name = rename(name)
            if new_name is None:
                return None
            return new_name, SLOT

        return StateDict(self.prefix, _with_leaves_changed(self.tree, self.prefix, rename_slot))
