"""What a config.json says about the names of a model's weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError
from megatron_ext.models import hf_config
from megatron_ext.models.hf_slots import EMBEDDING, Slot, slots
from megatron_ext.models.huggingface import FAMILIES, Family

Config = Mapping[str, Any]

# What torch and PEFT put inside the names of the modules that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_\w+_wrapped_module|base_layer|original_module|modules_to_save\.\w+|parametrizations)\."
    r"|\.original\d*$"
)
_LAYER = re.compile(r"((?:.*?\.)??(?:layers|layer|h|blocks|block))\.(\d{1,6})\.")
_LAYER_COUNTS = ("decoder_layers", "num_layers", "n_layer", "num_hidden_layers")
_CAUSAL = ("ForCausalLM", "LMHeadModel")


def _class_of(config: Config) -> str:
    """The name of the model's class. Empty if the config does not say."""
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def is_causal(config: Config) -> bool:
    return _class_of(config).endswith(_CAUSAL)


def _family_of(config: Config) -> Family | None:
    """None unless the family's table is sure to describe the model."""
    if config.get("auto_map") or config.get("quantization_config"):
        return None
    return FAMILIES.get(str(config.get("model_type")))


def _slots_of(config: Config, family: Family) -> list[Slot]:
    """Empty for a config that makes no sense, which says nothing about the weights."""
    try:
        return list(slots(hf_config.to_architecture(config, family, strict=False), family))
    except (CheckpointError, TypeError, ValueError, ArithmeticError, AttributeError):
        return []


def _endings(name: str) -> list[str]:
    """'a.b.c', 'b.c' and 'c'."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _lacking_by_table(config: Config, family: Family, names: list[str]) -> list[str]:
    endings = {ending for name in names for ending in _endings(name)}
    has_head = any(f"{head}.weight" in endings for head in family.heads)
    wanted = _slots_of(config, family)
    tied = all(slot.neutral != "head.weight" for slot in wanted)
    lacking = []
    for slot in wanted:
        if slot.neutral == "head.weight":
            is_there = has_head or _class_of(config) != family.architecture
        else:
            is_there = slot.name.removeprefix(family.prefix) in endings
            is_there |= slot.neutral == EMBEDDING and tied and has_head
        if not is_there:
            lacking.append(slot.name)
    return lacking


def _lacking_in_any_family(config: Config, names: list[str]) -> list[str]:
    """Whole layers, and a language model's embedding and untied head."""
    lacking = []
    layers = [found for name in names if (found := _LAYER.match(name))]
    count = next((config[key] for key in _LAYER_COUNTS if key in config), None)
    looped = any(re.search("cycles|loops", key) for key in config)  # such a model counts each pass through a layer
    if type(count) is int and count <= limits.LAYERS and not looped and (layers or is_causal(config)):
        stack = layers[0][1] if layers else "layers"
        present = {int(found[2]) for found in layers}
        lacking += [f"{stack}.{number}.*" for number in range(count) if number not in present]
    if is_causal(config):
        outside = [name for name in names if not _LAYER.match(name)]
        has_head = any(re.search("head|embed_out|output|out_proj|predictions", name) for name in outside)
        tied = config.get("tie_word_embeddings") is not False
        if not any(re.search("emb|wte|shared", name) for name in outside) and not (tied and has_head):
            lacking.append("the embedding")
        if not tied and not has_head:
            lacking.append("lm_head.weight")
    return lacking


def _is_about(family: Family, names: list[str]) -> bool:
    """Whether any of the names lies in one of the family's modules. A Megatron save may hold an import's config."""
    modules = [re.escape(module.name).replace(r"\{\}", r"\d+") for module in family.modules if "." in module.name]
    distinctive = (re.escape(family.modules[0].name), *family.heads)
    pattern = re.compile(rf"(^|\.)({'|'.join([*modules, *distinctive])})\.")
    return any(pattern.search(name) for name in names)


def lacking_weights(config: Config, names: Collection[str]) -> list[str]:
    """The weights that `config` implies and that are not among `names`, which should include those of ties.

    The names must be transformers' own, with or without what wrappers add to them: not those of a Megatron trainer.
    The list is exact for the families in our table. For others it has whole layers, the embedding and the head.
    """
    plain = [_WRAPPERS.sub("", name) for name in names]
    family = _family_of(config)
    if family is None:
        return [] if config.get("auto_map") else _lacking_in_any_family(config, plain)
    return _lacking_by_table(config, family, plain) if _is_about(family, plain) else []


def _prefix_before(landmark: str, names: Collection[str]) -> str | None:
    """The least that precedes these whole parts of a name. None if no name has them."""
    pattern = re.compile(rf"((?:[^.]+\.)*?){re.escape(landmark)}(\.|$)")
    return min((found[1] for name in names if (found := pattern.match(name))), key=len, default=None)


def proven_prefix(config: Config, names: Collection[str]) -> str | None:
    """What a wrapper put before transformers' names, judged by a module whose place we know. None if there is none."""
    landmarks = ["lm_head.weight", "model.embed_tokens"] if is_causal(config) else []
    if family := _family_of(config):
        landmarks.append(family.prefix + family.modules[0].name)
    for landmark in landmarks:
        if (prefix := _prefix_before(landmark, names)) is not None:
            return prefix
    # Most encoders hold their base model under the name of their type, beside the task's head.
    base = str(config.get("model_type"))
    if "For" in _class_of(config) and (prefix := _prefix_before(base, names)) is not None:
        beside = [name for name in names if name.startswith(prefix) and not name.startswith(f"{prefix}{base}.")]
        return prefix if beside else None
    return None


def likely_prefix(names: Collection[str], wrapped: bool) -> str:
    """A transformers model has several modules at its top, so a first part that all names share is a wrapper's.

    If the model is known to be `wrapped`, the first part of most names is taken.
    """
    counts = Counter(name.partition(".")[0] for name in names if "." in name)
    if not counts:
        return ""
    first, count = counts.most_common(1)[0]
    return f"{first}." if wrapped or count == len(names) else ""
