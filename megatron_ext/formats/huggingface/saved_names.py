"""The entries of a model that was trained under transformers' names, as save_pretrained would write them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_ext.containers import weight_files
from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.tensors import shard
from megatron_ext.models import hf_disk_names, hf_rules, hf_table
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_table import Part

_SAVED_OTHERWISE_BY_5 = (
    "AltCLIPModel",
    "ShieldGemma2ForImageClassification",
    "ViTMAEForPreTraining",
    "ViTMSNForImageClassification",
)


class Saved(NamedTuple):
    """What to write, and what the user should hear of it."""

    entries: dict[str, Entry]
    notes: list[Note]
    losses: list[Loss]


def parts_of(config: Config, names: Collection[str]) -> list[Part]:
    """Empty for a model with code of its own, unless its fused experts show that transformers' class was trained."""
    parts = hf_table.parts(config, names)
    if not parts or not config.get("auto_map"):
        return parts
    rules = hf_rules.Rules(parts)
    conversions = filter(None, map(rules.on_saving, names))
    if any(rule.action == hf_rules.STACK for rule, _ in conversions):
        return parts
    return []


def are_final(entries: Mapping[str, Entry], parts: Sequence[Part]) -> bool:
    """Whether these are version 4's names of a class that version 5 saves under names which only it can load."""
    if not parts or parts[0].model_class.name not in _SAVED_OTHERWISE_BY_5:
        return False
    return hf_disk_names.renamed(entries, parts).keys() != entries.keys()


def _release(version: object) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,6}", str(version))[:2])


def _types_newer_than_table(config: Config, parts: Sequence[Part]) -> list[str]:
    """A type that an older release wrote, and that the table lacks, is the user's own. transformers leaves it alone."""
    if config.get("auto_map") or _release(config.get("transformers_version")) <= _release(hf_table.facts()["version"]):
        return []
    configs = [config]
    for part in parts:
        for _, keys in part.model_class.inner.values():
            configs.append(part.config.get(keys or "") or {})
    return [each["model_type"] for each in configs if each.get("model_type") and not hf_table.type_facts(each)]


def _names_in(path: Path) -> set[str]:
    """Trainer may have saved no weights of its own, or unusable ones. The export does not need them."""
    try:
        tensors, _ = weight_files.read(path, check_crc=False)
    except CheckpointError:
        return set()
    return set(tensors)


def saved(entries: Mapping[str, Entry], config: Config, parts: Sequence[Part], earlier_saves: Sequence[Path]) -> Saved:
    """`entries` are by the names in memory. `earlier_saves` may hold what save_pretrained wrote of this model."""
    tensors = {name: shard(entry.value, entry.placement) for name, entry in entries.items()}
    unchanged = {tensors[name]: entry for name, entry in entries.items()}
    on_disk = hf_disk_names.on_disk(tensors, config, parts)

    notes = []
    if parts and hf_rules.Rules(parts).has_levels:  # save_pretrained restores them only if the loaded files had them
        flat = hf_disk_names.on_disk(tensors, config, parts, with_levels=False)
        only_flat = flat.keys() - on_disk.keys()
        if folder := next((path for path in earlier_saves if only_flat & _names_in(path)), None):
            on_disk = flat
            notes.append(Note.of("tower-without-level", folder=folder))

    losses = []
    newer_types = _types_newer_than_table(config, parts)
    if newer_types and not any(_names_in(path) == on_disk.keys() for path in earlier_saves):
        why = Note.of("model-newer-than-table", model_type=newer_types[0], version=hf_table.facts()["version"])
        losses.append(Loss(LossName.UNKNOWN_LAYOUT, why))
    return Saved({name: unchanged.get(tensor) or Entry.of(tensor) for name, tensor in on_disk.items()}, notes, losses)
