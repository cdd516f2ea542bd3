"""The model's own tensors, and how to read them from `module` in the model files.

A pipeline keeps them in layer files instead: see layer_files.py.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from math import prod
from statistics import mode
from typing import Any

from megatron_ext.containers.state_dicts import SLOT, StateDict
from megatron_ext.containers.torch_objects import as_view, checked_shape
from megatron_ext.core.dtypes import FLOAT16, DType, is_float
from megatron_ext.engine.piecewise import same_saved
from megatron_ext.formats.deepspeed import expert_files, experts, folder, never_saved, stage3_weights, tied_weights
from megatron_ext.formats.deepspeed.autoep import metadata, stack_files
from megatron_ext.formats.deepspeed.autoep.layers import StackedLayer
from megatron_ext.formats.deepspeed.autoep.metadata import RecordedLayer
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.ranks import ModelRank, Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.shards import Shapes, TpShards, shards_by_name, stored_view
from megatron_ext.formats.protocol import Hints
from megatron_ext.trainers.megatron import detect
from megatron_ext.trainers.megatron.model import Model

TIED_MODULES = "tied_modules."  # how a pipeline's names begin for the layers that several stages share


@dataclass
class Weights:
    """A save's weights and buffers, each still in the shards of its TP ranks."""

    modules: Modules
    model: Model | None  # None unless a Megatron trainer that we know saved them
    shards: dict[str, TpShards] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # tied name -> the name that holds the values
    placeholders: dict[str, DType] = field(default_factory=dict)  # saved without their values
    order: list[str] = field(default_factory=list)  # every name, in the model's order
    excluded: tuple[str, ...] | None = None  # if frozen weights were left out: where they may have been
    by_dp_rank: dict[str, list[TpShards]] = field(default_factory=dict)  # the buffers that differ between DP ranks
    mismatched: list[str] = field(default_factory=list)  # frozen weights whose two copies disagree

    @property
    def float_dtype(self) -> DType:
        """The dtype of the first floating-point tensor, which stands for the model's."""
        for shards in self.shards.values():
            if is_float(shards[0].dtype):
                return shards[0].dtype
        return FLOAT16

    def mark_as_placeholder(self, name: str) -> None:
        """Drops a tensor that does not hold its parameter's values, and keeps its dtype."""
        shards = self.shards.pop(name)
        self.placeholders[name] = shards[0].dtype


def shape_lists(param_shapes: Any) -> list[Shapes]:
    """A saved param_shapes, which is one dict up to 0.5.3 and then a list of them. Empty if there is none."""
    if isinstance(param_shapes, dict):
        return [_checked_shapes(param_shapes)]
    if not param_shapes:
        return []
    return [_checked_shapes(shapes) for shapes in param_shapes]


def _checked_shapes(shapes: Any) -> Shapes:
    return {str(name): checked_shape(shape) for name, shape in shapes.items()}


def read(listing: Listing, ranks: Ranks, recorded: Shapes, zero_stage: int | None, hints: Hints) -> Weights:
    """The weights of a save whose model files have a `module`.

    `recorded` holds what the optimizer is known to train, with TP rank 0's shapes.
    """
    tp_ranks = range(ranks.topology.tp)
    state_dicts = [ranks.state_of(ModelRank(0, tp_rank))["module"] for tp_rank in tp_ranks]
    shards = shards_by_name(state_dicts, [folder.model_file(tp_rank) for tp_rank in tp_ranks])
    module = StateDict.emptied(state_dicts[0])

    weights = _under_optimizer_names(module, shards, ranks, recorded)
    autoep_layers = metadata.read(ranks.first)
    if not autoep_layers:
        expert_weights = expert_files.read(listing, ranks, hints)
        weights.modules = Modules(module, experts=expert_weights.state_dicts)
        weights.shards.update(expert_weights.shards)
        weights.order = expert_weights.placed_in(weights.order)

    if ranks.stage3:
        for name in stage3_weights.placeholder_names(weights.shards, ranks, recorded):
            weights.mark_as_placeholder(name)
        weights.by_dp_rank = stage3_weights.buffers_that_differ(weights.shards, ranks)
        _add_frozen_fragments(weights, ranks)
    else:
        weights.mismatched = _mismatched_fragments(weights, ranks)
        shapes = {name: tensors[0].shape for name, tensors in weights.shards.items()}
        for name in never_saved.saved_in_part(shapes):
            weights.mark_as_placeholder(name)

    if autoep_layers:
        _add_stacks(weights, module, autoep_layers, listing, hints)

    saved_names = {*weights.order, *module.names}
    weights.excluded = never_saved.excluded(saved_names, module.module_names, ranks, zero_stage)
    return weights


def _add_stacks(
    weights: Weights, module: StateDict, layers: list[RecordedLayer], listing: Listing, hints: Hints
) -> None:
    """Adds the EP ranks' shares of AutoEP's stacks. At stage 3 only their masters were saved."""
    stacked = tuple(recorded.layer for recorded in layers)
    tree = copy(module.tree)  # with torch's _metadata
    tree.clear()
    for key in _with_stacks(list(module.tree), stacked):
        tree[key] = module.tree.get(key, SLOT)
    weights.modules = Modules(StateDict(module.prefix, tree), stacked=stacked)
    stacks = set(weights.modules.stacks)
    weights.order = experts.with_shares(_with_stacks(weights.order, stacked), stacks, layers[0].ep)

    usual_dtype = mode(weights.placeholders.values()) if weights.placeholders else weights.float_dtype
    for recorded in layers:
        if recorded.is_partitioned:
            shares = experts.with_shares(recorded.layer.stacks, stacks, recorded.ep)
            weights.placeholders.update(dict.fromkeys(shares, usual_dtype))
            continue
        for name, share in stack_files.read_shares(listing, recorded, hints).items():
            weights.shards[name] = [share]


def _with_stacks(names: list[str], layers: Sequence[StackedLayer]) -> list[str]:
    """The model's order with the stacks in it: each layer's follow its router."""
    order = list(names)
    for layer in layers:
        ends = [index + 1 for index, name in enumerate(order) if name.startswith(layer.router)]
        after_router = max(ends, default=len(order))
        order[after_router:after_router] = layer.stacks
    return order


def _under_optimizer_names(module: StateDict, shards: dict[str, TpShards], ranks: Ranks, recorded: Shapes) -> Weights:
    """Each tensor once, under the name that the engine lists for it. Its other names become aliases."""
    frozen = ranks.first.get("frozen_param_shapes") or ()
    listed = {*recorded, *frozen}
    wrapped = _wrapped_names(shards, listed)
    shards = {wrapped.get(key, key): tensors for key, tensors in shards.items()}

    ties = tied_weights.aliases(shards, ranks, listed)
    aliases = dict(ties)
    for key, name in wrapped.items():
        aliases[key] = ties.get(name, name)
    return Weights(
        modules=Modules(module),
        model=detect.from_names(module.names, ranks.args),
        shards={name: tensors for name, tensors in shards.items() if name not in aliases},
        aliases=aliases,
        order=[wrapped.get(key, key) for key in module.names],
    )


def _wrapped_names(keys: Collection[str], listed: set[str]) -> dict[str, str]:
    """The optimizer's name for each key of the state_dict that differs from it.

    torch's checkpoint_wrapper takes its own name out of the state_dict's keys, and not out of the optimizer's.
    """
    wrapped = {}
    for name in sorted(listed):
        key = name.replace("_checkpoint_wrapped_module.", "")
        if name not in keys and key in keys and key not in listed:
            wrapped[key] = name
    return wrapped


def _add_frozen_fragments(weights: Weights, ranks: Ranks) -> None:
    """Stage 3 keeps a fragment of each frozen parameter in every rank's model file."""
    unsaved = set(stage3_weights.unsaved_frozen(ranks))
    for rank in ranks.model_ranks:
        listed = shape_lists(ranks.state_of(rank).get("frozen_param_shapes"))
        if not listed or not listed[0]:
            continue
        frozen = listed[0]
        largest = max(frozen, key=lambda name: prod(frozen[name]))
        for name, shape in frozen.items():
            if name in unsaved:
                continue
            dtype = weights.placeholders.pop(name, None)
            shard = stage3_weights.frozen_shard(name, shape, dtype, ranks, rank, check_for_copies=name == largest)
            lower_ranks = weights.shards.get(name, [])[: rank.tp_rank]
            weights.shards[name] = [*lower_ranks, shard]


def _mismatched_fragments(weights: Weights, ranks: Ranks) -> list[str]:
    """The frozen weights whose two copies disagree. Stage 2 saves them twice, and loads the fragment last."""
    mismatched = []
    for rank in ranks.model_ranks:
        for name, saved_fragment in section(ranks.state_of(rank), "frozen_param_fragments").items():
            fragment = as_view(saved_fragment)
            if fragment is None or name not in weights.shards:
                continue
            if experts.is_expert(name):  # their fragments have the rank's own numbering
                continue
            weight = stored_view(weights.shards[name][rank.tp_rank])
            is_whole_copy = fragment.shape == weight.shape and fragment.dtype == weight.dtype
            if is_whole_copy and not same_saved(weight, fragment):
                mismatched.append(name)
    return mismatched
