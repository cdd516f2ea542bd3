"""Finds the names in `module` that stand for one and the same tensor."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from megatron_ext.core.geometry import Shape
from megatron_ext.core.views import Storage
from megatron_ext.engine.piecewise import same_saved
from megatron_ext.formats.deepspeed.autoep import metadata
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.shards import TpShards, stored_view

_PLACEHOLDER_SHAPES = ((0,), (1,))  # in stage 3
_HEAD = r"(.*\.)?(lm_head|embed_out)\.weight"
_EMBEDDING = r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings)\.weight"


class _Bytes(NamedTuple):
    """Where a tensor lies. Tied tensors agree in all of it."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape


def aliases(shards: Mapping[str, TpShards], ranks: Ranks, listed: set[str]) -> dict[str, str]:
    """Maps each tied name to the name that holds the values.

    Tied names share their bytes in `module`. shared_params says so too, where the release fills it in.
    `listed` are the names under which the engine lists its parameters, trained or frozen.
    """
    owners = _by_shared_bytes(shards, listed, ranks.stage3)
    owners.update(_router_aliases(shards, ranks, listed))
    for alias, owner in section(ranks.first, "shared_params").items():
        if alias not in shards or owner not in shards:
            continue
        if alias in listed or owner in owners:
            continue
        tensor = shards[owner][0]
        if shards[alias][0].shape == tensor.shape and (ranks.stage3 or tensor.numel):
            owners[alias] = owner
    if ranks.lacks_model_files and ranks.first.get("frozen_param_shapes") is not None:
        owners = _unrecorded_head(shards, listed) | owners
    return {alias: owner for alias, owner in owners.items() if owner not in owners}


def _router_aliases(shards: Mapping[str, TpShards], ranks: Ranks, listed: set[str]) -> dict[str, str]:
    """AutoEP keeps a router under its former name too. That is saved as a copy, and shared_params leaves it out."""
    owners = {}
    for recorded in metadata.read(ranks.first):
        layer = recorded.layer
        inside = layer.inside("")
        for name in shards:
            if not name.startswith(inside) or name.startswith(layer.router) or name in listed:
                continue
            _, _, key = name.removeprefix(inside).partition(".")
            owner = layer.router + key
            if owner in shards and same_saved(stored_view(shards[name][0]), stored_view(shards[owner][0])):
                owners[name] = owner
    return owners


def _unrecorded_head(names: Collection[str], listed: set[str]) -> dict[str, str]:
    """The tie of a language model's head, for a model file of a later rank: only rank 0 fills in shared_params.

    A parameter that is neither trained nor frozen is another name of one that is.
    """
    heads = [name for name in names if name not in listed and re.fullmatch(_HEAD, name)]
    embeddings = [name for name in listed if re.fullmatch(_EMBEDDING, name)]
    if len(heads) == len(embeddings) == 1:
        return {heads[0]: embeddings[0]}
    return {}


def _by_shared_bytes(shards: Mapping[str, TpShards], listed: set[str], stage3: bool) -> dict[str, str]:
    names_at: dict[_Bytes, list[str]] = {}
    for name, tensors in shards.items():
        view = stored_view(tensors[0])
        if view.numel or stage3:
            place = _Bytes(view.storage, view.offset, view.shape, view.strides)
            names_at.setdefault(place, []).append(name)

    owners = {}
    for place, names in names_at.items():
        may_be_placeholder = stage3 and place.shape in _PLACEHOLDER_SHAPES
        owner = _owner(names, listed, may_be_placeholder)
        if owner is None:
            continue
        for name in names:
            if name != owner:
                owners[name] = owner
    return owners


def _owner(names: list[str], listed: set[str], may_be_placeholder: bool) -> str | None:
    """Which of the names that share their bytes holds the values. None if sharing does not prove a tie."""
    listed_names = [name for name in names if name in listed]
    if len(listed_names) == 1:
        return listed_names[0]
    if listed_names or may_be_placeholder:
        return None
    return names[0]
