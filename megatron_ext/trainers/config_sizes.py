"""Keeps the sizes in transformers' config.json in step with tensors that have changed their shape."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.trainers import token_tensors

Config = dict[str, Any]
Shapes = Mapping[str, Shape]
KeyPath = tuple[str, ...]

VOCAB_SIZE = "vocab_size"
_TEXT_CONFIG = "text_config"
_MAIN_VOCABULARY = ((VOCAB_SIZE,), (_TEXT_CONFIG, VOCAB_SIZE))
_LABEL_HEAD = re.compile(r"(?<![^.])(\w*classifier|score|classification_head|qa_outputs|logits_proj)\.")
_DEFAULT_LABELS = 2  # transformers leaves these out of the file
_GIVE_CONFIG = "Give the config.json of the edited model with --config."


def vocabulary_size(config: Config) -> int | None:
    """That of the language model, if the config states it."""
    for section in (config.get(_TEXT_CONFIG), config):
        if isinstance(section, dict) and type(section.get(VOCAB_SIZE)) is int:
            return int(section[VOCAB_SIZE])
    return None


def _vocabulary_keys(section: Config, size: int) -> Iterator[KeyPath]:
    """Where a vocabulary of this size is stated, at any depth."""
    for key, value in section.items():
        if isinstance(value, dict):
            for path in _vocabulary_keys(value, size):
                yield (key, *path)
        elif VOCAB_SIZE in key and key != "type_vocab_size" and value == size:
            yield (key,)


def _with_vocabulary(config: Config, old_size: int, new_size: int, new_shapes: Shapes) -> Config:
    paths = list(_vocabulary_keys(config, old_size))
    text_config = config.get(_TEXT_CONFIG)
    if isinstance(text_config, dict) and VOCAB_SIZE not in text_config:  # transformers 4 leaves a default out
        paths.append((_TEXT_CONFIG, VOCAB_SIZE))
    if not paths:
        raise CheckpointError(f"config.json states no vocabulary of {old_size}, as the tensors had. {_GIVE_CONFIG}")

    unchanged = token_tensors.of_size(new_shapes, old_size)
    if all(path in _MAIN_VOCABULARY for path in paths):  # with several, any tensor of that size may be another's
        unchanged = [name for name in unchanged if token_tensors.is_named_for_tokens(name)]
    if unchanged:
        raise CheckpointError(
            f"The vocabulary goes from {old_size} to {new_size}, but not in {some(unchanged)}. "
            f"Change that too. If it has a vocabulary of its own: {_GIVE_CONFIG}"
        )

    config = deepcopy(config)
    for *section_keys, key in paths:
        section = config
        for section_key in section_keys:
            section = section[section_key]
        section[key] = new_size
    return config


def label_count(config: Config) -> int:
    """How many classes the model tells apart."""
    if isinstance(config.get("id2label"), dict):
        return len(config["id2label"])
    count = config.get("num_labels")
    return count if type(count) is int else _DEFAULT_LABELS


def _with_labels(config: Config, count: int, new_shapes: Shapes) -> Config:
    old_count = label_count(config)
    unchanged = [name for name, shape in new_shapes.items() if _LABEL_HEAD.search(name) and shape[:1] == (old_count,)]
    if unchanged:
        raise CheckpointError(
            f"The labels go from {old_count} to {count}, but not in {some(unchanged)}. "
            f"Replace that too. If it has labels of its own: {_GIVE_CONFIG}"
        )
    return with_label_count(config, count)


def with_label_count(config: Config, count: int) -> Config:
    """The old names are of another task, so the labels get transformers' default ones."""
    old_count = label_count(config)
    config = dict(config)
    labels = [f"LABEL_{index}" for index in range(count)]
    config["id2label"] = {str(index): label for index, label in enumerate(labels)}
    config["label2id"] = {label: index for index, label in enumerate(labels)}
    for key in ("num_labels", "_num_labels"):
        if key in config:
            config[key] = count
    if 1 in (count, old_count):  # one label means regression. transformers works it out anew from the first batch
        config.pop("problem_type", None)
    return config


def with_added_tokens(config: Config, old_size: int, new_size: int, new_shapes: Shapes) -> Config:
    """For tensors that are known to count tokens."""
    if old_size == new_size:
        return config
    return _with_vocabulary(config, old_size, new_size, new_shapes)


def with_resized(config: Config, old_shapes: Shapes, new_shapes: Shapes) -> Config:
    """For tensors that may be anything. Only the numbers of labels and of tokens can be followed."""
    old_labels = label_count(config)
    old_tokens = vocabulary_size(config)
    label_counts = set()
    token_counts = set()
    for name, old in old_shapes.items():
        new = new_shapes[name]
        if new == old:
            continue
        if new[1:] == old[1:] and old[0] == old_labels and _LABEL_HEAD.search(name):
            label_counts.add(new[0])
        elif new[1:] == old[1:] and old[0] == old_tokens and token_tensors.may_be_named_for_tokens(name):
            token_counts.add(new[0])
        else:
            raise CheckpointError(
                f"{name} goes from {list(old)} to {list(new)}, and we cannot tell which setting that changes. "
                f"{_GIVE_CONFIG}"
            )

    for what, counts in (("labels", label_counts), ("tokens", token_counts)):
        if len(counts) > 1:
            raise CheckpointError(f"The new tensors differ in their number of {what}: {sorted(counts)}. Give one.")
    if label_counts:
        config = _with_labels(config, label_counts.pop(), new_shapes)
    if token_counts and old_tokens:
        config = _with_vocabulary(config, old_tokens, token_counts.pop(), new_shapes)
    return config
