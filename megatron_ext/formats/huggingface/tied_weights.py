"""Writes tied weights once, and makes the config say which are tied in the way that transformers 4 and 5 read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.geometry import Box
from megatron_ext.core.notes import Note
from megatron_ext.core.tensors import shard
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.models import hf_config, hf_ties
from megatron_ext.models.hf_table import Part
from megatron_ext.models.hf_ties import HEAD, SCALES_OUTPUT, TIE


def _are_equal(entry: Entry, other: Entry) -> bool:
    """Reads no further than the first difference."""
    first, second = (shard(each.value, each.placement) for each in (entry, other))
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    with Reader() as reader:
        windows = piecewise.windows(Box.whole(first.shape))
        return not any(piecewise.gap([first, second], [window], reader).largest for window in windows)


def _any_apart(entries: Mapping[str, Entry], ties: Mapping[str, str], trained: Collection[Entry]) -> bool:
    for name, source in ties.items():
        if name not in entries or source not in entries or entries[name] is entries[source]:
            continue
        if {entries[name], entries[source]} <= set(trained) or not _are_equal(entries[name], entries[source]):
            return True
    return False


def _keep_sources(entries: dict[str, Entry], ties: Mapping[str, str]) -> None:
    for name, source in ties.items():
        if name in entries:
            entries.setdefault(source, entries.pop(name))


def _spell_out(entries: dict[str, Entry], ties: Mapping[str, str]) -> None:
    for name, source in ties.items():
        if source in entries:
            entries.setdefault(name, entries[source])


def _state(settings: dict[str, Any], is_tied: bool, in_text_config: bool) -> None:
    """Version 4 asks the language model's config, and version 5 that of the model which has the head."""
    settings[TIE] = is_tied
    if in_text_config and isinstance(settings.get("text_config"), dict):
        settings["text_config"][TIE] = is_tied


def _settle_unknown(entries: dict[str, Entry], config: dict[str, Any], trained: Collection[Entry]) -> list[Note]:
    """Of a class that we do not know, only a head under its usual name can be settled."""
    if HEAD not in entries or not hf_config.is_tied(config):
        return []
    if any(entry is entries[HEAD] for name, entry in entries.items() if name != HEAD):
        del entries[HEAD]
    elif entries[HEAD] in trained:
        _state(config, False, in_text_config=True)
        return [Note.of("head-untied-in-config")]
    return []


def settle(
    entries: dict[str, Entry], config: dict[str, Any], parts: Sequence[Part], trained: Collection[Entry]
) -> list[Note]:
    """Changes the entries, which are by their names in memory, and the config that the `parts` were found in.

    A config's flag holds for all of its ties, so if one pair differs, all are written. Two `trained` entries differ.
    """
    if not parts:
        return _settle_unknown(entries, config, trained)
    ties_by_config: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    holders: dict[tuple[str, ...], Part] = {}
    for part in parts:
        if part.keys is not None and part.model_class.ties:
            ties_by_config[part.keys] |= hf_ties.declared(part, entries)
            holders.setdefault(part.keys, part)

    notes = []
    for keys, part in holders.items():
        ties = hf_ties.resolved(ties_by_config[keys])
        settings = config
        for key in keys:
            settings = settings.get(key) or {}
        was_tied = hf_ties.is_tying(part, entries)
        is_tied = was_tied and not _any_apart(entries, ties, trained)
        if is_tied:
            _keep_sources(entries, ties)
        elif was_tied:
            _spell_out(entries, ties)
            notes.append(Note.of("head-untied-in-config"))
        if not is_tied and hf_ties.always_shares(part):
            shared = {name: source for name, source in ties.items() if not name.endswith(HEAD)}
            if not _any_apart(entries, shared, trained):
                _keep_sources(entries, shared)
            if was_tied:  # in version 4, the flag also decides whether the head's input is scaled
                settings[SCALES_OUTPUT] = True
                notes[-1] = Note.of("scaled-head-apart")
                continue
        if was_tied or ties.keys() & entries.keys():  # without a head to go by, the config stays as it is
            _state(settings, is_tied, in_text_config=(*keys, "text_config") not in holders)
    return notes
