"""The tensors, config.json and tokenizer of a folder that from_pretrained loads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.checkpoint import Checkpoint, Wrapper
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.plan import Plan
from megatron_ext.formats.huggingface import autoep_names, config_template, hf_files, name_checks
from megatron_ext.formats.huggingface.hf_files import TOKEN_IDS, Files
from megatron_ext.formats.huggingface.name_checks import HEAD
from megatron_ext.models import hf_config, hf_names, hf_slots, roles
from megatron_ext.trainers.model_folder import CONFIG, find_config
from megatron_ext.transforms import vocabulary


class ExportedModel(NamedTuple):
    """A model as transformers is to find it."""

    entries: dict[str, Entry]  # by transformers' names
    config: dict[str, Any]
    notes: list[Note]


def trainer_folder(checkpoint: Checkpoint) -> Path | None:
    """Where Hugging Face's Trainer saved the run's tokenizer and processor, if it wrote this checkpoint."""
    if checkpoint.wrapper == Wrapper.TRAINER:
        return checkpoint.location.save
    return None


def without_padding(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    """Cuts the vocabulary to its true size, if the checkpoint records that or the tokenizer in `files` tells it."""
    padded_size = vocabulary.padded_size(checkpoint)
    tokenizer_size = max(hf_files.tokens(files).values(), default=-1) + 1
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

    if all(config[key] is None for key in TOKEN_IDS) and not hf_files.special_ids(files):
        notes.append(Note.of("special-token-ids-unknown"))
    return ExportedModel(hf_slots.entries(values, architecture, family), config, notes)


def _is_under_own_names(checkpoint: Checkpoint, changes: Mapping[str, str]) -> bool:
    """Whether no prefix need be looked for. Trainer saves a config only for a model of transformers' own."""
    if changes or trainer_folder(checkpoint) is None:
        return False
    return find_config(checkpoint, None, None) is not None


def _with_head_settled(model: ExportedModel, checkpoint: Checkpoint, is_complete: bool) -> ExportedModel:
    """Where the config ties the head, leaves a head out that is tied, and unties one that was trained apart."""
    if HEAD not in model.entries or not hf_config.is_tied(model.config):
        return model
    without_head = {name: entry for name, entry in model.entries.items() if name != HEAD}
    if model.entries[HEAD] in without_head.values():
        return model._replace(entries=without_head)
    was_trained = HEAD in checkpoint.parameters and checkpoint.parameters[HEAD].kind == Kind.TRAINABLE
    if was_trained and is_complete and hf_names.is_causal(model.config):
        config = {**model.config, "tie_word_embeddings": False}
        return ExportedModel(model.entries, config, [*model.notes, Note.of("head-untied-in-config")])
    return model


def from_transformers(
    checkpoint: Checkpoint,
    named: dict[str, Entry],
    config: dict[str, Any] | None,
    changes: Mapping[str, str],
    allow_missing: bool,
) -> ExportedModel:
    """A model that was trained under transformers' own names, once its tensors are checked against its config.

    `changes` are the prefixes that the user has replaced.
    """
    if config is None:
        raise CheckpointError(
            "This is no Megatron or GPT-NeoX model, and there is no config.json with it. "
            "Give its config with --config, or use --format safetensors."
        )
    name_checks.refuse_adapters(named)
    entries = {name.replace("_orig_mod.", ""): entry for name, entry in named.items()}  # torch.compile's wrapper
    if not _is_under_own_names(checkpoint, changes):
        name_checks.refuse_wrapper_prefix(entries, config, checkpoint.wrapper, changes)
    entries = autoep_names.restored(entries, config)

    notes = []
    lacking = hf_names.lacking_weights(config, entries)
    if lacking and not allow_missing:
        raise CheckpointError(
            f"The config calls for {some(lacking, 12)}, which the checkpoint lacks. If they were frozen and never "
            "saved, give the model that training started from with --base, or pass --allow-missing."
        )
    if lacking:
        notes.append(Note.of("export-lacks-configured-weights", names=lacking))
    name_checks.refuse_misfits(entries, config, lacking)
    return _with_head_settled(ExportedModel(entries, config, notes), checkpoint, is_complete=not lacking)


def write_side_files(plan: Plan, config: dict[str, Any], dtype: DType, files: Files, ids: dict[str, int]) -> None:
    """Plans config.json and the files beside it. The configs get the `ids` of the tokenizer's special tokens."""
    config = {**config, "torch_dtype": dtype.name, "dtype": dtype.name}  # transformers 4 and 5
    hf_files.write_json(plan, CONFIG, hf_files.with_ids(config, ids))
    plan.markers.append(CONFIG)
    hf_files.write(plan, files, ids)
