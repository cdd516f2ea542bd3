"""Reads a pipeline's weights, which lie in one file for each layer and TP rank.

A file's keys lack the prefix that the optimizer knows them by. That is the layer's number or, for a module that
several stages share, tied_modules.<key>.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.containers.state_dicts import StateDict, views_of
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.views import View
from megatron_ext.engine.piecewise import same_views
from megatron_ext.formats.deepspeed import folder, never_saved
from megatron_ext.formats.deepspeed.folder import ABSENT, Listing
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.ranks import Ranks, load_dict
from megatron_ext.formats.deepspeed.shards import Shapes, shards_by_name
from megatron_ext.formats.deepspeed.weights import TIED_MODULES, Weights
from megatron_ext.formats.protocol import Hints
from megatron_ext.trainers.megatron import detect, naming
from megatron_ext.trainers.megatron.model import Model

_LAYER_NUMBER = re.compile(r"(\d{1,6})\.", re.ASCII)


@dataclass
class _Layer:
    """The files of one layer."""

    paths: list[Path]  # by TP rank
    state_dicts: list[dict[str, Any]]  # by TP rank
    views: dict[str, View]  # the first TP rank's tensors
    prefix: str


@dataclass(frozen=True)
class _LayerFiles:
    """The layer files in a folder."""

    listing: Listing
    tp: int

    @property
    def tp_in_names(self) -> bool:
        return all(tp_rank != ABSENT for _, tp_rank in self.listing.layers)

    def refuse_missing(self, indices: Collection[int]) -> None:
        tp_ranks = self._tp_ranks()
        missing = []
        for index in sorted(indices):
            for tp_rank in tp_ranks:
                if (index, tp_rank) not in self.listing.layers:
                    missing.append(folder.layer_file(index, tp_rank))
        self.listing.refuse_missing(missing)

    def load(self, indices: Collection[int], hints: Hints) -> dict[int, _Layer]:
        tp_ranks = self._tp_ranks()
        layers = {}
        for index in sorted(indices):
            paths = [self.listing.layers[index, tp_rank] for tp_rank in tp_ranks]
            state_dicts = [load_dict(path, hints) for path in paths]
            layers[index] = _Layer(paths, state_dicts, views_of(state_dicts[0]), prefix=f"{index}.")
        return layers

    def _tp_ranks(self) -> list[int]:
        return list(range(self.tp)) if self.tp_in_names else [ABSENT]


def read(listing: Listing, ranks: Ranks, recorded: Shapes, hints: Hints) -> Weights:
    """The weights of a pipeline's save.

    `recorded` holds what the optimizer is known to train, with TP rank 0's shapes.
    """
    if not listing.layers:
        raise DamagedError(f"{listing.folder} is a pipeline's save with no layer_* files. Restore them.")
    files = _LayerFiles(listing, ranks.topology.tp)
    present = {index for index, _ in listing.layers}
    files.refuse_missing(present | _trained_layers(recorded))
    layers = files.load(present, hints)

    model = detect.from_layers({index: layer.views for index, layer in layers.items()}, ranks.args)
    for index, layer in layers.items():
        if prefix := _tied_prefix(index, layer, recorded):
            layer.prefix = prefix
    _check_ties(layers)
    if model and not ranks.states and "kv_channels" not in ranks.args:
        _check_attention_width(layers, ranks.topology.tp)
    if model and not _fit_to_model(model, layers, files, recorded):
        model = None

    weights = _weights_of(layers, model, files.tp_in_names)
    if lost := sorted(name for name in recorded if name not in weights.shards):
        raise DamagedError(f"No layer file in {listing.folder} holds {some(lost)}. Restore the missing file.")
    weights.excluded = never_saved.recorded(weights.order, ranks)
    return weights


def _trained_layers(recorded: Shapes) -> set[int]:
    """The numbers of the layers that the optimizer has parameters of."""
    indices = set()
    for name in recorded:
        if number := _LAYER_NUMBER.match(name):
            indices.add(int(number[1]))
    return indices


def _tied_prefix(index: int, layer: _Layer, recorded: Shapes) -> str | None:
    """The prefix of the tied module that a layer is, if it is one. It is saved under its layer's number."""
    if any(f"{index}.{key}" in recorded for key in layer.views):
        return None
    fitting = [prefix for prefix in _tied_prefixes(recorded) if _has_module(layer, prefix, recorded)]
    if len(fitting) > 1:
        raise CheckpointError(f"Layer {index} could be any of the tied modules {some(fitting)}. It is not supported.")
    return fitting[0] if fitting else None


def _tied_prefixes(recorded: Shapes) -> list[str]:
    prefixes = set()
    for name in recorded:
        if name.startswith(TIED_MODULES):
            module_key = name.split(".")[1]
            prefixes.add(f"{TIED_MODULES}{module_key}.")
    return sorted(prefixes)


def _has_module(layer: _Layer, prefix: str, recorded: Shapes) -> bool:
    """Whether the layer has every trained tensor of the module under `prefix`, in the same shape."""
    for name, shape in recorded.items():
        if name.startswith(prefix):
            view = layer.views.get(name.removeprefix(prefix))
            if view is None or view.shape != shape:
                return False
    return True


def _check_ties(layers: Mapping[int, _Layer]) -> None:
    """Layers that are taken for one tied module must have a tensor in common.

    A frozen layer has no name in the optimizer either, and may have the shapes of a tied module.
    """
    first_with_prefix: dict[str, int] = {}
    for index, layer in layers.items():
        first = first_with_prefix.setdefault(layer.prefix, index)
        if first != index and not _share_a_tensor(layer, layers[first]):
            raise CheckpointError(
                f"Layers {first} and {index} differ, and either could be {layer.prefix[:-1]}. If one is frozen, "
                "save once with it unfrozen. If they are tied, restore both files from one save."
            )


def _share_a_tensor(layer: _Layer, other: _Layer) -> bool:
    return any(key in other.views and same_views(view, other.views[key]) for key, view in layer.views.items())


def _check_attention_width(layers: Mapping[int, _Layer], tp: int) -> None:
    """Without model files, only the attention's width can tell that the last TP ranks' files are gone."""
    for layer in layers.values():
        for key, view in layer.views.items():
            if key.endswith("attention.dense.weight") and view.shape[1] * tp != view.shape[0]:
                raise DamagedError(
                    f"{key} is {list(view.shape)} in {tp} TP ranks, so the layer files of other ranks are "
                    "missing. Restore them or, if the heads do not fill the hidden size, give --arg kv_channels=N."
                )


def _fit_to_model(model: Model, layers: Mapping[int, _Layer], files: _LayerFiles, recorded: Shapes) -> bool:
    """Checks that all of a known model's layers are there, and gives its embedding the trainer's prefix.

    False if the optimizer has the embedding under another name, so that it is not that model after all.
    """
    if not model.naming.skeleton:
        return True
    indices = naming.indices(model.naming.skeleton, model.naming.layers)
    files.refuse_missing(indices.with_files(model.tied))

    embedding = layers[indices.embedding]
    is_trained = any(name.startswith((TIED_MODULES, f"{indices.embedding}.")) for name in recorded)
    if not is_trained:  # perhaps it is frozen, and so the optimizer has no name for it
        embedding.prefix = model.naming.embedding
    if embedding.prefix == model.naming.embedding:
        return True
    if model.tied:  # it seemed tied for want of a file for the head
        files.refuse_missing(indices.with_files(False))
    return False


def _weights_of(layers: Mapping[int, _Layer], model: Model | None, tp_in_names: bool) -> Weights:
    """Tied modules come first in the model's order. Of a tied module's copies, the first layer's counts."""
    state_dicts = {index: StateDict.emptied(layer.state_dicts[0], layer.prefix) for index, layer in layers.items()}
    weights = Weights(Modules(layers=state_dicts, tp_in_names=tp_in_names), model)
    tied = [index for index, layer in layers.items() if layer.prefix.startswith(TIED_MODULES)]
    untied = [index for index in layers if index not in tied]
    names = []
    for index in tied + untied:
        layer = layers[index]
        weights.shards = shards_by_name(layer.state_dicts, layer.paths, layer.prefix) | weights.shards
        names += state_dicts[index].names
    weights.order = list(dict.fromkeys(names))
    return weights
