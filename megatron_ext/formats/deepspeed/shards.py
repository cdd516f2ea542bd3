"""The tensors of one state_dict, as each TP rank saved them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from megatron_ext.containers.state_dicts import views_of
from megatron_ext.core.errors import DamagedError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.tensors import Stored, Tensor
from megatron_ext.core.views import View

Shapes = dict[str, Shape]
TpShards = list[Tensor]  # one tensor's shard on each TP rank


def shards_by_name(state_dicts: Sequence[Any], labels: Sequence[object], prefix: str = "") -> dict[str, TpShards]:
    """Each tensor's shards, from one state_dict for each TP rank. `labels` name their files in a refusal."""
    views_by_rank = [views_of(state_dict, prefix) for state_dict in state_dicts]
    first_views = views_by_rank[0]
    for label, views in zip(labels, views_by_rank):
        if differing := _differing_names(first_views, views):
            raise DamagedError(f"{label} and {labels[0]} differ in {some(differing)}. Restore both from one save.")

    shards: dict[str, TpShards] = {}
    for name in first_views:
        shards[name] = [Stored(views[name]) for views in views_by_rank]
    return shards


def _differing_names(first: dict[str, View], other: dict[str, View]) -> list[str]:
    """The tensors that one side lacks, or has in another dtype."""
    only_in_first = [name for name in first if name not in other]
    only_in_other = [name for name in other if name not in first]
    other_dtype = [name for name in other if name in first and other[name].dtype != first[name].dtype]
    return only_in_first + only_in_other + other_dtype


def stored_view(shard: Tensor) -> View:
    """Where a shard lies. It must be one that `shards_by_name` gave."""
    assert isinstance(shard, Stored)
    return shard.view
