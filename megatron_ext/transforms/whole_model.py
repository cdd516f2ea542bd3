"""What an export needs of a checkpoint: every weight, or the user's leave to go on without some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.parameter import Kind
from megatron_ext.models import hf_names


def refuse_gaps(checkpoint: Checkpoint, allow_missing: bool) -> Checkpoint:
    """Refuses weights that were never saved, and entries that hold tensors in some other form."""
    objects = checkpoint.outline.objects
    if objects and (not allow_missing and any(objects.values())):
        held = some(name for name, holds in objects.items() if holds)
        raise CheckpointError(f"{held} is not a plain tensor, and cannot be exported. Pass --allow-missing to go on.")
    notes = [f"Left out, since they are not tensors: {some(objects)}."] if objects else []
    if checkpoint.missing or checkpoint.excluded is not None:
        which = some(checkpoint.missing, 12) or "the save used exclude_frozen_parameters"
        how = "saved only in part" if checkpoint.placeholders and checkpoint.outline.holds_fragments else "never saved"
        if not allow_missing:
            raise CheckpointError(
                f"Frozen weights were {how}: {which}. "
                "Give the model that training started from with --base, or pass --allow-missing."
            )
        notes.append(f"The result lacks frozen weights that were never saved: {which}.")
    return checkpoint.noting(*notes)


def with_gaps_from_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """For a save that would not record that it left frozen weights out. Its config.json may show it."""
    lacking = hf_names.lacking_weights(config, [*checkpoint.parameters, *checkpoint.aliases])
    return replace(checkpoint, excluded=tuple(lacking)) if lacking else checkpoint


def may_hide_gaps(checkpoint: Checkpoint) -> bool:
    """Whether a model under transformers' names may lack weights without saying so."""
    says_so = checkpoint.missing or checkpoint.excluded is not None or checkpoint.outline.records_exclusions
    return not says_so and checkpoint.trainer is None


def without_frozen(checkpoint: Checkpoint) -> Checkpoint:
    """Leaves the frozen parameters out on purpose, so that none counts as missing."""
    kept = {name: parameter for name, parameter in checkpoint.parameters.items() if parameter.kind != Kind.FROZEN}
    return replace(checkpoint, parameters=kept, placeholders={}, excluded=None)


def missing_note(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.excluded is None and not checkpoint.missing:
        return []
    which = f": {some(checkpoint.missing, 12)}" if checkpoint.missing else ""
    return [f"Frozen weights were never saved{which}. The job must load them from its base model first."]
