"""What a config.json says about the names of a model's weights: which must be there, and what precedes them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError
from megatron_ext.models import hf_config, hf_slots, roles
from megatron_ext.models.family import Family
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_slots import Slot

# What torch and PEFT put inside the names of the modules that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_\w+_wrapped_module|base_layer|original_module|modules_to_save\.\w+|parametrizations)\."
    r"|\.original\d*$"
)
_IN_LAYER = re.compile(r"(?P<stack>(?:.*?\.)??(?:layers|layer|h|blocks|block))\.(?P<number>\d{1,6})\.")
_ANY_HEAD = re.compile("head|embed_out|output|out_proj|predictions")
_ANY_EMBEDDING = re.compile("emb|wte|shared")
_LAYER_COUNT_KEYS = ("decoder_layers", "num_layers", "n_layer", "num_hidden_layers")


def _class_of(config: Config) -> str:
    """The name of the model's class. Empty if the config does not say."""
    classes = config.get("architectures")
    if isinstance(classes, list) and classes:
        return str(classes[0])
    return ""


def is_causal(config: Config) -> bool:
    """Whether the config is that of a causal language model, with its head."""
    return _class_of(config).endswith(("ForCausalLM", "LMHeadModel"))


def _certain_family(config: Config) -> Family | None:
    """None unless the family's rows are sure to describe the model."""
    if config.get("auto_map") or config.get("quantization_config"):
        return None
    return hf_config.family_in_memory(config)


def _slots_of(config: Config, family: Family) -> list[Slot]:
    """Empty for a config that makes no sense, which says nothing about the weights."""
    try:
        return list(hf_slots.slots(hf_config.sizes_only(config, family), family))
    except (CheckpointError, TypeError, ValueError, ArithmeticError, AttributeError):
        return []


def _endings(names: list[str]) -> set[str]:
    """For the name 'a.b.c', these are 'a.b.c', 'b.c' and 'c'."""
    endings = set()
    for name in names:
        words = name.split(".")
        for start in range(len(words)):
            endings.add(".".join(words[start:]))
    return endings


def _lacking_in_family(config: Config, family: Family, names: list[str]) -> list[str]:
    """Every tensor of the family's that no name ends in."""
    endings = _endings(names)
    slots = _slots_of(config, family)
    is_tied = all(slot.role != roles.HEAD for slot in slots)
    has_head = any(f"{head}.weight" in endings for head in family.heads)
    needs_head = _class_of(config) == family.model_class

    def is_lacking(slot: Slot) -> bool:
        if slot.role == roles.HEAD:
            return needs_head and not has_head
        if slot.role == roles.EMBEDDING and is_tied and has_head:
            return False
        return slot.name.removeprefix(family.prefix) not in endings

    return [slot.name for slot in slots if is_lacking(slot)]


def _layer_count(config: Config) -> int | None:
    """How many layers have weights of their own, if the config tells."""
    if any(re.search("cycles|loops", key) for key in config):  # such a model counts each pass through a layer
        return None
    counts = [config[key] for key in _LAYER_COUNT_KEYS if key in config]
    if counts and type(counts[0]) is int and counts[0] <= limits.LAYERS:
        return counts[0]
    return None


def _lacking_layers(config: Config, names: list[str]) -> list[str]:
    """The layers of which no weight at all is there."""
    count = _layer_count(config)
    if count is None:
        return []
    matches = [match for name in names if (match := _IN_LAYER.match(name))]
    if not matches and not is_causal(config):
        return []
    stack = matches[0]["stack"] if matches else "layers"
    present = {int(match["number"]) for match in matches}
    return [f"{stack}.{number}.*" for number in range(count) if number not in present]


def _lacking_ends(config: Config, names: list[str]) -> list[str]:
    """A language model's embedding and untied head, if nothing outside the layers looks like them."""
    if not is_causal(config):
        return []
    outside_layers = [name for name in names if not _IN_LAYER.match(name)]
    has_embedding = any(_ANY_EMBEDDING.search(name) for name in outside_layers)
    has_head = any(_ANY_HEAD.search(name) for name in outside_layers)
    may_be_tied = config.get("tie_word_embeddings") is not False
    lacking = []
    if not has_embedding and not (may_be_tied and has_head):
        lacking.append("the embedding")
    if not has_head and not may_be_tied:
        lacking.append("lm_head.weight")
    return lacking


def _is_about(family: Family, names: list[str]) -> bool:
    """Whether any of the names lies in one of the family's modules. A Megatron save may hold an import's config."""
    modules = [family.embedding, *family.heads]
    modules += [row.name for row in family.rows if "." in row.name]  # a single word such as 'norm' proves nothing
    any_module = "|".join(re.escape(module).replace(r"\{\}", r"\d+") for module in modules)
    pattern = re.compile(rf"(^|\.)({any_module})\.")
    return any(pattern.search(name) for name in names)


def lacking_weights(config: Config, names: Collection[str]) -> list[str]:
    """The weights that `config` implies and that are not among `names`, which should include those of ties.

    The names must be transformers' own, with or without what wrappers add to them: not those of a Megatron trainer.
    The list is exact for the families that we know. For others it has whole layers, the embedding and the head.
    """
    if config.get("auto_map"):
        return []
    unwrapped = [_WRAPPERS.sub("", name) for name in names]
    family = _certain_family(config)
    if family is None:
        return _lacking_layers(config, unwrapped) + _lacking_ends(config, unwrapped)
    if not _is_about(family, unwrapped):
        return []
    return _lacking_in_family(config, family, unwrapped)


def _prefix_before(landmark: str, names: Collection[str]) -> str | None:
    """The least that precedes these whole parts of a name. None if no name has them."""
    pattern = re.compile(rf"((?:[^.]+\.)*?){re.escape(landmark)}(\.|$)")
    prefixes = [match[1] for name in names if (match := pattern.match(name))]
    return min(prefixes, key=len, default=None)


def _prefix_before_base_model(config: Config, names: Collection[str]) -> str | None:
    """Most encoders hold their base model under the name of their type, beside the task's head."""
    if "For" not in _class_of(config):
        return None
    base_model = str(config.get("model_type"))
    prefix = _prefix_before(base_model, names)
    if prefix is None:
        return None
    for name in names:
        if name.startswith(prefix) and not name.startswith(f"{prefix}{base_model}."):
            return prefix
    return None


def proven_prefix(config: Config, names: Collection[str]) -> str | None:
    """What a wrapper put before transformers' names, judged by a module whose place we know. None if there is none."""
    landmarks = []
    if is_causal(config):
        landmarks += ["lm_head.weight", "model.embed_tokens"]
    if family := _certain_family(config):
        landmarks.append(family.prefix + family.embedding)
    for landmark in landmarks:
        prefix = _prefix_before(landmark, names)
        if prefix is not None:
            return prefix
    return _prefix_before_base_model(config, names)


def likely_prefix(names: Collection[str], wrapped: bool) -> str:
    """What a wrapper seems to have put before transformers' names. Empty if there is no sign of one.

    A transformers model has several modules at its top, so a first part that all names share is a wrapper's.
    If the model is known to be `wrapped`, the first part of most names is taken.
    """
    first_parts = Counter(name.partition(".")[0] for name in names if "." in name)
    if not first_parts:
        return ""
    commonest, count = first_parts.most_common(1)[0]
    if wrapped or count == len(names):
        return f"{commonest}."
    return ""
