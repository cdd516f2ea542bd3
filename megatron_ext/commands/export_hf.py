"""The tensors, config.json and tokenizer of a folder that from_pretrained loads."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_ext import measure
from megatron_ext.commands import hub
from megatron_ext.commands.options import PathLike
from megatron_ext.containers.files import read_json
from megatron_ext.containers.reader import Reader
from megatron_ext.dtypes import DType
from megatron_ext.errors import CheckpointError, some
from megatron_ext.families import hf_config, trainer_settings
from megatron_ext.families.architecture import Architecture
from megatron_ext.families.huggingface import FAMILIES, Family
from megatron_ext.formats import huggingface
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.formats.state_dict import Entry
from megatron_ext.geometry import Box
from megatron_ext.planner.plan import Plan
from megatron_ext.tensors import Tensor, Value, Zeros, shard
from megatron_ext.transforms import vocabulary

CONFIG = "config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def find_config(checkpoint: Checkpoint, given: PathLike | None, base: Path | None) -> Path | None:
    """The user's, else the one that the Trainer or an import left with the checkpoint, else the base model's."""
    if given is not None:
        path = hub.locate(given, weights=False)
        return path / CONFIG if path.is_dir() else path
    folders = (checkpoint.location.folder, checkpoint.location.save, base)
    return next((folder / CONFIG for folder in folders if folder and (folder / CONFIG).is_file()), None)


def tokenizer_files(tokenizer: PathLike | None, config: Path | None) -> dict[str, Path]:
    """By the names that they get. Without `tokenizer`, those that lie beside the config."""
    path = (
        config.parent if config and tokenizer is None else None if tokenizer is None else hub.locate(tokenizer, False)
    )
    if path is not None and path.is_file():
        return {"tokenizer.json" if path.suffix == ".json" else "tokenizer.model": path}
    found = {name: path / name for name in hub.TOKENIZER_FILES if path and (path / name).is_file()}
    if tokenizer is not None and not found:
        raise CheckpointError(f"{tokenizer} holds no tokenizer files, such as tokenizer.json. Give a folder that does.")
    return found


def _tokens(files: dict[str, Path]) -> dict[str, int]:
    tokens: dict[str, int] = {}
    if "tokenizer.json" in files:
        saved = read_json(files["tokenizer.json"])
        known = saved.get("model", {}).get("vocab", {})
        tokens = dict(known) if isinstance(known, dict) else {entry[0]: number for number, entry in enumerate(known)}
        tokens |= {added["content"]: added["id"] for added in saved.get("added_tokens", ())}
    elif "vocab.json" in files:
        tokens = read_json(files["vocab.json"])
    return tokens | (read_json(files["added_tokens.json"]) if tokens and "added_tokens.json" in files else {})


def _token_ids(files: dict[str, Path], tokens: dict[str, int]) -> dict[str, int]:
    special: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        special |= {key: value for key, value in read_json(files[name]).items() if value} if name in files else {}
    named = {key: special.get(key.removesuffix("_id")) for key in _TOKEN_IDS}
    texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in named.items()}
    return {key: tokens[text] for key, text in texts.items() if text in tokens}


def without_padding(checkpoint: Checkpoint, files: dict[str, Path]) -> Checkpoint:
    padded, true = vocabulary.padded_size(checkpoint), vocabulary.true_size(checkpoint)
    needed = max(_tokens(files).values(), default=-1) + 1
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
    files: dict[str, Path],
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
            template, family = {key: template[key] for key in _TOKEN_IDS if key in template}, None
        else:
            architecture = before
    family = family or hf_config.family_for(architecture)
    derived = hf_config.from_architecture(architecture, family)
    config = {**dict.fromkeys(_TOKEN_IDS), **(template or {}), **_token_ids(files, _tokens(files))}
    if all(config[key] is None for key in _TOKEN_IDS):
        notes.append("The checkpoint does not know its special tokens' ids. --tokenizer or --config adds them.")
    sizes = (family.keys[field][0] for field in ("vocabulary", "max_positions") if field in family.keys)
    config |= {key: derived[key] for key in ("architectures", *sizes)} if "model_type" in config else derived
    return huggingface.entries(values, architecture, family), config, notes


def from_transformers(
    named: dict[str, Entry], config: dict[str, Any] | None
) -> tuple[dict[str, Entry], dict[str, Any]]:
    """A model that was trained under transformers' own names."""
    if config is None:
        raise CheckpointError(
            "This is no Megatron or GPT-NeoX model, and there is no config.json with it. "
            "Give its config with --config, or use --format safetensors."
        )
    if adapters := [name for name in named if ".lora_" in name]:
        raise CheckpointError(f"transformers has no place for {some(adapters, 2)}. Use --format safetensors and PEFT.")
    family = FAMILIES.get(str(config.get("model_type")))
    if family and config.get("architectures") in (None, [family.architecture]):
        architecture = hf_config.to_architecture(config, family, strict=False)
        tensors: dict[str, Tensor] = {name: shard(entry.value, entry.placement) for name, entry in named.items()}
        try:
            huggingface.read(tensors, architecture, family)
        except CheckpointError as error:
            raise CheckpointError(f"{error} If a wrapper added a prefix, use --strip-prefix.") from error
    head = named.get("lm_head.weight")
    if head and config.get("tie_word_embeddings") and list(named.values()).count(head) > 1:
        named = {name: entry for name, entry in named.items() if name != "lm_head.weight"}
    return named, dict(config)


def write_side_files(plan: Plan, config: dict[str, Any], dtype: DType, files: dict[str, Path]) -> None:
    config = {**config, "torch_dtype": dtype.name, "dtype": dtype.name}  # transformers 4 and 5
    plan.write(CONFIG, json.dumps(config, indent=2, sort_keys=True) + "\n")
    plan.markers.append(CONFIG)
    for name, path in files.items():
        plan.copy_file(name, path)
