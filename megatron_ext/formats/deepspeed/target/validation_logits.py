"""The logits that GPT-NeoX saves on each rank, and checks its first forward pass against."""

from __future__ import annotations

from typing import Any

from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.run_state import VALIDATION_LOGITS
from megatron_ext.formats.deepspeed.target import rank_state


def left_out(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Drops them, for a target whose ranks compute others. GPT-NeoX would stop at those, and without any only warns."""
    first_files = [states[0] for states in checkpoint.native.ranks.values()]
    if all(state.get(VALIDATION_LOGITS) is None for state in first_files):
        return checkpoint
    checkpoint = rank_state.changed_alike(checkpoint, _without_logits)
    return checkpoint.noting(Note.of("validation-logits-left-out", key=VALIDATION_LOGITS))


def _without_logits(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key != VALIDATION_LOGITS}
