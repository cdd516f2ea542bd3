"""Chooses tensors by their names, and renames or drops them everywhere that a checkpoint names them."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from megatron_ext.core import patterns
from megatron_ext.core.checkpoint import Checkpoint, Rename
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.models import compiled

Entry = TypeVar("Entry")


def _new_names(checkpoint: Checkpoint, rename: Rename) -> dict[str, str]:
    """Each name that stays, and what it becomes."""
    new_names: dict[str, str] = {}
    old_names: dict[str, str] = {}
    for name in (*checkpoint.parameters, *checkpoint.placeholders, *checkpoint.aliases):
        new_name = rename(name)
        if new_name is None:
            continue
        if not new_name:
            raise CheckpointError(f"{name} would be named '', which is empty. Change the renaming.")
        first_claimant = old_names.setdefault(new_name, name)
        if first_claimant != name:
            raise CheckpointError(
                f"{name} would be named '{new_name}', as would {first_claimant}. Change the renaming."
            )
        new_names[name] = new_name
    return new_names


def _new_owners(aliases: Mapping[str, str], new_names: Mapping[str, str]) -> dict[str, str]:
    """Each tensor that stays, and the name that will hold its values."""
    new_owners = dict(new_names)
    for alias, owner in aliases.items():
        if alias in new_names and owner not in new_owners:
            new_owners[owner] = new_names[alias]
    return new_owners


def _renamed_names(names: Iterable[str], new_names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(new_names[name] for name in names if name in new_names)


def _renamed_keys(entries: Mapping[str, Entry], new_names: Mapping[str, str]) -> dict[str, Entry]:
    return {new_names[name]: entry for name, entry in entries.items() if name in new_names}


def renamed(checkpoint: Checkpoint, rename: Rename) -> Checkpoint:
    """With each name as `rename` gives it. A tied tensor whose own name is dropped lives on under its next name."""
    new_names = _new_names(checkpoint, rename)
    new_owners = _new_owners(checkpoint.aliases, new_names)

    aliases = {}
    for alias, owner in checkpoint.aliases.items():
        if alias in new_names and new_names[alias] != new_owners[owner]:
            aliases[new_names[alias]] = new_owners[owner]
    groups = []
    for stage in checkpoint.groups:
        groups.append([replace(group, names=_renamed_names(group.names, new_owners)) for group in stage])

    return replace(
        checkpoint,
        parameters=_renamed_keys(checkpoint.parameters, new_owners),
        placeholders=_renamed_keys(checkpoint.placeholders, new_owners),
        aliases=aliases,
        outline=replace(checkpoint.outline, order=_renamed_names(checkpoint.outline.order, new_names)),
        native=checkpoint.native.renamed(new_names.get, new_owners.get),
        groups=groups,
    )


def _lies_in(module: str, name: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def by_prefix(changes: Mapping[str, str], names: Collection[str]) -> Callable[[str], str]:
    """A function that replaces the longest prefix that matches. `changes` leads from old prefixes to new ones.

    A prefix that is a module's name stands for that module: 'blocks.1' leaves blocks.10 alone.
    A prefix that matches none of `names` is taken for a typing mistake.
    torch.compile's is stripped wherever it stands, since single layers may have been compiled.
    """
    others = {old: new for old, new in changes.items() if new or old.removesuffix(".") != compiled.WRAPPER}
    if len(others) == len(changes) or not compiled.wrappers_in(names):
        return _by_leading_prefix(changes, names)
    new_name = _by_leading_prefix(others, names)
    return lambda name: compiled.plain(new_name(name))


def _by_leading_prefix(changes: Mapping[str, str], names: Collection[str]) -> Callable[[str], str]:
    modules = set()
    for old in changes:
        if not any(name.startswith(old) for name in names):
            raise CheckpointError(f"No name starts with '{old}'. The names are {some(names)}.")
        if old and any(_lies_in(old, name) for name in names):
            modules.add(old)
    longest_first = sorted(changes, key=len, reverse=True)

    def new_name(name: str) -> str:
        for old in longest_first:
            rest = name[len(old) :]
            if old in modules and _lies_in(old, name):
                new_module = changes[old].removesuffix(".")  # the rest brings its own dot
                return (new_module + rest).removeprefix(".")
            if old not in modules and name.startswith(old):
                return changes[old] + rest
        return name

    return new_name


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    if pattern in names:
        return [pattern]
    matches = patterns.matching(pattern, names) or [name for name in names if _lies_in(pattern, name)]
    if not matches:
        nearest = difflib.get_close_matches(pattern, list(names), n=3, cutoff=0.4)
        raise CheckpointError(
            f"No tensor is named or matches '{pattern}' as a whole. There are {some(nearest or names)}."
        )
    return matches


def selected(wanted: str | Iterable[str], names: Collection[str]) -> list[str]:
    """The names that are listed, lie in a listed module, or match a listed regular expression. Each must find some."""
    if isinstance(wanted, str):
        wanted = [wanted]
    matches: set[str] = set()
    for pattern in wanted:
        matches.update(_matches(pattern, names))
    return [name for name in names if name in matches]
