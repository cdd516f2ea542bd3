"""Gives a model its own config, where the one at hand describes a larger model or the base that it started from."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint, ModelConfig
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.notes import Note
from megatron_ext.models import compiled, hf_classes, hf_disk_names, hf_table
from megatron_ext.models.hf_classes import POOLER, Match
from megatron_ext.models.hf_config import Config
from megatron_ext.trainers import config_sizes
from megatron_ext.transforms import rename

_NUMBERED_BLOCK = re.compile(r".*?\.\d+\.")


def _is_known(config: Config) -> bool:
    """Whether we know which modules the config's class has."""
    model_class = hf_table.model_class(config)
    return bool(model_class and model_class.modules) and not config.get("auto_map")


def _as_in_memory(names: Collection[str], config: Config) -> dict[str, str]:
    """transformers 5's names for those of a job under any release."""
    by_new_name = hf_disk_names.renamed({compiled.plain(name): name for name in names}, hf_table.parts(config))
    return {name: new_name for new_name, name in by_new_name.items()}


def _as_class(checkpoint: Checkpoint, in_memory: dict[str, str], match: Match, config: Config) -> Checkpoint:
    """Under the class's names, and with the config."""
    checkpoint = rename.renamed(checkpoint.without_native(), lambda name: match.named(in_memory.get(name, name)))
    names = checkpoint.state_dict_names()
    aliases = dict(checkpoint.aliases)
    for source, tied in match._replace(old_prefix="", new_prefix="").absent_sources(names).items():
        aliases[source] = aliases.get(tied, tied)
    return replace(checkpoint, aliases=aliases, config=ModelConfig((), lambda: config))


def _holes(match: Match, kept: Collection[str], dropped: Collection[str]) -> list[str]:
    """The dropped tensors that the class still has a place for. The config says how many numbered blocks it has."""
    kept = [match.named(name) for name in kept]
    dropped = [match.named(name) for name in dropped if name.startswith(match.old_prefix)]
    modules = hf_classes.top_modules(kept)
    kept_blocks = {block[0] for name in kept if (block := _NUMBERED_BLOCK.match(name))}
    holes = []
    for name in dropped:
        block = _NUMBERED_BLOCK.match(name)
        if name.partition(".")[0] in modules and (block is None or block[0] in kept_blocks):
            holes.append(name)
    return holes


def for_part(
    checkpoint: Checkpoint, dropped: Collection[str], stripped: Collection[str], config: Config, allow_missing: bool
) -> Checkpoint:
    """What is left of a model without the `dropped` tensors, as the class of transformers that it is.

    `stripped` are the prefixes that the user has taken off all names.
    """
    if not _is_known(config):
        return checkpoint
    names = checkpoint.state_dict_names()
    in_memory = _as_in_memory([*names, *dropped], config)
    for spelling in (in_memory, {name: name for name in in_memory}):  # the second for names that lost their prefix
        kept = [spelling[name] for name in names]
        if matches := hf_classes.matches(config, kept, stripped):
            break
    else:
        if allow_missing:
            return checkpoint
        raise CheckpointError(
            f"transformers has no class of just {some(sorted(hf_classes.top_modules(names)))}, and would fill what is "
            "left out with random values. Choose a whole encoder or backbone, use --format safetensors, or pass "
            "--allow-missing."
        )

    left_out = [spelling[name] for name in dropped]
    match = min(matches, key=lambda match: bool(_holes(match, kept, left_out)))
    holes = _holes(match, kept, left_out)
    if holes and not allow_missing:
        raise CheckpointError(
            f"{match.model_class.name} would fill {some(holes)} with random values. Keep them, or pass --allow-missing."
        )
    own_config = hf_classes.config_for(match, config)
    checkpoint = _as_class(checkpoint, spelling, match, own_config)
    return checkpoint.noting(*_notes_on_part(checkpoint, match, config, own_config))


def _notes_on_part(checkpoint: Checkpoint, match: Match, whole: Config, own: Config) -> list[Note]:
    notes = []
    name = match.model_class.name
    is_automatic = name in (hf_table.type_facts(own).get(kind) for kind in (hf_table.BASE, hf_table.CAUSAL))
    if not is_automatic and own["architectures"] != whole.get("architectures"):
        notes.append(Note.of("part-needs-its-class", name=name))
    if POOLER in match.model_class.modules and POOLER not in hf_classes.top_modules(checkpoint.state_dict_names()):
        notes.append(Note.of("part-has-no-pooler", name=name))
    return notes


def for_task(checkpoint: Checkpoint, base_config: Config, class_ending: str) -> Checkpoint:
    """A model that started from a base with another head or none, such as a classifier from a language model.

    `class_ending` is as much of the class's name as the run has recorded. It may be empty.
    """
    if not _is_known(base_config) or checkpoint.missing:
        return checkpoint
    in_memory = _as_in_memory(checkpoint.state_dict_names(), base_config)
    names = list(in_memory.values())
    matches = hf_classes.text_model_matches(base_config, names)
    if not matches:
        matches = [match for match in hf_classes.matches(base_config, names) if not match.old_prefix]
    matches = [match for match in matches if match.model_class.name.endswith(class_ending)] or matches
    if not matches:
        return checkpoint
    match = matches[0]
    is_bases_class = match.model_class.name == hf_table.parts(base_config)[0].model_class.name
    if len(matches) > 1 and not is_bases_class:
        raise CheckpointError(
            f"The run's model is not of the base's class. It may be {choices(m.model_class.name for m in matches)}. "
            "Give its config with --config."
        )

    config = dict(base_config) if is_bases_class else hf_classes.config_for(match, base_config)
    shapes = {in_memory[name]: each.placement.shard_shape(0, 1) for name, each in checkpoint.parameters.items()}
    labels = hf_classes.labels_in_head(match.model_class, shapes)
    if labels and labels != config_sizes.label_count(config):
        config = config_sizes.with_label_count(config, labels)
        checkpoint = checkpoint.noting(Note.of("labels-unnamed", count=labels))
    if config == base_config:
        return checkpoint
    return _as_class(checkpoint, in_memory, match, config)
