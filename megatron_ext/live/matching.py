"""Pairs the model's tensors with the checkpoint's, and refuses those left over unless the caller allowed them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.live.engine import tied_layers
from megatron_ext.live.model import LiveModel
from megatron_ext.models.derived import is_derived
from megatron_ext.transforms import rename

Allowed = bool | str | Sequence[str]  # all, none, or names and patterns for whole names


@dataclass(frozen=True)
class Matching:
    """Which of the checkpoint's tensors is loaded into which of the model's."""

    saved_names: dict[str, str]  # the model's name -> the checkpoint's, in the model's order
    missing: list[str]  # only in the model
    unused: list[str]  # only in the checkpoint


def match(model: LiveModel, source: DeepSpeedCheckpoint, rename_prefix: Mapping[str, str]) -> Matching:
    """Finds the checkpoint's parameter for each of the model's: renamed, as it is, or as another trainer names it."""
    by_any_name = _saved_names_by_any_name(model, source, rename_prefix)

    # What is offered under a tensor's first name counts before what is offered under a further one.
    candidates = {}
    for name, saved_name in by_any_name.items():
        if name in model.aliases:
            candidates[model.aliases[name]] = saved_name
    candidates.update(by_any_name)

    # Only the optimizer names a pipeline's tied weights as such, and not if they are frozen.
    for name_in_layer_file, tied_name in tied_layers(model.engine).items():
        if name_in_layer_file in source.parameters and name_in_layer_file not in candidates:
            candidates.setdefault(tied_name, name_in_layer_file)

    saved_names = {name: candidates[name] for name in model.entries if name in candidates}
    used = set(saved_names.values())
    missing = [name for name in model.entries if name not in saved_names]
    unused = [name for name in source.parameters if name not in used]
    return Matching(saved_names, missing, unused)


def _saved_names_by_any_name(
    model: LiveModel, source: DeepSpeedCheckpoint, rename_prefix: Mapping[str, str]
) -> dict[str, str]:
    """The checkpoint's parameters by the model's names, its aliases among them."""
    owners = {name: name for name in source.parameters} | source.aliases
    renamed = rename.by_prefix(rename_prefix, owners)
    saved_names: dict[str, str] = {}
    for name, owner in owners.items():
        name_in_model = _name_in_model(model, source, name, renamed)
        if not name_in_model or owner not in source.parameters:
            continue
        first_offer = saved_names.setdefault(name_in_model, owner)
        if first_offer != owner:
            raise CheckpointError(
                f"Both {first_offer} and {name} would be loaded into {name_in_model}. Change the prefixes."
            )
    return saved_names


def _name_in_model(
    model: LiveModel, source: DeepSpeedCheckpoint, name: str, renamed: Callable[[str], str]
) -> str | None:
    if model.megatron_model and source.native.model and (canonical := source.native.model.naming.canonical(name)):
        spellings = [model.megatron_model.naming.spell(canonical)]
    else:
        spellings = [renamed(name), name]
    return next((spelling for spelling in spellings if model.has(spelling)), None)


def check_missing(model: LiveModel, matching: Matching, allowed: Allowed) -> list[Loss]:
    """Refuses trainable weights that the checkpoint lacks.

    Frozen ones are only a loss, since the job may have loaded them from elsewhere.
    """
    lacking = _not_allowed({name: model.entries[name].kind for name in matching.missing}, allowed)
    if not lacking:
        return []
    if trainable := [name for name in lacking if model.entries[name].kind == Kind.TRAINABLE]:
        message = f"The checkpoint lacks the trainable {some(trainable)}."
        if matching.unused:
            message += f" It has {some(matching.unused)}, which matched nothing: see rename_prefix=."
        raise CheckpointError(f"{message} If they are new, list them in allow_missing=. Nothing was changed.")
    if matching.unused:
        reason = Note.of("live-frozen-missing-with-unused", names=lacking, unused=matching.unused)
    else:
        reason = Note.of("live-frozen-missing", names=lacking)
    return [Loss(LossName.FROZEN_WEIGHTS, reason)]


def check_unused(model: LiveModel, source: DeepSpeedCheckpoint, matching: Matching, allowed: Allowed) -> None:
    """Refuses tensors that the model has no place for. A tied layer's further copies are not such."""
    tied_copies = tied_layers(model.engine)
    kinds = {name: source.parameters[name].kind for name in matching.unused if name not in tied_copies}
    if dropped := _not_allowed(kinds, allowed):
        raise CheckpointError(
            f"The model has no place for the checkpoint's {some(dropped)}. If they go by other names, see "
            "rename_prefix=. To drop them, list them in allow_unused=. Nothing was changed."
        )


def _not_allowed(kinds: dict[str, Kind], allowed: Allowed) -> list[str]:
    """The names that `allowed` does not cover. A buffer that follows from the config is always allowed."""
    if allowed is True:
        return []
    allowed_patterns = [allowed] if isinstance(allowed, str) else list(allowed or ())
    names = []
    for name, kind in kinds.items():
        if kind in (Kind.BUFFER, Kind.UNTRAINED) and is_derived(name):
            continue
        if not any(name == pattern or patterns.matches(pattern, name) for pattern in allowed_patterns):
            names.append(name)
    return names
