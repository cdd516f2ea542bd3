"""Recognises a family from the names in a checkpoint and from the trainer's arguments."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from megatron_ext.core import limits
from megatron_ext.core.errors import DamagedError
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, NEOX, Model

_BLOCK_KEY = re.compile(r"(self_)?attention\.dense\.weight")


def _layer_count(args: Mapping[str, Any], found: int) -> int:
    recorded = args.get("num_layers")
    count = recorded if type(recorded) is int and recorded > 0 else found
    if count > limits.LAYERS:
        raise DamagedError(f"A model of {count} layers is over the limit of {limits.LAYERS}. Check its model files.")
    return count


def from_layers(layers: Mapping[int, Collection[str]], args: Mapping[str, Any]) -> Model | None:
    """From the keys of a pipeline's layer files. Some layers may be missing; the caller checks that."""
    blocks = {index for index, keys in layers.items() if any(map(_BLOCK_KEY.fullmatch, keys))}
    if not blocks:
        return None
    if any("attention.dense.weight" in layers[index] for index in blocks):
        options = [(NEOX, naming.NEOX)]
    elif "no_pipeline_parallel" in args or "ds_pipeline_enabled" in args:
        options = [(DEEPSPEEDAI, naming.DEEPSPEEDAI), (DEEPSPEEDAI, naming.TRANSPOSING)]
    else:
        options = [(BIGSCIENCE, naming.TRANSPOSING), (DEEPSPEEDAI, naming.DEEPSPEEDAI)]
    fitting = []
    for trainer, skeleton in options:
        count = _layer_count(args, max(blocks) + 1 - len(skeleton.before))
        at = naming.indices(skeleton, count)
        untied = args.get("untie_embeddings_and_output_weights") or args.get("no_weight_tying")
        tied = not skeleton.head or not (at.head in layers or untied)
        if blocks == set(at.blocks) & set(layers) and set(layers) <= at.with_files(tied):
            model = Model(trainer, naming.pipeline(skeleton, count, tied), tied, args)
            fitting.append((len(at.with_files(tied) - set(layers)), model))
    return min(fitting, key=lambda entry: entry[0])[1] if fitting else None


def from_names(names: Collection[str], args: Mapping[str, Any]) -> Model | None:
    """From the state_dict of a model that is not a pipeline."""
    for trainer, scheme, pattern in (
        (
            DEEPSPEEDAI,
            naming.language_model,
            r"language_model\.encoder\.layers\.\d+\.self_attention\.dense\.weight",
        ),
        (NEOX, naming.sequential, r"sequential\.\d+\.attention\.dense\.weight"),
    ):
        count = sum(re.fullmatch(pattern, name) is not None for name in names)
        if count and args:
            spelling = scheme(count)
            return Model(trainer, spelling, spelling.spell("head.weight") not in names, args)
    return None
