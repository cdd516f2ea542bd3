"""Finds and loads the files that hold each model-parallel rank's optimizer."""

from __future__ import annotations

from typing import Any, NamedTuple

from megatron_ext.core.errors import DamagedError, some
from megatron_ext.formats.deepspeed import folder
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.ranks import ModelRank, Ranks, load_dict
from megatron_ext.formats.deepspeed.zero import nvme, read_partitions, read_stage0
from megatron_ext.formats.deepspeed.zero.saved_optimizer import INNER, SavedOptimizer
from megatron_ext.formats.protocol import Hints

SavedByRank = dict[ModelRank, list[SavedOptimizer]]  # a rank has one, or in stage 0 one for each EP rank


class Optimizers(NamedTuple):
    """What a save has of its optimizer."""

    by_rank: SavedByRank  # empty if there is nothing of use
    is_incomplete: bool = False  # DeepSpeed itself saved only a part of it


def read(listing: Listing, ranks: Ranks, hints: Hints) -> Optimizers:
    """Every rank's optimizer. Refuses a save from which some of its files are missing."""
    if listing.optimizers:
        return Optimizers(_from_zero_files(listing, ranks, hints))
    if ranks.stage3:  # its weights are in those files alone
        _refuse_missing_partitions(listing, ranks)
    return _from_stage0_files(listing, ranks, hints)


def ep_by_file_names(listing: Listing) -> int:
    """How many EP ranks have an optimizer file of their own. 0 for a dense model."""
    return max((ep_rank + 1 for ep_rank, _ in listing.expert_optimizers), default=0)


def _refuse_missing_partitions(listing: Listing, ranks: Ranks) -> None:
    missing = []
    for rank in ranks.model_ranks:
        for dp_rank in range(ranks.saving.optimizer_files):
            _, number = ranks.file_numbers(rank, dp_rank)
            if (dp_rank, number) not in listing.optimizers:
                missing.append(folder.optimizer_file(number, dp_rank, listing.bf16_prefix))
    listing.refuse_missing(missing)


def _from_zero_files(listing: Listing, ranks: Ranks, hints: Hints) -> SavedByRank:
    _refuse_missing_partitions(listing, ranks)
    dp_ranks = range(ranks.saving.optimizer_files)
    data_first = ranks.config.get("use_data_before_expert_parallelism") is True
    by_rank = {}
    for rank in ranks.model_ranks:
        paths = [ranks.optimizer_path(listing, rank, dp_rank) for dp_rank in dp_ranks]
        files = [load_dict(path, hints) for path in paths]
        states = {}
        for dp_rank, (path, file) in enumerate(zip(paths, files)):
            states[str(path)] = nvme.swapped_in(file[INNER], listing, ranks, rank, dp_rank)
        saved = read_partitions.from_states(states, data_first)
        saved.param_shapes = files[0].get("param_shapes")
        by_rank[rank] = [saved]
    return by_rank


def _from_stage0_files(listing: Listing, ranks: Ranks, hints: Hints) -> Optimizers:
    ep = ep_by_file_names(listing)
    missing = []
    for rank in ranks.model_ranks:
        mp_rank = ranks.mp_rank(rank)
        for ep_rank in range(ep):
            if (ep_rank, mp_rank) not in listing.expert_optimizers:
                missing.append(folder.expert_optimizer_file(ep_rank, mp_rank))
    listing.refuse_missing(missing)

    by_rank = {}
    files_without = []
    for rank in ranks.model_ranks:
        states = _stage0_states(rank, ep, listing, ranks, hints)
        if any(read_stage0.is_incomplete(state) for state in states.values()):
            return Optimizers({}, is_incomplete=True)
        if states:
            by_rank[rank] = [read_stage0.from_state(state, label) for label, state in states.items()]
        else:
            files_without.append(folder.model_file(ranks.mp_rank(rank)))
    if by_rank and files_without:
        raise DamagedError(
            f"{some(files_without)} has no optimizer state, unlike the other ranks. Restore one whole save."
        )
    return Optimizers(by_rank)


def _stage0_states(rank: ModelRank, ep: int, listing: Listing, ranks: Ranks, hints: Hints) -> dict[str, Any]:
    """A rank's saved optimizers, by their file's name: its model file or, in an MoE, a file for each EP rank."""
    mp_rank = ranks.mp_rank(rank)
    if ep:
        paths = [listing.expert_optimizers[ep_rank, mp_rank] for ep_rank in range(ep)]
        files = {str(path): load_dict(path, hints) for path in paths}
    else:
        files = {folder.model_file(mp_rank): ranks.state_of(rank)}
    return {label: file["optimizer"] for label, file in files.items() if file.get("optimizer")}
