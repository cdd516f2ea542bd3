"""Which DP ranks wrote files, and under which numbers. As a rule all do, but three kinds of job are exceptions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.release import Release


@dataclass(frozen=True)
class SavingRanks:
    """The files that each model-parallel rank must have."""

    optimizer_files: int = 1  # one for each DP rank or, under MiCS, for each rank of the first shard group
    model_files: int = 1  # as many in stage 3, unless they were all written under one name. Else one
    sequence_ranks: int = 1  # above 1 if the mp_rank in a name is Ulysses's sequence rank

    def number_in_name(self, dp_rank: int, mp_rank: int) -> int:
        """What follows mp_rank_ in the names of a rank's files."""
        if self.sequence_ranks > 1:
            return dp_rank % self.sequence_ranks
        return mp_rank


def find(listing: Listing, first: dict[str, Any], mp: int, dp: int) -> SavingRanks:
    """Tells it from the names in the folder and from the `first` model file, which records `mp` and `dp`.

    An exception is made only on the save's own evidence, so that a file that has gone astray is still missed.
    """
    sequence_ranks = _sequence_ranks(listing, mp, dp)
    if listing.models:
        return SavingRanks(dp, 1, sequence_ranks)
    shard_size = _mics_shard_size(listing, first, dp) or dp
    if _share_one_name(listing, first):
        return SavingRanks(shard_size, 1, sequence_ranks)
    return SavingRanks(shard_size, shard_size, sequence_ranks)


def _sequence_ranks(listing: Listing, mp: int, dp: int) -> int:
    """Up to 0.19.4 Ulysses puts its rank in the place of the model-parallel one. Neighbours share a sequence."""
    numbers = [*listing.optimizers, *listing.stage3_models]
    largest = max((number for _, number in numbers), default=0)
    if mp > 1 or largest == 0:
        return 1
    for size in range(largest + 1, dp + 1):
        if dp % size == 0 and all(number == dp_rank % size for dp_rank, number in numbers):
            return size
    return 1


def _mics_shard_size(listing: Listing, first: dict[str, Any], dp: int) -> int | None:
    """MiCS cuts the model over this many ranks. Further groups of as many hold replicas, and write nothing."""
    config = run_state.config_of(first)
    if config:
        size = run_state.section(config, "zero_optimization").get("mics_shard_size")
    elif 0 < len(listing.optimizers) < dp:
        size = _partition_count(listing)
    else:
        return None
    if type(size) is int and size > 0 and dp % size == 0:
        return size
    return None


def _partition_count(listing: Listing) -> Any:
    saved = torch_read.load(listing.optimizers[min(listing.optimizers)])
    return saved["optimizer_state_dict"]["partition_count"]


def _share_one_name(listing: Listing, first: dict[str, Any]) -> bool:
    """Whether every rank wrote its model file under rank 0's name, as in some releases with load_universal on."""
    if any(dp_rank > 0 for dp_rank, _ in listing.stage3_models):
        return False
    saved_by = Release.recorded(first.get("ds_version"))
    if not saved_by.since(release.ONE_MODEL_FILE_NAME) or saved_by.since(release.OWN_MODEL_FILE_NAMES):
        return False
    if run_state.args_of(first).get("universal_checkpoint") is True:  # Megatron's flag for the same
        return True
    return run_state.section(run_state.config_of(first), "checkpoint").get("load_universal") is True
