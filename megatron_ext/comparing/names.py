"""Which tensor of one checkpoint is which of the other."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megatron_ext.comparing.findings import Findings, only_in
from megatron_ext.core.checkpoint import Vocabulary
from megatron_ext.core.errors import CheckpointError, some, well_formed
from megatron_ext.core.geometry import with_dim
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import WHOLE, Sliced
from megatron_ext.core.tensors import Value, Zeros
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.models import hf_config, hf_slots
from megatron_ext.models.huggingface import FAMILIES
from megatron_ext.storage.files import read_json
from megatron_ext.trainers.megatron import trainer_settings
from megatron_ext.transforms import rename

Pair = tuple[str, str]  # a tensor's own name in A and in B
_EMBEDDING = r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings)\.weight"


def _config_of(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    """The config.json of a transformers model. Empty for anything else."""
    path = checkpoint.location.folder
    folder = path if path.is_dir() else path.parent
    if checkpoint.is_run or not (folder / "config.json").is_file():
        return {}
    return read_json(folder / "config.json")


def _unfused(value: Value, role: str = "") -> Parameter:
    sizes = tuple((part, tensor.shape[0]) for part, tensor in value.items())
    shape = with_dim(next(iter(value.values())).shape, 0, sum(size for _, size in sizes))
    return Parameter(Kind.UNTRAINED, Sliced(shape, 0, sizes, role=role), {WEIGHT: Replicas.of(value)})


def _as_trainer_has_it(
    model: DeepSpeedCheckpoint, config: dict[str, Any], trained: DeepSpeedCheckpoint
) -> DeepSpeedCheckpoint:
    """A transformers model under the names of a Megatron or GPT-NeoX checkpoint, with its fused tensors in parts."""
    assert trained.native.model
    family = hf_config.family_of(config)
    architecture = hf_config.to_architecture(config, family)
    tensors = {name: parameter.value(WEIGHT)[WHOLE] for name, parameter in model.parameters.items()}
    values = hf_slots.read(tensors, architecture, family)
    parameters = {}
    for name, theirs in trained.parameters.items():
        neutral = trainer_settings.neutral_name(trained.native.model, name) or name
        if neutral in values:
            value = values.pop(neutral)
            if value.keys() != theirs.placement.parts.keys():
                reason = getattr(theirs.placement, "reason", "it is fused in another way")
                raise CheckpointError(f"{name} cannot be compared with a transformers model, since {reason}.")
            parameters[name] = _unfused(value, getattr(theirs.placement, "role", ""))
        elif neutral.endswith(".bias"):  # import adds these where the trainer needs all biases or none
            shapes = theirs.placement.parts
            parameters[name] = _unfused({part: Zeros(shape, theirs.dtype()) for part, shape in shapes.items()})
        elif neutral.endswith(".rotary_emb.inv_freq"):
            with suppress(CheckpointError):  # then it is reported as being on one side only
                hf_slots.check_frequencies(name, theirs.whole(WEIGHT), architecture)
                parameters[name] = theirs
    parameters |= {neutral: _unfused(value) for neutral, value in values.items()}
    return replace(model, parameters=parameters, vocabulary=Vocabulary(architecture.vocabulary))


def _with_tied_head(model: DeepSpeedCheckpoint, config: dict[str, Any]) -> DeepSpeedCheckpoint:
    """transformers leaves a tied head out of its files."""
    family = FAMILIES.get(str(config.get("model_type")))
    embeddings = [name for name in model.parameters if re.fullmatch(_EMBEDDING, name)]
    if len(embeddings) != 1 or not hf_config.is_tied(config):
        return model
    head = family.heads[0] if family else "lm_head"
    return replace(model, aliases={f"{head}.weight": embeddings[0]})


def _wrapper_prefix(model: DeepSpeedCheckpoint, trained: DeepSpeedCheckpoint) -> str:
    """What a wrapper such as Lightning put before all of the model's names in the checkpoint."""
    theirs = {*trained.parameters, *trained.aliases}
    first = next(iter(model.parameters))
    prefixes = sorted(name.removesuffix(first) for name in theirs if name.endswith(f".{first}"))
    return next((prefix for prefix in prefixes if all(prefix + name in theirs for name in model.parameters)), "")


def aligned(checkpoint: DeepSpeedCheckpoint, other: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Gives a transformers model the names that `other` has for its tensors. Anything else stays as it is."""
    config = _config_of(checkpoint)
    if not config:
        return checkpoint
    foreign = checkpoint.parameters.keys().isdisjoint([*other.parameters, *other.aliases])
    with well_formed(checkpoint.location.folder):
        if not other.is_run:
            tied = _with_tied_head(checkpoint, config)
            if tied.aliases.keys() <= other.parameters.keys() - checkpoint.parameters.keys():
                return tied
        elif foreign and other.native.model and config.get("model_type") in FAMILIES:
            return _as_trainer_has_it(checkpoint, config, other)
        elif foreign and (prefix := _wrapper_prefix(checkpoint, other)):
            return rename.renamed(checkpoint, lambda name: prefix + name)
    return checkpoint


def _by_key(checkpoint: DeepSpeedCheckpoint, canonical: bool) -> dict[str, str]:
    """Each name under which a tensor can be matched, and its own name."""
    names = {name: name for name in checkpoint.parameters} | checkpoint.aliases
    keys = {}
    for name, own in names.items():
        key = (
            trainer_settings.neutral_name(checkpoint.native.model, name)
            if canonical and checkpoint.native.model
            else name
        )
        if own in checkpoint.parameters:
            keys[key or name] = own
    return keys


def match(a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint) -> tuple[list[Pair], Findings]:
    """The pairs of tensors to compare, and the names that only one side has.

    A file of weights may hold a tied tensor under just one of its names, unless its config denies the tie.
    """
    canonical = bool(a.native.model and b.native.model)
    keys_a, keys_b = _by_key(a, canonical), _by_key(b, canonical)
    pairs = list(dict.fromkeys((own, keys_b[key]) for key, own in keys_a.items() if key in keys_b))
    findings = Findings()
    for in_a, side, keys, other, other_keys in ((True, a, keys_a, b, keys_b), (False, b, keys_b, a, keys_a)):
        paired = {own for key, own in keys.items() if key in other_keys}
        omitted = paired if not other.is_run else set()
        if _config_of(other).get("tie_word_embeddings") is False:
            omitted = omitted - {side.aliases.get(key) for key in keys if key.endswith("lm_head.weight")}
        for key, own in keys.items():
            if key not in other_keys and own not in omitted:
                findings.differences.append(only_in(key if key in side.aliases else own, in_a))
        if side.missing:
            findings.notes.append(f"Never saved in {'A' if in_a else 'B'}, so not compared: {some(side.missing)}.")
    return pairs, findings
