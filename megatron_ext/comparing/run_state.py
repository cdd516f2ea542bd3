"""Compares what a run needs besides its tensors: counts, schedules, settings, generators and client state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megatron_ext.comparing.findings import Pair, side_by_side, side_name
from megatron_ext.containers.compare import differences
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.differences import Difference, DifferenceKind
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.engine.piecewise import same_checked_views
from megatron_ext.formats.comparable import Entries, RunState


class Run(NamedTuple):
    """One side's checkpoint, and its run state as its format gave it."""

    checkpoint: Checkpoint
    state: RunState


class _Rank(NamedTuple):
    stage: int
    tp_rank: int
    dp_rank: int


_FIRST_RANK = _Rank(0, 0, 0)


def _entry_differences(a: Entries, b: Entries, path: str = "") -> list[Difference]:
    entries = differences(dict(a), dict(b), same_checked_views, path)
    return [Difference(DifferenceKind.ENTRY, facts={"entry": entry}) for entry in entries]


def _objects_with_tensors(checkpoint: Checkpoint, holds_tensors: dict[str, bool]) -> Entries:
    return {name: value for name, value in checkpoint.outline.object_values.items() if holds_tensors[name]}


def module_object_differences(a: Checkpoint, b: Checkpoint) -> list[Difference]:
    """The differences between entries of the state_dicts that are not plain tensors, such as extra state."""
    if a.is_run == b.is_run:
        return _entry_differences(a.outline.object_values, b.outline.object_values)
    # An export drops those that hold no tensor.
    holds_tensors = {**a.outline.objects, **b.outline.objects}
    return _entry_differences(_objects_with_tensors(a, holds_tensors), _objects_with_tensors(b, holds_tensors))


def settings_differences(a: Run, b: Run) -> list[Difference]:
    """The differences between the settings that a trainer records in files of their own, if both sides have them."""
    if a.state.settings is None or b.state.settings is None:
        return []
    return _entry_differences(a.state.settings, b.state.settings, "args")


def _differing_entries(a: Run, b: Run, entries_a: Entries, entries_b: Entries, is_same_rank: bool) -> Iterator[str]:
    """Compares two ranks. What a rank keeps for itself counts only where it has the same place on both sides."""
    kept_a = dict(entries_a)
    kept_b = dict(entries_b)
    if not is_same_rank:
        for key in (*a.state.private_keys, *b.state.private_keys):
            kept_a.pop(key, None)
            kept_b.pop(key, None)
    for key in {*a.state.keys_by_dp_rank, *b.state.keys_by_dp_rank}:
        if isinstance(kept_a.get(key), list) and isinstance(kept_b.get(key), list):
            shared_ranks = min(len(kept_a[key]), len(kept_b[key]))
            kept_a[key] = kept_a[key][:shared_ranks]
            kept_b[key] = kept_b[key][:shared_ranks]
    return differences(kept_a, kept_b, same_checked_views)


def _dp_ranks(run: Run, stage: int, tp_rank: int) -> Sequence[Entries]:
    """Each DP rank's entries. The last stage and the last TP rank stand for any that the run does not have."""
    topology = run.checkpoint.topology
    return run.state.ranks[min(stage, topology.pp - 1), min(tp_rank, topology.tp - 1)]


def _first_rank(run: Run) -> Entries:
    if not run.state.ranks:
        return {}
    return run.state.ranks[0, 0][0]


def _differing_entries_by_rank(a: Run, b: Run) -> Iterator[tuple[_Rank, str]]:
    if not a.state.ranks or not b.state.ranks:
        for entry in _differing_entries(a, b, _first_rank(a), _first_rank(b), is_same_rank=True):
            yield _FIRST_RANK, entry
        return
    same_tp_and_pp = a.state.ranks.keys() == b.state.ranks.keys()
    for stage, tp_rank in sorted({*a.state.ranks, *b.state.ranks}):
        dp_ranks_a = _dp_ranks(a, stage, tp_rank)
        dp_ranks_b = _dp_ranks(b, stage, tp_rank)
        shared_dp_ranks = min(len(dp_ranks_a), len(dp_ranks_b))
        for dp_rank, (entries_a, entries_b) in enumerate(side_by_side(dp_ranks_a, dp_ranks_b)):
            rank = _Rank(stage, tp_rank, dp_rank)
            is_same_rank = rank == _FIRST_RANK or (same_tp_and_pp and dp_rank < shared_dp_ranks)
            for entry in _differing_entries(a, b, entries_a, entries_b, is_same_rank):
                yield rank, entry


def rank_differences(a: Run, b: Run) -> list[Difference]:
    """The differences between what the ranks saved. Each is given once, for the first rank that has it."""
    first_ranks: dict[str, _Rank] = {}
    for rank, entry in _differing_entries_by_rank(a, b):
        first_ranks.setdefault(entry, rank)
    result = []
    for entry, rank in first_ranks.items():
        kind = DifferenceKind.ENTRY if rank == _FIRST_RANK else DifferenceKind.RANK_ENTRY
        result.append(Difference(kind, facts={"entry": entry, **rank._asdict()}))
    return result


def _scaler_attributes(scale: LossScale | None) -> dict[str, Any]:
    if scale is None:
        return {"cur_scale": 1}
    return {"cur_scale": scale.value, **scale.history, "dynamic": scale.dynamic}


def _loss_scale_differences(a: LossScale | None, b: LossScale | None) -> list[Difference]:
    """Each optimizer class saves its own choice of the scaler's attributes, so only those of both count."""
    attributes_a = _scaler_attributes(a)
    attributes_b = _scaler_attributes(b)
    shared_a = {key: value for key, value in attributes_a.items() if key in attributes_b}
    shared_b = {key: attributes_b[key] for key in shared_a}
    return _entry_differences(shared_a, shared_b, "loss scale")


def _optimizer_entries(run: Run, name: str, group_settings: Settings) -> dict[str, Any]:
    """The numbers that the optimizer updates one parameter with."""
    entries = {key: value for key, value in group_settings.items() if key != "name"}
    for key, scalar in run.checkpoint.parameters[name].scalars.items():
        entries[key] = scalar.value
    entries["step"] = run.state.optimizer_steps.get(name)
    return entries


def _parameter_differences(a: Run, b: Run, pairs: list[Pair]) -> list[Difference]:
    """Each difference in a step or a group's settings once, with all the parameters that have it."""
    settings_by_name_a = a.checkpoint.settings_by_name()
    settings_by_name_b = b.checkpoint.settings_by_name()
    names_by_entry: dict[str, list[str]] = {}
    for name_a, name_b in pairs:
        settings_a = settings_by_name_a.get(name_a)
        settings_b = settings_by_name_b.get(name_b)
        if not settings_a or not settings_b:  # they count only where both sides saved them
            settings_a = {}
            settings_b = {}
        entries_a = _optimizer_entries(a, name_a, settings_a)
        entries_b = _optimizer_entries(b, name_b, settings_b)
        for key in set(a.state.optional_settings).intersection(entries_a.keys() ^ entries_b.keys()):
            entries_a.pop(key, None)
            entries_b.pop(key, None)
        for entry in differences(entries_a, entries_b, same_checked_views):
            names_by_entry.setdefault(entry, []).append(name_a)
    result = []
    for entry, names in names_by_entry.items():
        result.append(Difference(DifferenceKind.OPTIMIZER_ENTRY, names[0], facts={"entry": entry, "names": names}))
    return result


def optimizer_differences(a: Run, b: Run, pairs: list[Pair]) -> list[Difference]:
    """The differences in the loss scale, and in each parameter's step and group settings."""
    optimizer_a = a.checkpoint.optimizer
    optimizer_b = b.checkpoint.optimizer
    if optimizer_a is None and optimizer_b is None:
        return []
    if optimizer_a is None or optimizer_b is None:
        return [Difference(DifferenceKind.ONE_SIDED_OPTIMIZER, side=side_name(optimizer_a is not None))]
    in_loss_scale = _loss_scale_differences(optimizer_a.loss_scale, optimizer_b.loss_scale)
    in_uncut_state = _entry_differences(a.state.uncut_state, b.state.uncut_state, "optimizer")
    return in_loss_scale + _parameter_differences(a, b, pairs) + in_uncut_state
