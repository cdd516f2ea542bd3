"""Fills the tables' templates with a note's facts."""

from __future__ import annotations

import string
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.losses import AcceptedLosses, Loss, accepted_names
from megatron_ext.core.notes import Note, distinct
from megatron_ext.wording import (
    checking_notes,
    commands_notes,
    converting_notes,
    engine_notes,
    experts_notes,
    folders_notes,
    layout_notes,
    megatron_notes,
    models_notes,
    optimizer_notes,
    problems,
    reading_notes,
    universal_notes,
    writing_notes,
)


class _Formatter(string.Formatter):
    """{names:some} lists the first few, {names:some3} the first three, and {degrees:choices} gives '1, 2 or 4'."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("some"):
            return some(value, int(format_spec.removeprefix("some") or 6))
        if format_spec == "choices":
            return choices(value)
        return format(value, format_spec)


_TABLES = (
    checking_notes,
    folders_notes,
    commands_notes,
    converting_notes,
    engine_notes,
    experts_notes,
    layout_notes,
    megatron_notes,
    optimizer_notes,
    models_notes,
    problems,
    reading_notes,
    universal_notes,
    writing_notes,
)
NOTES = {code: text for table in _TABLES for code, text in table.NOTES.items()}
LOSSES = {code: texts for table in _TABLES for code, texts in table.LOSSES.items()}


def filled(template: str, facts: Mapping[str, object]) -> str:
    """The template with the facts in their places."""
    return _Formatter().vformat(template, (), facts)


def sentence(note: Note) -> str:
    """A note in words."""
    return filled(NOTES[note.code], note.facts)


def what_is_lost(loss: Loss) -> str:
    """A loss in words."""
    return filled(LOSSES[loss.why.code][0], loss.why.facts)


def _remedy(loss: Loss) -> str:
    return filled(LOSSES[loss.why.code][1], loss.why.facts)


def refuse_unaccepted(losses: Iterable[Loss], given: AcceptedLosses) -> list[str]:
    """The one place that refuses losses, all at once. Gives a sentence for each if all were accepted."""
    accepted = accepted_names(given)
    losses = distinct(losses)
    refused = [loss for loss in losses if loss.name not in accepted]
    if refused:
        reasons = " ".join(f"{what_is_lost(loss)} {_remedy(loss)}".strip() for loss in refused)
        flags = " ".join(dict.fromkeys(f"--accept-loss {loss.name.value}" for loss in refused))
        raise CheckpointError(f"{reasons} To go on all the same, pass {flags}.")
    return [f"Accepted loss ({loss.name.value}): {what_is_lost(loss)}" for loss in losses]
