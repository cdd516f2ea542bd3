"""The optimizer's groups of experts at another degree.

DeepSpeed takes each group's experts out into groups of their own, and starts another whenever a rank's experts would
pass max_group_size. The files do not record that size, but the source's groups bound it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf, prod
from typing import Any, NamedTuple

from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.formats.deepspeed import experts
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import rank_state

_DEFAULT_SIZE = 178_956_971
_ENGINES_OWN_GROUP = "dense-params"
_SCHEDULER_LISTS = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")  # torch keeps an item for each group in these

_Run = list[Group]  # neighbours that were one group until the size parted them


class _Sizes(NamedTuple):
    """The values of max_group_size that give the source's groups."""

    least: int
    most: float


def regrouped(checkpoint: DeepSpeedCheckpoint, tp: int, ep: int, stated_size: int | None = None) -> DeepSpeedCheckpoint:
    """The checkpoint with its experts in the groups that DeepSpeed makes at these degrees.

    `stated_size` is the target job's max_group_size, if the user gave it.
    """
    old = checkpoint.topology
    _check_stated_size(checkpoint, stated_size)
    is_unchanged = (tp, ep) == (old.tp, old.ep) and stated_size is None
    if not checkpoint.native.modules.has_experts or not checkpoint.groups or is_unchanged:
        return checkpoint

    new = replace(old, tp=tp, ep=ep)
    grouping = _Grouping(checkpoint)
    sizes = grouping.fitting_sizes()
    fewest_experts = min(Experts(checkpoint.parameters).counts.values(), default=inf)
    if sizes.least > sizes.most or fewest_experts < max(ep, old.ep):
        raise CheckpointError(
            f"Cannot tell how the trainer groups these experts at another degree. Keep TP={old.tp} and EP={old.ep}."
        )

    all_sizes_agree = grouping.at(new, sizes.least) == grouping.at(new, sizes.most)
    size: float
    if stated_size is not None:
        size = stated_size
    elif sizes.least <= _DEFAULT_SIZE <= sizes.most:
        size = _DEFAULT_SIZE
        if not all_sizes_agree and not _is_known_to_use_default(checkpoint):
            checkpoint = checkpoint.noting(Note.of("expert-group-size-assumed", size=size))
    elif sizes.most == inf:
        size = inf
        if not all_sizes_agree:
            checkpoint = checkpoint.noting(Note.of("expert-groups-taken-as-unlimited"))
    elif all_sizes_agree and not grouping.may_be_the_trainers_own():
        size = sizes.least
    else:
        raise CheckpointError(
            f"The save does not record where its job split the groups of experts: any max_group_size from "
            f"{sizes.least} to {sizes.most} fits them, and the groups at EP={ep} depend on how they were made. "
            f"Give the job's with --expert-group-size, or keep TP={old.tp} and EP={old.ep}."
        )
    groups = [_named_for(group, old.ep, ep) for group in grouping.at(new, size)]
    return replace(_with_schedule_for(checkpoint, groups), groups=[groups])


def _check_stated_size(checkpoint: DeepSpeedCheckpoint, size: int | None) -> None:
    if size is None:
        return
    if not checkpoint.native.modules.has_experts:
        raise CheckpointError("--expert-group-size is for a model with experts, and this one has none. Leave it out.")
    if size < 1:
        raise CheckpointError(f"--expert-group-size must be a whole number of 1 or more, not {size}.")


def _is_known_to_use_default(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Megatron does, and so does the engine where it makes the groups itself."""
    names = [(group.settings or {}).get("name") for group in checkpoint.groups[0]]
    return checkpoint.native.model is not None or _ENGINES_OWN_GROUP in names


def _named_for(group: Group, old_ep: int, ep: int) -> Group:
    if group.settings and group.settings.get("name") == experts.group_name(old_ep):
        return replace(group, settings={**group.settings, "name": experts.group_name(ep)})
    return group


def _inherited(settings: Settings | None) -> Settings:
    """The settings that a group of experts has in common with the group that it was taken from."""
    return {key: value for key, value in (settings or {}).items() if key not in ("name", "moe")}


class _Grouping:
    """The source's groups, and those that the same trainer makes at other degrees. An MoE has one pipeline stage."""

    def __init__(self, checkpoint: DeepSpeedCheckpoint) -> None:
        self._parameters = checkpoint.parameters
        self._topology = checkpoint.topology
        self._groups = checkpoint.groups[0]
        self._experts = Experts(checkpoint.parameters)
        self._stacks = set(checkpoint.native.modules.stacks)
        self._position = {name: index for index, name in enumerate(checkpoint.parameters)}
        self._runs: list[_Run] = []
        for group in self._groups:
            if self._runs and self._were_one_group(self._runs[-1][-1], group):
                self._runs[-1].append(group)
            else:
                self._runs.append([group])

    def fitting_sizes(self) -> _Sizes:
        """A group of several tensors is within the size, and the next group's first tensor would have passed it."""
        least = 1
        most = inf
        for run in filter(self._is_of_experts, self._runs):
            numels_by_group = [self._held_numels(group.names, self._topology) for group in run]
            for numels in numels_by_group:
                if len(numels) > 1:
                    least = max(least, sum(numels))
            for numels, following in pairwise(numels_by_group):
                most = min(most, sum(numels) + following[0] - 1)
        return _Sizes(least, most)

    def may_be_the_trainers_own(self) -> bool:
        """Whether parted experts could stem from separate groups with equal settings, such as one for each layer."""
        expert_runs = list(filter(self._is_of_experts, self._runs))
        for run in expert_runs:
            alike = [other for other in expert_runs if other[0].settings == run[0].settings]
            if len(run) > 1 and self._dense_groups_like(run[0]) > len(alike):
                return True
        return False

    def at(self, topology: Topology, size: float) -> list[Group]:
        """All groups, with those of experts joined and then cut anew."""
        groups = []
        for run in self._runs:
            if self._is_of_experts(run):
                groups += self._cut(run, topology, size)
            else:
                groups += run
        return groups

    def _is_of_experts(self, run: _Run) -> bool:
        group = run[0]
        if not group.settings or not group.settings.get("moe") or not group.names:
            return False
        return all(experts.is_expert(name) or name in self._stacks for name in group.names)

    def _were_one_group(self, first: Group, second: Group) -> bool:
        """Whether only the size parted two neighbours: then the second goes on where the first ends."""
        if not self._is_of_experts([first]) or not self._is_of_experts([second]) or first.settings != second.settings:
            return False
        first_names = self._held(first.names, self._topology)
        second_names = self._held(second.names, self._topology)
        if not first_names or not second_names or self._position[first_names[-1]] > self._position[second_names[0]]:
            return False
        # With one expert on a rank, matrices that the trainer keeps apart from vectors may be in order too.
        differ_in_kind = self._are_matrices(first).isdisjoint(self._are_matrices(second))
        return not (differ_in_kind and self._dense_groups_like(first) > 1)

    def _are_matrices(self, group: Group) -> set[bool]:
        return {self._parameters[name].ndim > 1 for name in group.names}

    def _dense_groups_like(self, expert_group: Group) -> int:
        """How many of the other groups it could have been taken from."""
        dense_groups = [group for group in self._groups if not self._is_of_experts([group])]
        return sum(_inherited(group.settings) == _inherited(expert_group.settings) for group in dense_groups)

    def _held(self, names: Sequence[str], topology: Topology) -> list[str]:
        return self._experts.held(names, topology.ep, 0)

    def _held_numels(self, names: Sequence[str], topology: Topology) -> list[int]:
        """The size of each of these tensors that the first EP rank holds."""
        numels = []
        for name in self._held(names, topology):
            numel = prod(self._parameters[name].placement.shard_shape(0, topology.tp))
            if name in self._stacks:
                numel //= topology.ep
            numels.append(numel)
        return numels

    def _cut(self, run: _Run, topology: Topology, size: float) -> list[Group]:
        """Cuts by what the first EP rank holds. Every other rank's experts go where their counterparts there do."""
        names = [name for group in run for name in group.names]
        if not self._stacks:
            names.sort(key=self._position.__getitem__)

        index_by_name = {}
        index = 0
        group_numel = 0
        for name, numel in zip(self._held(names, topology), self._held_numels(names, topology)):
            if group_numel and group_numel + numel > size:
                index += 1
                group_numel = 0
            group_numel += numel
            for ep_rank in range(topology.ep):
                index_by_name[self._experts.overall(name, topology.ep, ep_rank)] = index

        names_by_index: list[list[str]] = [[] for _ in range(index + 1)]
        for name in names:
            if name not in index_by_name:
                raise CheckpointError(
                    f"At EP={topology.ep}, only some ranks would have their counterpart of {name} in its group, and "
                    f"DeepSpeed saves one layout for all. Keep EP={self._topology.ep}."
                )
            names_by_index[index_by_name[name]].append(name)
        return [replace(run[0], names=tuple(cut_names)) for cut_names in names_by_index]


def _with_schedule_for(checkpoint: DeepSpeedCheckpoint, groups: Sequence[Group]) -> DeepSpeedCheckpoint:
    """With a torch scheduler's rates listed for the new groups. Each takes those of the group that it comes from."""
    old_groups = checkpoint.groups[0]
    old_index = {name: index for index, group in enumerate(old_groups) for name in group.names}
    origins = []
    for group in groups:
        origins.append(old_index[group.names[0]] if group.names else old_groups.index(group))

    def relisted(schedule: Any) -> Any:
        if not isinstance(schedule, dict):
            return schedule
        changed = dict(schedule)
        for key in _SCHEDULER_LISTS:
            items = schedule.get(key)
            if isinstance(items, list) and len(items) == len(old_groups):
                changed[key] = [items[origin] for origin in origins]
        if isinstance(schedule.get("_schedulers"), list):  # SequentialLR and ChainedScheduler
            changed["_schedulers"] = [relisted(inner) for inner in schedule["_schedulers"]]
        return changed

    def with_relisted(state: rank_state.ModelFile) -> rank_state.ModelFile:
        if not state.get("lr_scheduler"):
            return state
        return {**state, "lr_scheduler": relisted(state["lr_scheduler"])}

    if origins == list(range(len(old_groups))):
        return checkpoint
    return rank_state.changed_alike(checkpoint, with_relisted)
