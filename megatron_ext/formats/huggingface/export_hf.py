"""The tensors, config.json and tokenizer of a folder that from_pretrained loads."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.checkpoint import Checkpoint, Wrapper
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.losses import Loss
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.plan import Plan
from megatron_ext.formats.huggingface import (
    autoep_names,
    config_template,
    hf_files,
    name_checks,
    saved_names,
    size_checks,
    tied_weights,
)
from megatron_ext.models import hf_config, hf_disk_names, hf_names, hf_slots, hf_versions, roles
from megatron_ext.options import ExportOptions
from megatron_ext.storage.files import read_json
from megatron_ext.storage.remote import as_path
from megatron_ext.trainers import tokenizer_files
from megatron_ext.trainers.model_folder import CONFIG, find_config
from megatron_ext.trainers.tokenizer_files import TOKEN_IDS, Files
from megatron_ext.transforms import vocabulary


class ExportedModel(NamedTuple):
    """A model as transformers is to find it."""

    entries: dict[str, Entry]  # by transformers' names
    config: dict[str, Any]
    notes: list[Note]
    losses: Sequence[Loss] = ()


class Origin(Enum):
    """Where a config comes from."""

    TRAINER = auto()  # which saved it from the running model
    BASE = auto()
    OTHER = auto()


class Template(NamedTuple):
    """The config from which the written one is made."""

    settings: dict[str, Any]
    origin: Origin


def trainer_folder(checkpoint: Checkpoint) -> Path | None:
    """Where Hugging Face's Trainer saved the run's tokenizer and processor, if it wrote this checkpoint."""
    if checkpoint.wrapper == Wrapper.TRAINER:
        return checkpoint.location.save
    return None


def template_of(checkpoint: Checkpoint, path: Path | None, options: ExportOptions) -> Template | None:
    """The config that was found at `path`, unless the command has made one for a part of the model."""
    origin = Origin.OTHER
    if path and not options.get("config"):
        if find_config(checkpoint, None, None) is None:
            origin = Origin.BASE
        elif trainer_folder(checkpoint):
            origin = Origin.TRAINER
    if checkpoint.config and not checkpoint.config.files:
        return Template(dict(checkpoint.config.settings), origin)
    return Template(read_json(path), origin) if path else None


def without_padding(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    """Cuts the vocabulary to its true size, if the checkpoint records that or the tokenizer in `files` tells it."""
    padded_size = vocabulary.padded_size(checkpoint)
    tokenizer_size = tokenizer_files.size(files)
    if padded_size is None:
        return checkpoint
    recorded_size = checkpoint.vocabulary.tokens
    model_size = recorded_size or padded_size
    if tokenizer_size > model_size:
        raise CheckpointError(
            f"The tokenizer has {tokenizer_size} tokens, and the model {model_size}. Give the model's own."
        )
    true_size = recorded_size or tokenizer_size
    if not true_size:
        return checkpoint.noting(Note.of("export-keeps-padding", rows=padded_size))
    return vocabulary.with_size(checkpoint, true_size)


def from_roles(
    checkpoint: Checkpoint,
    named: dict[str, Entry],
    template: dict[str, Any] | None,
    asked: bool,
    files: Files,
) -> ExportedModel:
    """A model of a known architecture, whose entries are `named` by their roles, as one of transformers' families.

    `template` is the config that the model was imported with or, if `asked`, one that the user chose.
    """
    assert checkpoint.architecture
    values = {name: entry.value for name, entry in named.items()}
    embedding = values[roles.EMBEDDING.weight_name()][WHOLE]
    architecture = replace(checkpoint.architecture, vocabulary=embedding.shape[0])
    notes = []

    fit = None if template is None else config_template.compare(template, architecture, values)
    if fit and not fit.differences:
        family = fit.family
        architecture = fit.architecture
        config = config_template.updated(fit.template, architecture, family)
    else:
        if fit and asked:
            raise CheckpointError(f"--config describes another model: the checkpoint has {some(fit.differences)}.")
        if fit:
            notes.append(Note.of("imported-config-outgrown", differences=fit.differences))
        family = hf_config.family_for(architecture, values)
        config = config_template.new(template or {}, architecture, family)

    if all(config[key] is None for key in TOKEN_IDS) and not tokenizer_files.special_ids(files):
        notes.append(Note.of("special-token-ids-unknown"))
    return ExportedModel(hf_slots.entries(values, architecture, family), config, notes)


def _is_under_own_names(checkpoint: Checkpoint, changes: Mapping[str, str]) -> bool:
    """Whether no prefix need be looked for. Trainer saves a config only for a model of transformers' own."""
    if changes or trainer_folder(checkpoint) is None:
        return False
    return find_config(checkpoint, None, None) is not None


def _trained(checkpoint: Checkpoint, named: Mapping[str, Entry]) -> set[Entry]:
    names = [name for name, parameter in checkpoint.parameters.items() if parameter.kind == Kind.TRAINABLE]
    return {named[name] for name in names if name in named}


def _lacking_note(lacking: list[str], allow_missing: bool) -> list[Note]:
    if not lacking:
        return []
    if not allow_missing:
        raise CheckpointError(
            f"The config calls for {some(lacking, 12)}, which the checkpoint lacks. If they were frozen and never "
            "saved, give the model that training started from with --base, or pass --allow-missing."
        )
    return [Note.of("export-lacks-configured-weights", names=lacking)]


def from_transformers(
    checkpoint: Checkpoint, named: dict[str, Entry], template: Template | None, options: ExportOptions
) -> ExportedModel:
    """A model that was trained under transformers' own names, once its tensors are checked against its config."""
    if template is None:
        raise CheckpointError(
            "This is no Megatron or GPT-NeoX model, and there is no config.json with it. "
            "Give its config with --config, or use --format safetensors."
        )
    config = copy.deepcopy(template.settings)
    changes = options.get("rename_prefix") or {}
    name_checks.refuse_adapters(named)
    entries = {name.replace("_orig_mod.", ""): entry for name, entry in named.items()}  # torch.compile's wrapper
    parts = saved_names.parts_of(config, entries)
    if not _is_under_own_names(checkpoint, changes) and not name_checks.has_all_modules(entries, parts):
        name_checks.refuse_wrapper_prefix(entries, config, checkpoint.wrapper, changes)
    entries = autoep_names.restored(entries, config)
    if saved_names.are_final(entries, parts):
        parts = []
    entries = hf_disk_names.renamed(entries, parts)

    lacking = hf_names.lacking_weights(config, entries)
    if template.origin == Origin.BASE:
        size_checks.follow_vocabulary(config, parts, entries)
    if template.origin != Origin.TRAINER and not config.get("quantization_config"):  # which packs the weights
        lacking = size_checks.refuse_other_sizes(parts, entries, lacking)
    notes = _lacking_note(lacking, options.get("allow_missing", False))
    name_checks.refuse_misfits(entries, config, lacking)

    notes += tied_weights.settle(entries, config, parts, _trained(checkpoint, named))
    earlier_saves = [trainer_folder(checkpoint), options.get("base")]
    saved = saved_names.saved(entries, config, parts, [as_path(path) for path in earlier_saves if path])
    return ExportedModel(saved.entries, config, notes + saved.notes, saved.losses)


def write_side_files(plan: Plan, config: dict[str, Any], dtype: DType, files: Files, ids: dict[str, int]) -> None:
    """Plans config.json and the files beside it. The configs get the `ids` of the tokenizer's special tokens."""
    config = hf_versions.for_both_versions(hf_files.with_ids(config, ids))
    for settings in hf_versions.nested(config):
        is_stated = "model_type" in settings and (settings.get("dtype") or settings.get("torch_dtype"))
        if settings is config or is_stated:
            settings.update(torch_dtype=dtype.name, dtype=dtype.name)  # transformers 4 and 5
    hf_files.write_json(plan, CONFIG, config)
    plan.markers.append(CONFIG)
    hf_files.write(plan, files, ids)
