"""What a running Megatron job tells of how it splits its tensors: by its arguments, names and attributes."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

from megatron_ext.formats.deepspeed.universal import split_rules
from megatron_ext.models import given_settings
from megatron_ext.models.rules import Rule
from megatron_ext.trainers.megatron import detect, naming
from megatron_ext.trainers.megatron.model import Model

_EMBEDDING_INDICES = (0, 1)  # where the trainers have it in their pipelines


def trainer_arguments(given: Any) -> dict[str, Any]:
    """The trainer's arguments: from a Namespace or a mapping or, for None, those of the running Megatron."""
    if given is None:
        given = getattr(sys.modules.get("megatron.global_vars"), "_GLOBAL_ARGS", None)
    if given is None or isinstance(given, Mapping):
        return given_settings.with_texts_parsed(given or {})
    return {**vars(given), "checkpoint_version": 3.0}


def detected_model(names: list[str], args: dict[str, Any]) -> Model | None:
    """The Megatron model that has tensors of these names, with a pipeline or without."""
    keys_by_layer: dict[int, list[str]] = {}
    for name in names:
        if numbered := re.fullmatch(r"(\d+)\.(.+)", name):
            keys_by_layer.setdefault(int(numbered[1]), []).append(numbered[2])
    tied_keys = [name.removeprefix(naming.TIED) for name in names if name.startswith(naming.TIED)]

    for embedding_index in _EMBEDDING_INDICES:
        layers = dict(keys_by_layer)
        if tied_keys:
            layers[embedding_index] = tied_keys
        if model := detect.from_layers(layers, args):
            return model
    return detect.from_names(names, args)


def marked_rule(parameter: Any) -> Rule | None:
    """The rule in the attributes that Megatron's parallel layers put on a parameter, if it has them."""
    is_split = getattr(parameter, "tensor_model_parallel", False) or getattr(parameter, "model_parallel", False)
    dim = getattr(parameter, "partition_dim", -1)
    if not is_split or dim < 0:
        return None
    return split_rules.equal_parts_rule(getattr(parameter, "partition_stride", 1), dim)
