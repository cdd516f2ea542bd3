"""Which tensors each pipeline stage holds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from megatron_ext.core.dtypes import FLOAT32, DType
from megatron_ext.formats.deepspeed import partition
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.weights import TIED_MODULES
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.model import WORD_EMBEDDINGS, Model


def layer_types(model: Model, dtype: DType) -> list[str]:
    assert model.naming.skeleton
    return naming.layer_types(model.naming.skeleton, model.naming.layers, model.tied, dtype != FLOAT32)


def boundaries(model: Model, dtype: DType, pp: int, writer: Release) -> list[int]:
    return partition.boundaries(layer_types(model, dtype), model.partition_method, pp, writer)


def tied_names(modules: Modules) -> list[str]:
    found = (name for layer in modules.layers.values() if layer.prefix.startswith(TIED_MODULES) for name in layer.names)
    return list(dict.fromkeys(found))


def tied_again(modules: Modules) -> list[str]:
    """What a second instance of the tied module holds. BLOOM builds its embedding's norm on stage 0 alone."""
    return [name for name in tied_names(modules) if not name.startswith(f"{naming.TIED}word_embeddings.norm.")]


def is_dead_copy(model: Model | None, name: str) -> bool:
    """Of Megatron's tied module only the word embeddings are kept in step. The head's stage never uses the rest."""
    return model is not None and name.startswith(naming.TIED) and model.naming.canonical(name) != WORD_EMBEDDINGS


def members(modules: Modules, parts: Sequence[int], head: int | None, again: Sequence[str]) -> list[list[str]]:
    """Tied modules come first. The layer at `head` uses the tensors `again` a second time, with no file."""
    result = []
    for start, stop in itertools.pairwise(parts):
        layers = [layer for index, layer in sorted(modules.layers.items()) if start <= index < stop]
        layers.sort(key=lambda layer: not layer.prefix.startswith(TIED_MODULES))
        names = [name for layer in layers for name in layer.names]
        if head is not None and start <= head < stop and not set(again) <= set(names):
            names = [*again, *names]
        result.append(list(dict.fromkeys(names)))
    return result


def head_index(model: Model) -> int | None:
    assert model.naming.skeleton
    return naming.indices(model.naming.skeleton, model.naming.layers).head if model.tied else None
