"""Renames and drops tensors everywhere that a checkpoint names them."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from megatron_ext.core import patterns
from megatron_ext.core.checkpoint import Checkpoint, Rename
from megatron_ext.core.errors import CheckpointError, some


def renamed(checkpoint: Checkpoint, rename: Rename) -> Checkpoint:
    """A tied tensor whose own name is dropped lives on under its next name."""
    new: dict[str, str] = {}
    taken: dict[str, str] = {}
    for name in (*checkpoint.parameters, *checkpoint.placeholders, *checkpoint.aliases):
        if (result := rename(name)) is not None:
            if not result or taken.setdefault(result, name) != name:
                other = f"as would {taken[result]}" if result else "which is empty"
                raise CheckpointError(f"{name} would be named '{result}', {other}. Change the renaming.")
            new[name] = result
    owner = dict(new)
    for alias, name in checkpoint.aliases.items():
        if alias in new:
            owner.setdefault(name, new[alias])

    def each(names: Iterable[str]) -> list[str]:
        return [owner[name] for name in names if name in owner]

    return replace(
        checkpoint,
        parameters={owner[name]: value for name, value in checkpoint.parameters.items() if name in owner},
        placeholders={owner[name]: value for name, value in checkpoint.placeholders.items() if name in owner},
        aliases={new[a]: owner[name] for a, name in checkpoint.aliases.items() if a in new and new[a] != owner[name]},
        outline=replace(checkpoint.outline, order=tuple(new[name] for name in checkpoint.outline.order if name in new)),
        native=checkpoint.native.renamed(new.get, owner.get),
        groups=[[replace(group, names=tuple(each(group.names))) for group in stage] for stage in checkpoint.groups],
    )


def _ends_at_dot(prefix: str, name: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


def by_prefix(changes: Mapping[str, str], names: Collection[str]) -> Callable[[str], str]:
    """Replaces the longest prefix that matches. A prefix that matches nothing is taken for a typing mistake.

    A prefix that is a module's name stands for that module: 'blocks.1' leaves blocks.10 alone.
    """
    if idle := [old for old in changes if not any(name.startswith(old) for name in names)]:
        raise CheckpointError(f"No name starts with '{idle[0]}'. The names are {some(names)}.")
    modules = {old for old in changes if old and any(_ends_at_dot(old, name) for name in names)}
    longest_first = sorted(changes, key=len, reverse=True)

    def new_name(name: str) -> str:
        for old in longest_first:
            new, rest = changes[old], name[len(old) :]
            if old in modules:
                if _ends_at_dot(old, name):
                    return (new.removesuffix(".") + rest).removeprefix(".")
            elif name.startswith(old):
                return new + rest
        return name

    return new_name


def selected(wanted: str | Iterable[str], names: Collection[str]) -> list[str]:
    """The names that are listed, or that a listed regular expression matches whole. Each must find some."""
    found: set[str] = set()
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        own = [pattern] if pattern in names else patterns.matching(pattern, names)
        if not own:
            close = difflib.get_close_matches(pattern, list(names), 3, 0.4) or names
            raise CheckpointError(f"No tensor is named or matches '{pattern}' as a whole. There are {some(close)}.")
        found.update(own)
    return [name for name in names if name in found]
