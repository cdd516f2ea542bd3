"""Every model class of the installed transformers, built without memory. It works in versions 4 and 5."""

import copy
import importlib
import inspect
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

LAYERS = 4  # some models begin with three dense layers, and have experts only then
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "encoder_layers", "decoder_layers", "depth")
LAYER_COUNTS += ("n_layers", "num_decoder_layers", "num_encoder_layers")
# The parts of the models that are put together from any two others, and so have no default config.
PARTS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "bert"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bert"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
    "musicgen": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_decoder"},
    "musicgen_melody": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_melody_decoder"},
}
DETECTORS = ("detr", "conditional_detr", "deformable_detr", "dab-detr", "table-transformer")  # their default is timm's
PARTS |= {model_type: {"backbone_config": "resnet"} for model_type in DETECTORS}
# What default configs leave open, though their models need it.
OPEN_SETTINGS = {"pad_token_id": 0, "vocab_size": 1000, "head_dim": 64, "num_key_value_heads": 2}
OPEN_SETTINGS |= dict.fromkeys(("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "num_experts"), 2)

SIZES = re.compile(
    r"(hidden|intermediate|vocab|embedding|ffn_hidden)_size|(embed|ffn|hidden|head|projection)_dim|^d_(model|ff|kv)$"
    r"|^n_(embd|inner|positions)$|^dim$|max_position_embeddings|^(num|num_local|n_routed|moe_num)_experts$"
)


def model_classes(folder=None):
    """The classes that the package's folders define, or that one of them does."""
    folders = [folder] if folder else [module.name for module in pkgutil.iter_modules(transformers.models.__path__)]
    for name in folders:
        for module in pkgutil.iter_modules([f"{transformers.models.__path__[0]}/{name}"]):
            if module.name.startswith("modeling_") and not module.name.startswith(("modeling_tf_", "modeling_flax_")):
                yield from classes_in(f"transformers.models.{name}.{module.name}")


def classes_in(module_name):
    try:
        module = importlib.import_module(module_name)
    except ImportError:
        return
    for name, value in list(vars(module).items()):
        is_model = isinstance(value, type) and issubclass(value, PreTrainedModel)
        if is_model and value.__module__ == module_name and "pretrainedmodel" not in name.lower():
            yield value


def nested_configs(config, path=()):
    """A config and all that it holds, each by the keys that lead to it."""
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from nested_configs(value, (*path, key))


def default_config(model_class):
    config_class = model_class.config_class
    parts = PARTS.get(config_class.model_type, {})
    return config_class(**{key: AutoConfig.for_model(model_type).to_dict() for key, model_type in parts.items()})


def with_few_layers(config):
    for _, part in nested_configs(config):
        for key in LAYER_COUNTS:
            if type(vars(part).get(key)) is int:
                setattr(part, key, min(getattr(part, key), LAYERS))
    return config


def with_open_settings(config):
    for _, part in nested_configs(config):
        for key, value in OPEN_SETTINGS.items():
            if vars(part).get(key, 0) is None or (key == "pad_token_id" and not hasattr(part, key)):
                setattr(part, key, value)
        if vars(part).get("rope_parameters", 0) is None:
            part.rope_parameters = {"rope_type": "default", "rope_theta": 10000.0}
    return config


def with_other_sizes(config, heads):
    """A copy in which the sizes have changed, and those that were equal are no longer so."""
    config = copy.deepcopy(config)
    for _, part in nested_configs(config):
        uses = Counter()
        for key, value in list(vars(part).items()):
            if type(value) is not int or value < 1:
                continue
            if key in LAYER_COUNTS:
                uses["layers"] += 1
                setattr(part, key, max(value - uses["layers"], 1))
            elif (key == "head_dim" and not heads) or (key == "num_attention_heads" and heads):
                setattr(part, key, value * 2)
            elif SIZES.search(key):
                uses[value] += 1
                setattr(part, key, value * 2 * uses[value])
        part.num_labels = 7
    return config


def on_meta(model_class, make_config):
    try:
        config = make_config()
        with torch.device("meta"):
            return model_class(config)
    except Exception:  # whatever its constructor raises
        return None


def built(model_class):
    """The model on the meta device, or None if no default config builds it."""
    for prepare in (with_few_layers, lambda config: with_open_settings(with_few_layers(config)), with_open_settings):
        model = on_meta(model_class, lambda prepare=prepare: prepare(default_config(model_class)))
        if model is not None:
            return model
    return None


def resized(model):
    """The same class in other sizes, or None if it does not take them."""
    for heads in (True, False):
        other = on_meta(type(model), lambda heads=heads: with_other_sizes(model.config, heads))
        if other is not None:
            return other
    return None


def inner_models(module, prefix=""):
    """The models that lie directly in a module, and not in one another, by their paths."""
    for name, child in module.named_children():
        if isinstance(child, PreTrainedModel):
            yield prefix + name, child
        else:
            yield from inner_models(child, f"{prefix}{name}.")


def config_keys(outer, inner):
    """The keys that lead from a model's config to that of a model inside it. Many models copy their config."""
    configs = dict(nested_configs(outer))
    same = [keys for keys, config in configs.items() if config is inner]
    of_its_class = [keys for keys, config in configs.items() if type(config) is type(inner)]
    equal = [keys for keys in of_its_class if configs[keys].to_dict() == inner.to_dict()]
    for found in (same, equal, of_its_class):
        if found:
            return ".".join(found[0])
    return None


class Seen(NamedTuple):
    """What a built model shows, as plain data."""

    name: str  # its class's
    model_type: str
    prefix: str
    config: dict
    shapes: dict
    ties: dict  # the patterns that hold if the config ties
    inner: dict  # by path: the keys of its config, and what it shows


def seen(model):
    inner = {}
    for path, child in inner_models(model):
        inner[path] = (config_keys(model.config, child.config), seen(child))
    shapes = {name: tuple(getattr(value, "shape", ())) for name, value in model.state_dict().items()}
    config = model.config
    ties = copy.copy(model._tied_weights_keys) or {}
    return Seen(type(model).__name__, config.model_type, model.base_model_prefix, config.to_dict(), shapes, ties, inner)


def inner_in_source(model_class):
    """For a class that does not build: by path, the name of each inner model's class, and the key of its config."""
    assignments = r"self\.(\w+)(?:: [\w.]+)? = (\w+)(?:\._?from_config)?\(\s*(?:config=)?(?:self\.)?config(?:\.(\w+))?"
    module = sys.modules[model_class.__module__]
    inner = {}
    for path, name, key in re.findall(assignments, inspect.getsource(model_class.__init__)):
        value = getattr(module, name, None)
        if re.fullmatch("AutoModel.*|AutoBackbone", name) or (
            isinstance(value, type) and issubclass(value, PreTrainedModel)
        ):
            inner.setdefault(path, (name, key))
    return inner


class Surveyed(NamedTuple):
    """A class, and what two builds of it in different sizes show. Each is None if it fails."""

    name: str
    model_type: str
    prefix: str
    ties: dict
    model: Seen | None
    other: Seen | None
    inner: dict  # as its source has them, if it does not build


def survey(twice=True):
    """Every class."""
    surveyed = []
    for model_class in model_classes():
        model = built(model_class)
        other = resized(model) if model is not None and twice else None
        builds = [None if build is None else seen(build) for build in (model, other)]
        model_type = getattr(model_class.config_class, "model_type", "")
        ties = model_class._tied_weights_keys if isinstance(model_class._tied_weights_keys, dict) else {}
        inner = inner_in_source(model_class) if model is None else {}
        prefix = model_class.base_model_prefix
        surveyed.append(Surveyed(model_class.__name__, model_type, prefix, ties, *builds, inner))
    return surveyed


def ties_by_default(model_type):
    try:
        return bool(AutoConfig.for_model(model_type).tie_word_embeddings)
    except Exception:  # it has no default config, or no such key
        return False


def survey_in_4():
    with tempfile.NamedTemporaryFile() as file:
        script = "import pickle, sys; sys.path.append(sys.argv[1]); from support.architectures import survey; "
        script += "pickle.dump(survey(twice=False), open(sys.argv[2], 'wb'))"
        command = [sys.executable, "-c", script, Path(__file__).parents[1], file.name]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": f"{sys.prefix}/transformers4"}, check=True)
        return pickle.load(file)
