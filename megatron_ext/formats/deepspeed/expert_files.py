"""Reads DeepSpeed-MoE's expert weights, which lie in one file for each layer, expert and TP rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.formats.deepspeed import experts, folder
from megatron_ext.formats.deepspeed.autoep import metadata
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.ranks import Ranks, load_dict
from megatron_ext.formats.deepspeed.shards import TpShards, shards_by_name
from megatron_ext.formats.protocol import Hints

_MOST_EXPERTS = 1 << 16  # in one layer, so that a damaged count cannot exhaust memory


@dataclass
class ExpertWeights:
    """What the expert files hold. All is empty for a dense model."""

    state_dicts: dict[tuple[int, int], StateDict] = field(default_factory=dict)  # by MoE layer and expert
    shards: dict[str, TpShards] = field(default_factory=dict)

    def placed_in(self, dense_order: list[str]) -> list[str]:
        """The model's order with the experts' names in it: each layer's follow its gate."""
        names_by_layer: dict[str, list[str]] = {}
        for state_dict in self.state_dicts.values():
            for name in state_dict.names:
                names_by_layer.setdefault(experts.layer_of(name) or "", []).append(name)

        order = list(dense_order)
        for layer_prefix, names in names_by_layer.items():
            ends = [index + 1 for index, name in enumerate(order) if name.startswith(layer_prefix)]
            after_gate = max(ends, default=len(order))
            order[after_gate:after_gate] = names
        return order


def refuse_unsupported(listing: Listing, ranks: Ranks) -> None:
    """Refuses experts in a layout that we do not read."""
    if metadata.is_autoep(ranks.first):
        _refuse_unsupported_autoep(listing, ranks)
    elif listing.experts and (ranks.stage3 or ranks.topology.pp > 1):
        raise CheckpointError("MoE checkpoints are supported without pipeline parallelism, in stages 0 to 2.")


def _refuse_unsupported_autoep(listing: Listing, ranks: Ranks) -> None:
    recorded = metadata.read(ranks.first)
    layer_counts = ranks.first.get("num_experts")
    if ranks.topology.tp > 1:
        unsupported = "folded with tensor parallelism"
    elif not ranks.has_module:
        unsupported = "in a pipeline"
    elif isinstance(layer_counts, list) and len(layer_counts) > len(recorded):
        unsupported = "beside DeepSpeed-MoE's own layers"
    elif any(layer.is_partitioned != ranks.stage3 for layer in recorded):
        unsupported = "at stage 3 with a file for each expert"
    else:
        unsupported = None
    if unsupported:
        raise CheckpointError(f"AutoEP {unsupported} is not supported. Use DeepSpeed's ds_to_universal for this one.")

    ep = recorded[0].ep
    if ranks.topology.dp % ep:
        raise DamagedError(f"{listing.folder} records EP={ep}, which does not fit DP={ranks.topology.dp}. Restore it.")
    if listing.expert_optimizers:
        absent = [ep_rank for ep_rank in range(ep) if (ep_rank, 0) not in listing.expert_optimizers]
        listing.refuse_missing([folder.expert_optimizer_file(ep_rank, 0) for ep_rank in absent])


def read(listing: Listing, ranks: Ranks, hints: Hints) -> ExpertWeights:
    """The weights of every expert. Refuses a save that lacks one of their files."""
    tp = ranks.topology.tp
    expected = _expected_experts(listing, ranks)
    if expected and tp > 1 and ranks.args.get("enable_expert_tensor_parallelism") is False:
        raise CheckpointError("MoE with TP above 1 is read only if it ran with --enable-expert-tensor-parallelism.")

    missing = []
    for layer, expert in expected:
        for tp_rank in range(tp):
            if (layer, expert, tp_rank) not in listing.experts:
                missing.append(folder.expert_file(layer, expert, tp_rank))
    listing.refuse_missing(missing)

    weights = ExpertWeights()
    for layer, expert in expected:
        paths = [listing.experts[layer, expert, tp_rank] for tp_rank in range(tp)]
        by_tp_rank = [load_dict(path, hints) for path in paths]
        state_dict = StateDict.emptied(by_tp_rank[0])
        weights.state_dicts[layer, expert] = state_dict
        first_of_layer = weights.state_dicts.get((layer, 0), state_dict)
        _check_names(state_dict, expert, first_of_layer, paths[0])
        weights.shards.update(shards_by_name(by_tp_rank, paths))
    return weights


def _expected_experts(listing: Listing, ranks: Ranks) -> list[tuple[int, int]]:
    """The MoE layer and number of each expert that has a file, or that the model file counts."""
    expected = {(layer, expert) for layer, expert, _ in listing.experts}
    counts = ranks.first.get("num_experts")
    if isinstance(counts, list):
        for layer, count in enumerate(counts):
            expected.update((layer, expert) for expert in range(min(count, _MOST_EXPERTS)))
    return sorted(expected)


def _check_names(state_dict: StateDict, expert: int, first_of_layer: StateDict, path: Path) -> None:
    """The keys in an expert's file name that expert, in the MoE layer that the layer's first file names."""
    layer_prefixes = {experts.layer_of(name) for name in first_of_layer.names}
    for name in state_dict.names:
        if not experts.is_expert(name):
            continue
        if experts.number_of(name) != expert or experts.layer_of(name) not in layer_prefixes:
            raise DamagedError(
                f"{path} holds {name}, which is another expert than its name says, or of another layer than the "
                "first expert's file. Restore the files under their own names, from one save."
            )
