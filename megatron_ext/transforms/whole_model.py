"""What an export needs of a checkpoint: every weight, or the user's leave to go on without some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind
from megatron_ext.models import hf_names


def _lacks_frozen_weights(checkpoint: Checkpoint) -> bool:
    """Whether the save says so. It need not say which."""
    return bool(checkpoint.missing) or checkpoint.excluded is not None


def _refuse_objects_with_tensors(checkpoint: Checkpoint) -> None:
    names = [name for name, holds_tensors in checkpoint.outline.objects.items() if holds_tensors]
    if names:
        raise CheckpointError(
            f"{some(names)} is not a plain tensor, and cannot be exported. Pass --allow-missing to go on."
        )


def _refuse_missing_weights(checkpoint: Checkpoint) -> None:
    if not _lacks_frozen_weights(checkpoint):
        return
    has_fragments = checkpoint.placeholders and checkpoint.outline.holds_fragments
    how = "saved only in part" if has_fragments else "never saved"
    which = some(checkpoint.missing, 12) if checkpoint.missing else "the save used exclude_frozen_parameters"
    raise CheckpointError(
        f"Frozen weights were {how}: {which}. "
        "Give the model that training started from with --base, or pass --allow-missing."
    )


def refuse_gaps(checkpoint: Checkpoint, allow_missing: bool) -> Checkpoint:
    """Refuses weights that were never saved, and tensors inside other objects. Notes what is left out."""
    if not allow_missing:
        _refuse_objects_with_tensors(checkpoint)
        _refuse_missing_weights(checkpoint)

    if checkpoint.outline.objects:
        checkpoint = checkpoint.noting(Note.of("non-tensors-left-out", names=list(checkpoint.outline.objects)))
    if checkpoint.missing:
        return checkpoint.noting(Note.of("result-lacks-frozen-weights", names=checkpoint.missing))
    if _lacks_frozen_weights(checkpoint):
        return checkpoint.noting(Note.of("result-lacks-unnamed-frozen-weights"))
    return checkpoint


def may_hide_gaps(checkpoint: Checkpoint) -> bool:
    """Whether a model under transformers' names may lack weights without saying so."""
    if _lacks_frozen_weights(checkpoint) or checkpoint.outline.records_exclusions:
        return False
    return checkpoint.trainer is None


def with_gaps_from_config(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """With the weights that its config.json asks for, and that it lacks, recorded as excluded.

    It is for a save that would not record itself that it left frozen weights out.
    """
    lacking = hf_names.lacking_weights(config, [*checkpoint.parameters, *checkpoint.aliases])
    if not lacking:
        return checkpoint
    return replace(checkpoint, excluded=tuple(lacking))


def without_frozen(checkpoint: Checkpoint) -> Checkpoint:
    """Leaves the frozen parameters out on purpose, so that none counts as missing."""
    kept = {name: parameter for name, parameter in checkpoint.parameters.items() if parameter.kind != Kind.FROZEN}
    return replace(checkpoint, parameters=kept, placeholders={}, excluded=None)


def missing_note(checkpoint: Checkpoint) -> list[Note]:
    """For a checkpoint that a job will resume from: a note if it lacks frozen weights, or else none."""
    if checkpoint.missing:
        return [Note.of("job-must-load-frozen-weights", names=checkpoint.missing)]
    if _lacks_frozen_weights(checkpoint):
        return [Note.of("job-must-load-unnamed-frozen-weights")]
    return []
