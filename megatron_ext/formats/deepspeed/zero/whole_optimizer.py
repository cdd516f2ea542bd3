"""What holds for the optimizer as a whole, from what each rank saved of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import distinct
from megatron_ext.core.optimizer import OptimizerState
from megatron_ext.formats.deepspeed.layout import ZeroLayout
from megatron_ext.formats.deepspeed.ranks import FIRST_RANK, ModelRank, Ranks
from megatron_ext.formats.deepspeed.zero.matching.all_ranks import masters_moved
from megatron_ext.formats.deepspeed.zero.matching.clues import Match
from megatron_ext.formats.deepspeed.zero.optimizer_files import SavedByRank
from megatron_ext.formats.deepspeed.zero.saved_optimizer import SavedOptimizer


def _every_optimizer(saved: SavedByRank) -> list[SavedOptimizer]:
    return [optimizer for by_ep_rank in saved.values() for optimizer in by_ep_rank]


def layout(saved: SavedByRank) -> ZeroLayout:
    """The form of the saved state, as far as it shows without the groups."""
    first = saved[FIRST_RANK][0]
    optimizers = _every_optimizer(saved)
    return ZeroLayout(
        first.form,
        first.extras,
        counts_on_last=any(optimizer.counts_on_last for optimizer in optimizers),
        nested_entries=any(optimizer.nested_entries for optimizer in optimizers),
        offloaded=any(optimizer.offloaded for optimizer in optimizers),
    )


def as_saved(saved: SavedByRank, ranks: Ranks) -> dict[int, list[dict[str, Any]]]:
    """`ZeroLayout.as_saved`. Empty for state that can be cut anew without any change."""
    if not any(optimizer.changes_if_cut for optimizer in _every_optimizer(saved)):
        return {}
    torch_states = {}
    for rank, by_ep_rank in saved.items():
        torch_states[ranks.mp_rank(rank)] = [state for optimizer in by_ep_rank for state in optimizer.torch_states]
    return torch_states


def state(saved: SavedByRank, matches: Mapping[ModelRank, Match]) -> OptimizerState:
    """The loss scale, and all that stands in the way of carrying the state over."""
    first = saved[FIRST_RANK][0]
    obstacles = []
    losses = []
    losses_if_cut = []
    for optimizer in _every_optimizer(saved):
        if optimizer.obstacle:
            obstacles.append(optimizer.obstacle)
        losses += optimizer.losses
        losses_if_cut += optimizer.losses_if_cut
        losses_if_cut += [Loss(LossName.OPTIMIZER_STATE, why) for why in optimizer.uncut_groups.values()]

    assumed_orders = [match.assumed_order for match in matches.values() if match.assumed_order]
    return OptimizerState(
        first.scale,
        weights_follow_masters=not masters_moved(first),
        obstacle=obstacles[0] if obstacles else None,
        incomplete=any(optimizer.uncut_groups or optimizer.obstacle for optimizer in _every_optimizer(saved)),
        losses=tuple(losses),
        losses_if_cut=tuple(distinct(losses_if_cut)),
        assumed_order=assumed_orders[0] if assumed_orders else None,
    )
