"""The tensors, config.json and tokenizer of a folder that from_pretrained loads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint, Wrapper
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import Kind
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.plan import Plan
from megatron_ext.core.tensors import Tensor, Value, Zeros, shard
from megatron_ext.engine import measure
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.huggingface import hf_files
from megatron_ext.formats.huggingface.hf_files import TOKEN_IDS, Files
from megatron_ext.models import hf_config, hf_names, hf_slots
from megatron_ext.models.huggingface import FAMILIES, Family
from megatron_ext.trainers.model_folder import CONFIG, find_config
from megatron_ext.transforms import vocabulary

_HEAD = "lm_head.weight"


def trainer_folder(checkpoint: Checkpoint) -> Path | None:
    """Where Hugging Face's Trainer saved the run's tokenizer and processor, if it wrote this checkpoint."""
    return checkpoint.location.save if checkpoint.wrapper == Wrapper.TRAINER else None


def without_padding(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    padded, true = vocabulary.padded_size(checkpoint), checkpoint.vocabulary.tokens
    needed = max(hf_files.tokens(files).values(), default=-1) + 1
    if padded is None:
        return checkpoint
    if needed > (true or padded):
        raise CheckpointError(
            f"The tokenizer has {needed} tokens, and the model {true or padded}. Give the model's own."
        )
    if not true and not needed:
        return checkpoint.noting(
            f"The true vocabulary size is not recorded, so all {padded} rows stay. See --vocab-size."
        )
    return vocabulary.with_size(checkpoint, true or needed)


def _is_zero(value: Value) -> bool:
    with Reader() as reader:
        gaps = (
            measure.gap([t, Zeros(t.shape, t.dtype)], measure.windows(Box.whole(t.shape)), reader)
            for t in value.values()
        )
        return not any(gap.largest for gap in gaps)


def _as_before(
    template: dict[str, Any], ours: Architecture, values: dict[str, Value]
) -> tuple[Architecture, Family, list[str]]:
    """The template's family if it still describes the model, and otherwise the differences."""
    family = hf_config.family_of(template)
    theirs = replace(hf_config.to_architecture(template, family), vocabulary=ours.vocabulary)
    if ours.positions != "learned":
        theirs = replace(theirs, max_positions=ours.max_positions)
    added = [name for name in values if name not in theirs.tensors()]
    if added and all(name.endswith(".bias") and _is_zero(values[name]) for name in added):  # by import, for Qwen2
        ours = replace(ours, qkv_bias=theirs.qkv_bias, output_bias=theirs.output_bias, mlp_bias=theirs.mlp_bias)
    return ours, family, [f"{key} = {value}" for key, value in asdict(ours).items() if value != getattr(theirs, key)]


def from_roles(
    checkpoint: Checkpoint,
    named: dict[str, Entry],
    template: dict[str, Any] | None,
    asked: bool,
    files: Files,
) -> tuple[dict[str, Entry], dict[str, Any], list[str]]:
    """The entries under transformers' names, the config, and notes. `asked`: the user chose the template."""
    assert checkpoint.architecture
    notes = []
    values = {role: entry.value for role, entry in named.items()}
    architecture = replace(checkpoint.architecture, vocabulary=values[hf_slots.EMBEDDING][WHOLE].shape[0])
    family = None
    if template is not None:
        before, family, changed = _as_before(template, architecture, values)
        if changed and asked:
            raise CheckpointError(f"--config describes another model: the checkpoint has {some(changed)}.")
        if changed:
            notes.append(f"The model no longer fits its imported config ({some(changed)}), so a new one is written.")
            template, family = {key: template[key] for key in TOKEN_IDS if key in template}, None
        else:
            architecture = before
    family = family or hf_config.family_for(architecture)
    derived = hf_config.from_architecture(architecture, family)
    config = {**dict.fromkeys(TOKEN_IDS), **(template or {})}
    if all(config[key] is None for key in TOKEN_IDS) and not hf_files.special_ids(files):
        notes.append("The checkpoint does not know its special tokens' ids. --tokenizer or --config adds them.")
    sizes = (family.keys[field][0] for field in ("vocabulary", "max_positions") if field in family.keys)
    config |= {key: derived[key] for key in ("architectures", *sizes)} if "model_type" in config else derived
    if (hf_config.sliding_window(config, family) or architecture.max_positions) < architecture.max_positions:
        config["sliding_window"] = None  # the trainer attended to its whole context
    return hf_slots.entries(values, architecture, family), config, notes


def _refuse_wrapper_prefix(
    names: list[str], config: dict[str, Any], checkpoint: Checkpoint, changes: Mapping[str, str]
) -> None:
    """transformers would fill every weight whose name it does not find with random values."""
    if trainer_folder(checkpoint) and find_config(checkpoint, None, None) and not changes:
        return  # Trainer saves a config only for a model of transformers' own
    prefix = hf_names.proven_prefix(config, names)
    if prefix is None:
        still_wrapped = checkpoint.wrapper == Wrapper.LIGHTNING and not changes
        prefix = hf_names.likely_prefix(names, still_wrapped)
    if not prefix or any(new.startswith(prefix) for new in changes.values()):
        return
    whole = next((old for old, new in changes.items() if not new), "") + prefix
    raise CheckpointError(
        f"The names begin with '{prefix}', as under a wrapper, so transformers would find none of its weights. "
        f"Pass --strip-prefix {whole} or, if the model's own names begin so, --rename {whole}={prefix}"
    )


def _check_tensors(named: dict[str, Entry], config: dict[str, Any], lacking: list[str]) -> None:
    """Refuses tensors that do not fit the config, as far as we know the model."""
    tensors: dict[str, Tensor] = {name: shard(entry.value, entry.placement) for name, entry in named.items()}
    family = FAMILIES.get(str(config.get("model_type")))
    if family and config.get("architectures") in (None, [family.architecture]) and not config.get("auto_map"):
        architecture = hf_config.to_architecture(config, family, strict=False)
        dtype = next(iter(tensors.values())).dtype
        for slot in hf_slots.slots(architecture, family):
            if slot.name in lacking:
                tensors[slot.name] = Zeros(slot.placement.shape, dtype)
        try:
            hf_slots.read(tensors, architecture, family)
        except CheckpointError as error:
            raise CheckpointError(f"{error} If a wrapper added a prefix, use --strip-prefix.") from error
    head, tokens = tensors.get(_HEAD), config.get("vocab_size")
    if head and hf_names.is_causal(config) and tokens not in (None, head.shape[0]) and not config.get("auto_map"):
        raise CheckpointError(
            f"{_HEAD} has {head.shape[0]} rows, and the config a vocab_size of {tokens}. "
            "Give the trained model's config with --config."
        )


def from_transformers(
    checkpoint: Checkpoint,
    named: dict[str, Entry],
    config: dict[str, Any] | None,
    changes: Mapping[str, str],
    allow_missing: bool,
) -> tuple[dict[str, Entry], dict[str, Any], list[str]]:
    """The entries, the config and notes for a model that was trained under transformers' own names.

    `changes` are the prefixes that the user has replaced.
    """
    if config is None:
        raise CheckpointError(
            "This is no Megatron or GPT-NeoX model, and there is no config.json with it. "
            "Give its config with --config, or use --format safetensors."
        )
    if adapters := [name for name in named if re.search(r"\.(lora_|base_layer\.|modules_to_save\.)", name)]:
        raise CheckpointError(f"transformers has no place for {some(adapters, 2)}. Use --format safetensors and PEFT.")
    named = {name.replace("_orig_mod.", ""): entry for name, entry in named.items()}  # torch.compile's wrapper
    _refuse_wrapper_prefix(list(named), config, checkpoint, changes)
    notes = []
    if lacking := hf_names.lacking_weights(config, named):
        if not allow_missing:
            raise CheckpointError(
                f"The config calls for {some(lacking, 12)}, which the checkpoint lacks. If they were frozen and never "
                "saved, give the model that training started from with --base, or pass --allow-missing."
            )
        notes.append(f"The result lacks weights that its config calls for: {some(lacking, 12)}.")
    _check_tensors(named, config, lacking)
    if _HEAD in named and hf_config.is_tied(config):
        trained = _HEAD in checkpoint.parameters and checkpoint.parameters[_HEAD].kind == Kind.TRAINABLE
        if list(named.values()).count(named[_HEAD]) > 1:
            named = {name: entry for name, entry in named.items() if name != _HEAD}
        elif trained and hf_names.is_causal(config) and not lacking:
            config = {**config, "tie_word_embeddings": False}
            notes.append("The head was trained apart from the embedding, so the config no longer ties them.")
    return named, config, notes


def write_side_files(plan: Plan, config: dict[str, Any], dtype: DType, files: Files, ids: dict[str, int]) -> None:
    """`ids` are those of the tokenizer's special tokens, with which the configs must agree."""
    config = {**config, "torch_dtype": dtype.name, "dtype": dtype.name}  # transformers 4 and 5
    hf_files.write_json(plan, CONFIG, hf_files.with_ids(config, ids))
    plan.markers.append(CONFIG)
    hf_files.write(plan, files, ids)
