"""The tensors, config.json and tokenizer of a folder that from_pretrained loads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_ext import measure
from megatron_ext.commands import hf_files, hub
from megatron_ext.commands.hf_files import TOKEN_IDS, Files
from megatron_ext.commands.options import PathLike
from megatron_ext.containers.reader import Reader
from megatron_ext.dtypes import DType
from megatron_ext.errors import CheckpointError, some
from megatron_ext.families import hf_config, trainer_settings
from megatron_ext.families.architecture import Architecture
from megatron_ext.families.huggingface import FAMILIES, Family
from megatron_ext.formats import hf_names, huggingface, side_files
from megatron_ext.formats.checkpoint import Checkpoint, Kind
from megatron_ext.formats.state_dict import Entry
from megatron_ext.geometry import Box
from megatron_ext.planner.plan import Plan
from megatron_ext.tensors import Tensor, Value, Zeros, shard
from megatron_ext.transforms import vocabulary

CONFIG = "config.json"
_HEAD = "lm_head.weight"


def find_config(checkpoint: Checkpoint, given: PathLike | None, base: Path | None) -> Path | None:
    """The user's, else the one that the Trainer or an import left with the checkpoint, else the base model's."""
    if given is not None:
        path = hub.locate(given, weights=False)
        return path / CONFIG if path.is_dir() else path
    if base and base.name.endswith(".json"):  # the index of a sharded model
        base = base.parent
    folders = (checkpoint.location.folder, checkpoint.location.save, base)
    return next((folder / CONFIG for folder in folders if folder and (folder / CONFIG).is_file()), None)


def trainer_folder(checkpoint: Checkpoint) -> Path | None:
    """Where Hugging Face's Trainer saved the run's tokenizer and processor, if it wrote this checkpoint."""
    location = checkpoint.location
    return location.save if side_files.wrapper(location) == "Hugging Face Trainer" else None


def without_padding(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    padded, true = vocabulary.padded_size(checkpoint), vocabulary.true_size(checkpoint)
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


def from_megatron(
    checkpoint: Checkpoint,
    named: dict[str, Entry],
    template: dict[str, Any] | None,
    asked: bool,
    files: Files,
) -> tuple[dict[str, Entry], dict[str, Any], list[str]]:
    """The entries under transformers' names, the config, and notes. `asked`: the user chose the template."""
    model, notes = checkpoint.model, []
    assert model
    if checkpoint.modules.experts:
        raise CheckpointError("No transformers family has DeepSpeed-MoE's experts. Use --format safetensors.")
    names = {trainer_settings.neutral_name(model, name) or name: name for name in named}
    values = {neutral: named[name].value for neutral, name in names.items()}
    shapes = {neutral: {part: tensor.shape for part, tensor in value.items()} for neutral, value in values.items()}
    architecture = trainer_settings.to_architecture(model, shapes)
    wanted = architecture.tensors()
    for neutral in [name for name in values if name.endswith(".rotary_emb.inv_freq")]:
        entry = named[names[neutral]]
        huggingface.check_frequencies(names[neutral], shard(values.pop(neutral), entry.placement), architecture)
    if odd := [names.get(n, n) for n in {**values, **wanted} if n not in values or shapes[n] != wanted.get(n)]:
        reason = getattr(named[odd[0]].placement, "reason", "") if odd[0] in named else ""
        raise CheckpointError(
            f"No transformers family has a place for {some(odd)} as it is here{reason and f' ({reason})'}. "
            "--format safetensors gives the weights under their own names."
        )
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
    return huggingface.entries(values, architecture, family), config, notes


def _refuse_wrapper_prefix(
    names: list[str], config: dict[str, Any], checkpoint: Checkpoint, changes: Mapping[str, str]
) -> None:
    """transformers would fill every weight whose name it does not find with random values."""
    if trainer_folder(checkpoint) and find_config(checkpoint, None, None) and not changes:
        return  # Trainer saves a config only for a model of transformers' own
    prefix = hf_names.proven_prefix(config, names)
    if prefix is None:
        still_wrapped = side_files.wrapper(checkpoint.location) == "Lightning" and not changes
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
        for slot in huggingface.slots(architecture, family):
            if slot.name in lacking:
                tensors[slot.name] = Zeros(slot.placement.shape, dtype)
        try:
            huggingface.read(tensors, architecture, family)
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
