"""Refuses a load in which the model and the checkpoint have different tensors, unless the caller allowed it."""

from __future__ import annotations

from collections.abc import Sequence

from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.live.engine import tied_layers
from megatron_ext.live.model import LiveModel
from megatron_ext.models.derived import is_derived

Allowed = bool | str | Sequence[str]  # all, none, or names and patterns for whole names


def _not_allowed(kinds: dict[str, Kind], allowed: Allowed) -> list[str]:
    """A buffer that follows from the config needs no leave."""
    if allowed is True:
        return []
    excuses = [allowed] if isinstance(allowed, str) else allowed or []
    names = []
    for name, kind in kinds.items():
        if kind in (Kind.BUFFER, Kind.UNTRAINED) and is_derived(name):
            continue
        if not any(name == excuse or patterns.matches(excuse, name) for excuse in excuses):
            names.append(name)
    return names


def check_missing(model: LiveModel, missing: list[str], unused: list[str], allowed: Allowed) -> list[Loss]:
    """Raises for trainable weights that the checkpoint lacks. The job may have loaded frozen ones from elsewhere."""
    lacking = _not_allowed({name: model.entries[name].kind for name in missing}, allowed)
    spare = f" It has {some(unused)}, which matched nothing: see rename_prefix=." if unused else ""
    if trainable := [name for name in lacking if model.entries[name].kind == Kind.TRAINABLE]:
        raise CheckpointError(
            f"The checkpoint lacks the trainable {some(trainable)}.{spare} If they are new, list them in "
            "allow_missing=. Nothing was changed."
        )
    if not lacking:
        return []
    what = f"The checkpoint lacks the frozen weights or buffers {some(lacking)}, which keep their present values."
    remedy = "If they are new, or the job has them from its base model, list them in allow_missing=."
    return [Loss(LossName.FROZEN_WEIGHTS, what + spare, remedy)]


def check_unused(model: LiveModel, source: DeepSpeedCheckpoint, unused: list[str], allowed: Allowed) -> None:
    """Raises for tensors that the model has no place for. A tied layer's further copies are not such."""
    copies = tied_layers(model.engine)
    kinds = {name: source.parameters[name].kind for name in unused if name not in copies}
    if dropped := _not_allowed(kinds, allowed):
        raise CheckpointError(
            f"The model has no place for the checkpoint's {some(dropped)}. If they go by other names, see "
            "rename_prefix=. To drop them, list them in allow_unused=. Nothing was changed."
        )
