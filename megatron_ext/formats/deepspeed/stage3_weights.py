"""What stage 3 keeps in its model files: placeholders, each rank's buffers, and fragments of frozen weights."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from math import prod

from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.tensors import Flat, Stored, Stripes, Tensor
from megatron_ext.core.views import View
from megatron_ext.engine.piecewise import same_saved
from megatron_ext.formats.deepspeed import folder, swapped_files
from megatron_ext.formats.deepspeed.ranks import ModelRank, Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.shards import Shapes, TpShards, stored_view
from megatron_ext.models.module_state import is_module_state

_EMPTY_PLACEHOLDERS = (0, 6, 0)  # up to 0.5.10 a placeholder has one element


def partition_numel(shape: Shape, ranks: int) -> int:
    """How many elements of a parameter each rank has in stage 3, with its padding."""
    return (prod(shape) + ranks - 1) // ranks


def placeholder_names(shards: Mapping[str, TpShards], ranks: Ranks, recorded: Shapes) -> list[str]:
    """The tensors in `module` that only stand in for a parameter."""
    buffers = ranks.first.get("buffer_names") or ()
    frozen = section(ranks.first, "frozen_param_shapes")
    placeholder_shapes = [(0,)]
    if not ranks.release.since(_EMPTY_PLACEHOLDERS):
        placeholder_shapes.append((1,))

    names = []
    for name, tensors in shards.items():
        is_parameter = name in recorded or name in frozen
        looks_like_one = tensors[0].shape in placeholder_shapes and name not in buffers and not is_module_state(name)
        if is_parameter or looks_like_one:
            names.append(name)
    return names


def buffers_that_differ(shards: Mapping[str, TpShards], ranks: Ranks) -> dict[str, list[TpShards]]:
    """Every DP rank's copy of the buffers in which they differ. `shards` are those of the first.

    In stage 3 each DP rank saves and loads buffers of its own, such as BatchNorm's statistics.
    """
    differing = {}
    for name, first_shards in shards.items():
        if not first_shards[0].numel:
            continue
        first_views = [stored_view(shard) for shard in first_shards]
        other_ranks = [_views_on(dp_rank, name, first_views, ranks) for dp_rank in range(1, ranks.topology.dp)]
        if all(_are_equal(first_views, views) for views in other_ranks):
            continue
        copies = [first_shards]
        for views in other_ranks:
            copies.append([Stored(view) for view in views])
        differing[name] = copies
    return differing


def _views_on(dp_rank: int, name: str, first_views: list[View], ranks: Ranks) -> list[View]:
    """A buffer on one DP rank, by TP rank. It must have the shape and dtype that it has on the first."""
    views = []
    for tp_rank, first in enumerate(first_views):
        file_index = dp_rank % ranks.saving.model_files  # under MiCS a rank loads that of its place in its shard group
        view = ranks.states[0, tp_rank][file_index]["module"].get(name) if file_index else first
        if view is None or view.shape != first.shape or view.dtype != first.dtype:
            raise DamagedError(f"The ranks' model files differ in the shape or type of {name}. Restore one whole save.")
        views.append(view)
    return views


def _are_equal(first_views: list[View], views: list[View]) -> bool:
    return all(same_saved(first, view) for first, view in zip(first_views, views))


def unsaved_frozen(ranks: Ranks) -> list[str]:
    """The frozen weights that the model files list, and of which some fragments were never saved.

    A fragment that lay on NVMe is saved as one number without dimensions, which stands in for it in memory.
    """
    if not ranks.stage3:
        return []
    shapes = section(ranks.first, "frozen_param_shapes")
    if ranks.lacks_model_files:
        return list(shapes)
    stand_ins = set()
    for state in chain.from_iterable(ranks.states.values()):
        for name, fragment in section(state, "frozen_param_fragments").items():
            view = as_view(fragment)
            if view and view.shape == ():
                stand_ins.add(name)
    return [name for name, shape in shapes.items() if name in stand_ins and len(shape) > 0]


def frozen_shard(
    name: str, shape: Shape, dtype: DType | None, ranks: Ranks, rank: ModelRank, *, check_for_copies: bool
) -> Tensor:
    """One TP rank's shard of a frozen weight, from the fragments of its DP ranks. `dtype` is its placeholder's."""
    views = []
    for state in ranks.states[rank]:
        saved_fragments = state.get("frozen_param_fragments") or {}
        views.append(as_view(saved_fragments.get(name)))

    width = partition_numel(shape, len(views))
    fragments = [view for view in views if view and view.numel == width and view.contiguous]
    if len(fragments) == len(views) and (dtype is None or fragments[0].dtype == dtype):
        if check_for_copies:
            labels = [folder.model_file(rank.tp_rank, dp_rank) for dp_rank in range(len(views))]
            swapped_files.check_partitions_differ(fragments, labels)
        return Flat(shape, fragments[0].dtype, Stripes(fragments, 0, width))
    if views[0] and views[0].shape == shape:  # it was saved whole
        return Stored(views[0])
    raise DamagedError(f"The fragments of frozen {name} are quantised, or do not make up {list(shape)}.")
