"""Recognises a trainer's model from the names in a checkpoint and from the trainer's arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from megatron_ext.core import limits
from megatron_ext.core.errors import DamagedError
from megatron_ext.models import roles
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, NEOX, Model
from megatron_ext.trainers.megatron.naming import Naming, Skeleton

LayerKeys = Mapping[int, Collection[str]]  # the keys in each layer's file, by its index in the pipeline

# Every block has an attention output, so its weight marks one.
_MEGATRON_BLOCK_KEY = "self_attention.dense.weight"
_NEOX_BLOCK_KEY = "attention.dense.weight"


class _Pipeline(NamedTuple):
    """A PipelineModule that some trainer builds."""

    trainer: str
    skeleton: Skeleton


class _Fit(NamedTuple):
    """A model that could have saved the layer files."""

    model: Model
    missing_layers: int


class _PlainModule(NamedTuple):
    """A model that some trainer builds without a pipeline."""

    trainer: str
    block_key: str  # a pattern that one name of each block matches
    naming_for: Callable[[int], Naming]  # from the number of blocks


_PLAIN_MODULES = (
    _PlainModule(
        DEEPSPEEDAI, r"language_model\.encoder\.layers\.\d+\.self_attention\.dense\.weight", naming.language_model
    ),
    _PlainModule(NEOX, r"sequential\.\d+\.attention\.dense\.weight", naming.sequential),
)


def _candidates(layers: LayerKeys, args: Mapping[str, Any]) -> list[_Pipeline]:
    """The likeliest first."""
    if any(_NEOX_BLOCK_KEY in keys for keys in layers.values()):
        return [_Pipeline(NEOX, naming.NEOX)]
    if "no_pipeline_parallel" in args or "ds_pipeline_enabled" in args:
        return [_Pipeline(DEEPSPEEDAI, naming.DEEPSPEEDAI), _Pipeline(DEEPSPEEDAI, naming.TRANSPOSING)]
    return [_Pipeline(BIGSCIENCE, naming.TRANSPOSING), _Pipeline(DEEPSPEEDAI, naming.DEEPSPEEDAI)]


def _block_count(skeleton: Skeleton, blocks: set[int], args: Mapping[str, Any]) -> int:
    """The recorded number or, without one, as many as reach the last block that has a file."""
    count = args.get("num_layers")
    if type(count) is not int or count <= 0:
        count = max(blocks) + 1 - len(skeleton.before)
    if count > limits.LAYERS:
        raise DamagedError(f"A model of {count} layers is over the limit of {limits.LAYERS}. Check its model files.")
    return count


def _fit(candidate: _Pipeline, layers: LayerKeys, blocks: set[int], args: Mapping[str, Any]) -> _Fit | None:
    """None if some file is not what this pipeline has at its index."""
    skeleton = candidate.skeleton
    count = _block_count(skeleton, blocks, args)
    index = naming.indices(skeleton, count)
    seems_untied = (
        index.head in layers or args.get("untie_embeddings_and_output_weights") or args.get("no_weight_tying")
    )
    tied = not (skeleton.head and seems_untied)

    saved = set(layers)
    expected = index.with_files(tied)
    if blocks != saved.intersection(index.blocks) or not saved <= expected:
        return None
    model = Model(candidate.trainer, naming.pipeline(skeleton, count, tied), tied, args)
    return _Fit(model, missing_layers=len(expected - saved))


def from_layers(layers: LayerKeys, args: Mapping[str, Any]) -> Model | None:
    """The model that a pipeline's layer files hold, if we know it. Some may be missing; the caller checks that."""
    blocks = {index for index, keys in layers.items() if _MEGATRON_BLOCK_KEY in keys or _NEOX_BLOCK_KEY in keys}
    if not blocks:
        return None
    fits = []
    for candidate in _candidates(layers, args):
        if fit := _fit(candidate, layers, blocks, args):
            fits.append(fit)
    if not fits:
        return None
    return min(fits, key=lambda fit: fit.missing_layers).model


def from_names(names: Collection[str], args: Mapping[str, Any]) -> Model | None:
    """The model whose state_dict has these names, if we know it. For one that is not a pipeline."""
    if not args:
        return None
    for module in _PLAIN_MODULES:
        block_keys = [name for name in names if re.fullmatch(module.block_key, name)]
        if block_keys:
            spelling = module.naming_for(len(block_keys))
            tied = spelling.spell(roles.HEAD.weight_name()) not in names
            return Model(module.trainer, spelling, tied, args)
    return None
