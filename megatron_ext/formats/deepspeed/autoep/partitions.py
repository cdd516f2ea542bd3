"""Stage 3 cuts a sub-group of experts over the ranks that hold them, and records that in every optimizer file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ext.core.errors import DamagedError
from megatron_ext.formats.deepspeed import experts

KEY = "ds_zero_partition_groups"
_DENSE = "replicated"
_EXPERT = "autoep_expert"


def ep_by_sub_group(states: Mapping[str, dict[str, Any]], sub_group_count: int, data_first: bool) -> list[int]:
    """Among how many EP ranks each sub-group is shared out. `states` has every DP rank's, by its file's name."""
    first_label, first_state = next(iter(states.items()))
    if KEY not in first_state:
        return [1] * sub_group_count
    dp = len(states)
    degrees = [dp // max(1, len(record["partition_ranks"])) for record in first_state[KEY]]
    if len(degrees) != sub_group_count or not all(degrees):
        raise DamagedError(f"{first_label} records other sub-groups than it holds. Restore one whole save.")

    for dp_rank, (label, state) in enumerate(states.items()):
        saved = [(record["partition_ranks"], record["partition_rank"]) for record in state.get(KEY, ())]
        holders = [_holders_with(dp_rank, dp, ep, data_first) for ep in degrees]
        if saved != [(ranks, ranks.index(dp_rank)) for ranks in holders]:
            raise DamagedError(
                f"{label} records other partitions of the experts than the config gives DP rank {dp_rank}. "
                "Restore the files under their own names, from one save."
            )
    return degrees


def records(hold_experts: Sequence[bool], dp_rank: int, dp: int, ep: int, data_first: bool) -> list[dict[str, Any]]:
    """What one DP rank saves under KEY. The loader wants exactly what it would save itself."""
    saved = []
    for sub_group, holds_experts in enumerate(hold_experts):
        holders = _holders_with(dp_rank, dp, ep if holds_experts else 1, data_first)
        record = {
            "sub_group": sub_group,
            "partition_count": len(holders),
            "partition_rank": holders.index(dp_rank),
            "partition_ranks": holders,
            "families": [_EXPERT if holds_experts else _DENSE],
            "group_names": [experts.group_name(ep) if holds_experts else _DENSE],
        }
        saved.append(record)
    return saved


def _holders_with(dp_rank: int, dp: int, ep: int, data_first: bool) -> list[int]:
    """The DP ranks that hold the same experts as this one."""
    ep_rank = experts.ep_rank_of(dp_rank, dp, ep, data_first)
    return list(experts.holders(dp, ep, ep_rank, data_first))
