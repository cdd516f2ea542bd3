"""Reads an optimizer that is partitioned over the DP ranks: ZeRO stages 1 to 3, and BF16_Optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megatron_ext.containers.compare import differences
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.core.parameter import MASTER, Scalar
from megatron_ext.engine.piecewise import same_views
from megatron_ext.formats.deepspeed import experts, swapped_files
from megatron_ext.formats.deepspeed.autoep import partitions
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.formats.deepspeed.zero.saved_optimizer import (
    BASE,
    INNER,
    INTERVALS,
    PIECES,
    Buffer,
    Entry,
    SavedOptimizer,
    add_piece,
    entries_by_group,
    master_view,
    optimizer_without_buffers,
    settings_of,
)

# These are the same on all ranks of one save. Other numbers in a group may be a rank's own estimates.
_COMMON_SETTINGS = ("lr", "initial_lr", "weight_decay", "eps", "momentum")
# Prodigy and D-Adaptation add these up over the rank's partition, unless fsdp_in_use has them do so over all ranks.
_PARTITION_SUMS = ("d_numerator", "numerator_weighted", "gsq_weighted", "running_d_numerator")


class _RankState(NamedTuple):
    """What one DP rank saved of the optimizer."""

    label: str  # its file
    state: dict[str, Any]
    settings: list[Settings | None]  # by group
    entries: list[list[Entry]]  # by group and position


def from_states(states: Mapping[str, dict[str, Any]], data_first: bool = False) -> SavedOptimizer:
    """One model-parallel rank's optimizer, from the state that each of its DP ranks saved, by the file's name.

    `data_first` is the config's use_data_before_expert_parallelism.
    """
    ranks = [_rank_state(label, state) for label, state in states.items()]
    first = ranks[0]
    saved = optimizer_without_buffers(_form(first.state), first.state, first.settings)
    _check_one_save(saved, ranks)
    saved.losses += _differing_extras(saved, ranks)
    if keys := _settings_of_own_partition(ranks):
        saved.losses_if_cut.append(Loss(LossName.RANK_STATE, Note.of("settings-of-own-partition", keys=keys)))
    if isinstance(_torch_state(first.state), dict):
        saved.torch_states = [_torch_state(rank.state) for rank in ranks]
    if saved.form == Form.ZERO3:
        _add_sub_groups(saved, ranks, data_first)
    else:
        _add_flat_groups(saved, ranks, data_first)
    return saved


def _torch_state(state: dict[str, Any]) -> Any:
    return state[BASE] if BASE in state else state[INNER]


def _rank_state(label: str, state: dict[str, Any]) -> _RankState:
    torch_state = _torch_state(state)
    if isinstance(torch_state, dict):
        return _RankState(label, state, settings_of(torch_state["param_groups"]), entries_by_group(torch_state))
    # The elastic form has no settings, and for each group one entry or, in the original stage 1, a list of them.
    entries = [group if isinstance(group, list) else [group] for group in torch_state]
    return _RankState(label, state, [None] * len(entries), entries)


def _form(state: dict[str, Any]) -> Form:
    if "fp32_flat_groups" in state:
        return Form.ZERO3
    if "loss_scaler" in state:
        return Form.ZERO
    return Form.BF16


def _differ(value: Any, other: Any) -> bool:
    return any(differences(value, other, same_views))


def _as_data(scale: LossScale | None) -> dict[str, Any] | None:
    return vars(scale) if scale else None


def _may_be_estimate(key: str, value: Any) -> bool:
    number = value.value if isinstance(value, Scalar) else value
    return isinstance(number, float) and key != "step" and key not in _COMMON_SETTINGS


def _without_estimates(groups: list[Settings | None]) -> list[Settings]:
    stripped = []
    for settings in groups:
        stripped.append({key: value for key, value in (settings or {}).items() if not _may_be_estimate(key, value)})
    return stripped


def _settings_of_own_partition(ranks: Sequence[_RankState]) -> list[str]:
    """The settings that each rank works out from its own partition, as Prodigy does its step size."""
    keys = []
    for group, settings in enumerate(ranks[0].settings):
        for key, value in (settings or {}).items():
            others = [rank.settings[group] or {} for rank in ranks[1:]]
            differs = any(_differ(value, other.get(key)) for other in others)
            if differs or _is_partition_sum(key, settings or {}):
                keys.append(key)
    return list(dict.fromkeys(keys))


def _is_partition_sum(key: str, settings: Settings) -> bool:
    return key in _PARTITION_SUMS and bool(settings[key]) and not settings.get("fsdp_in_use")


def _check_one_save(saved: SavedOptimizer, ranks: Sequence[_RankState]) -> None:
    first = ranks[0]
    expected = [_without_estimates(first.settings), _as_data(saved.scale)]
    for rank in ranks[1:]:
        actual = [_without_estimates(rank.settings), _as_data(loss_scale.read(rank.state))]
        if rank.state["partition_count"] != first.state["partition_count"] or _differ(expected, actual):
            raise DamagedError(
                f"{rank.label} and {first.label} are from different steps or saves. Restore one whole save."
            )


def _differing_extras(saved: SavedOptimizer, ranks: Sequence[_RankState]) -> list[Loss]:
    """Keys that we do not know are taken from the first rank, so what the others have under them is lost."""
    losses = []
    for key, value in saved.extras.items():
        if key == "overflow":
            continue
        if any(_differ(value, rank.state.get(key)) for rank in ranks[1:]):
            losses.append(Loss(LossName.RANK_STATE, Note.of("optimizer-key-differs-by-rank", key=key)))
    return losses


def _add_sub_groups(saved: SavedOptimizer, ranks: Sequence[_RankState], data_first: bool) -> None:
    """Stage 3 has a buffer for each sub-group, with an equal piece on every rank. Experts have one for each EP rank."""
    groups = [group for group, entries in enumerate(ranks[0].entries) for _ in entries]
    degrees = partitions.ep_by_sub_group({rank.label: rank.state for rank in ranks}, len(groups), data_first)
    sub_groups = []
    for group, ep in zip(groups, degrees):
        sub_groups.append([Buffer(group, ep=ep, ep_rank=ep_rank) for ep_rank in range(ep)])
        saved.buffers += sub_groups[-1]
    partition_count = ranks[0].state["partition_count"]  # below DP under MiCS, whose other ranks are replicas
    for dp_rank, rank in enumerate(ranks[:partition_count]):
        own = [buffers[experts.ep_rank_of(dp_rank, len(ranks), len(buffers), data_first)] for buffers in sub_groups]
        _add_rank_to_sub_groups(saved, rank, own)
    if not saved.buffers:
        return

    largest = max(saved.buffers, key=lambda buffer: buffer.numel)
    labels = [ranks[dp_rank].label for dp_rank in experts.holders(len(ranks), largest.ep, largest.ep_rank, data_first)]
    for pieces in saved.usable_views(largest).values():
        swapped_files.check_partitions_differ(pieces, labels)

    # A step that lives in the group advances once for each sub-group.
    for settings in saved.settings:
        if settings and type(settings.get("step")) is int and settings["step"] % len(sub_groups) == 0:
            settings["step"] //= len(sub_groups)


def _add_rank_to_sub_groups(saved: SavedOptimizer, rank: _RankState, buffers: Sequence[Buffer]) -> None:
    entries = [entry for group in rank.entries for entry in group]
    masters = rank.state["fp32_flat_groups"]
    if not len(entries) == len(masters) == len(buffers):
        raise DamagedError(f"{rank.label} has other sub-groups than the other ranks. Restore one whole save.")
    for buffer, saved_master, entry in zip(buffers, masters, entries):
        master = master_view(saved_master, rank.label)
        add_piece(saved, buffer, master, entry, rank.label)
        if master.numel != buffer.views[MASTER][0].numel:
            raise DamagedError(f"{rank.label} has partitions of another size than the other ranks'. Restore it.")


def _add_flat_groups(saved: SavedOptimizer, ranks: Sequence[_RankState], data_first: bool) -> None:
    """Stages 1 and 2 have a buffer for each group. A group of experts has one for each EP rank."""
    dp = len(ranks)
    for group in range(len(saved.settings)):
        partition_count = _partition_count(ranks[0], group, dp)
        ep = dp // partition_count
        for ep_rank in range(ep):
            # A group is padded to a multiple of twice its ranks.
            buffer = Buffer(group, ep=ep, ep_rank=ep_rank, padding_limit=2 * partition_count)
            holders = [ranks[dp_rank] for dp_rank in experts.holders(dp, ep, ep_rank, data_first)]
            _add_partitions(saved, buffer, holders)
            if INTERVALS not in ranks[0].state:
                _check_partition_sizes(buffer, holders)
            elif saved.settings[group] is not None:
                buffer.padding_limit = buffer.numel + 1  # the original stage 1 trims nothing in its rigid form
            _add_group_records(buffer, ranks[0].state, holders)
            saved.buffers.append(buffer)


def _partition_count(first: _RankState, group: int, dp: int) -> int:
    """Over how many ranks a group is cut. Before 0.5.0 there is one count for all groups."""
    count = first.state["partition_count"]
    if isinstance(count, list):
        count = count[group]
    if type(count) is not int or count < 1 or dp % count:
        raise DamagedError(f"{first.label} is one of {count} partitions, which does not fit DP={dp}.")
    return count


def _add_partitions(saved: SavedOptimizer, buffer: Buffer, holders: Sequence[_RankState]) -> None:
    """The original stage 1 gives each rank several intervals of a group. They lie by interval, then by rank."""
    masters_by_rank = [_masters_by_interval(rank.state, buffer.group) for rank in holders]
    for interval in range(len(masters_by_rank[0])):
        for rank, masters in zip(holders, masters_by_rank):
            master = master_view(masters[interval], rank.label)
            add_piece(saved, buffer, master, rank.entries[buffer.group][interval], rank.label)


def _masters_by_interval(state: dict[str, Any], group: int) -> Any:
    if INTERVALS in state:
        return state[INTERVALS][group]
    return [state[PIECES][group]]


def _check_partition_sizes(buffer: Buffer, holders: Sequence[_RankState]) -> None:
    """Only padding may be trimmed, or the pieces would not join."""
    sizes = [view.numel for view in buffer.views[MASTER]]
    trimmed = max(sizes) * len(sizes) - sum(sizes)
    if trimmed >= buffer.padding_limit:
        usual_size = max(sizes, key=sizes.count)
        odd_file = next(rank.label for rank, size in zip(holders, sizes) if size != usual_size)
        raise DamagedError(f"{odd_file} has a partition of another size than the other ranks'. Restore one whole save.")


def _add_group_records(buffer: Buffer, first_state: dict[str, Any], holders: Sequence[_RankState]) -> None:
    """What only some releases save for a group: its alignment, its parameters' names and a copy of its step."""
    if "param_alignment_paddings" in first_state:
        buffer.gaps = first_state["param_alignment_paddings"][buffer.group]

    mapped_names: list[str] = []
    for rank in holders:
        if mappings := rank.state.get("param_slice_mappings"):
            mapped_names += mappings[buffer.group]
    buffer.mapped_names = list(dict.fromkeys(mapped_names))

    if step := first_state.get("base_optimizer_state_step"):  # the elastic form's copy of a step kept in the group
        buffer.scalars.setdefault("step", Scalar(step))
