"""Keeps a part of a model, such as its encoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.options import Patterns
from megatron_ext.transforms import rename


def selected(checkpoint: Checkpoint, only: Patterns, drop: Patterns) -> tuple[Checkpoint, list[str]]:
    """With what `only` matches, if it is given, less those that `drop` does. Gives the others' names too.

    Weights that were never saved are no longer missed if they are left out.
    """
    if not only and not drop:
        return checkpoint, []
    objects = checkpoint.outline.objects
    names = [*checkpoint.parameters, *checkpoint.aliases, *checkpoint.missing, *objects]
    kept = set(rename.selected(only, names) if only else names) - set(rename.selected(drop, names))

    part = rename.renamed(checkpoint.without_native(), lambda name: name if name in kept else None)
    if not part.parameters:
        raise CheckpointError("--only and --drop leave no tensor that has values. Widen the choice.")
    excluded = checkpoint.excluded
    if excluded:
        excluded = tuple(name for name in excluded if name in kept) or None
    outline = replace(part.outline, objects={name: objects[name] for name in objects if name in kept})
    dropped = [name for name in names if name not in kept and name not in objects]
    return replace(part, excluded=excluded, outline=outline), dropped


def without_modules(checkpoint: Checkpoint, modules: Sequence[str]) -> Checkpoint:
    """As if the model had never had these modules."""
    if not modules:
        return checkpoint
    part, _ = selected(checkpoint, (), modules)
    starts = tuple(f"{module}." for module in modules)
    kept = tuple(module for module in checkpoint.outline.modules if not f"{module}.".startswith(starts))
    return replace(part, outline=replace(part.outline, modules=kept))
