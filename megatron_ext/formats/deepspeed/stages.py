"""Which tensors each pipeline stage holds."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Sequence

from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.core.dtypes import FLOAT32, DType
from megatron_ext.formats.deepspeed import partition
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.weights import TIED_MODULES
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.model import WORD_EMBEDDINGS, Model


def layer_types(model: Model, dtype: DType) -> list[str]:
    """The class name of each layer of a model that is a PipelineModule."""
    assert model.naming.skeleton
    is_low_precision = dtype != FLOAT32
    return naming.layer_types(model.naming.skeleton, model.naming.layers, model.tied, is_low_precision)


def boundaries(model: Model, dtype: DType, pp: int, writer: Release) -> list[int]:
    """The layers at which a release starts each stage of this model, and then the number of layers."""
    return partition.boundaries(layer_types(model, dtype), model.partition_method, pp, writer)


def head_index(model: Model) -> int | None:
    """The layer that uses the embedding a second time. None if the head has weights of its own."""
    assert model.naming.skeleton
    if not model.tied:
        return None
    return naming.indices(model.naming.skeleton, model.naming.layers).head


def _is_tied(layer: StateDict) -> bool:
    return layer.prefix.startswith(TIED_MODULES)


def tied_names(modules: Modules) -> list[str]:
    """The tensors of the modules that several layers share."""
    names = []
    for layer in modules.layers.values():
        if _is_tied(layer):
            names += layer.names
    return list(dict.fromkeys(names))


def tied_names_on_head_stage(modules: Modules) -> list[str]:
    """What a second instance of the tied module holds. BLOOM builds its embedding's norm on stage 0 alone."""
    embedding_norm = f"{naming.TIED}word_embeddings.norm."
    return [name for name in tied_names(modules) if not name.startswith(embedding_norm)]


def is_dead_copy(model: Model | None, name: str) -> bool:
    """Whether the head's stage holds a copy of this tensor that it never uses.

    Of Megatron's tied module only the word embeddings are kept in step.
    """
    if model is None or not name.startswith(naming.TIED):
        return False
    return model.naming.canonical(name) != WORD_EMBEDDINGS


def tensors_by_stage(modules: Modules, parts: Sequence[int], head: int | None, again: Sequence[str]) -> list[list[str]]:
    """The names of each stage's tensors, between the boundaries `parts`. Tied modules come first.

    The layer at `head` uses the tensors `again` a second time, and has no file.
    """
    indices = sorted(modules.layers)
    names_by_stage = []
    for start, stop in itertools.pairwise(parts):
        names = _names_in_layers(modules, indices[bisect_left(indices, start) : bisect_left(indices, stop)])
        holds_head = head is not None and start <= head < stop
        if holds_head and not set(again).issubset(names):
            names = [*again, *names]
        names_by_stage.append(list(dict.fromkeys(names)))
    return names_by_stage


def _names_in_layers(modules: Modules, indices: Sequence[int]) -> list[str]:
    tied = []
    untied = []
    for index in indices:
        layer = modules.layers[index]
        if _is_tied(layer):
            tied += layer.names
        else:
            untied += layer.names
    return tied + untied
