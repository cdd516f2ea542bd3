"""The optimizer's groups after parameters have moved between stages or EP ranks.

The files do not say how the trainer makes its groups. So each known way is tried on the source, and the one that gives
exactly the source's groups makes the target's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

Scheme = Callable[[Sequence[str]], list[Group]]  # makes a pipeline stage's groups of the names of its tensors
_EXPERT_GROUP_NUMEL = 178_956_971  # DeepSpeed starts another group of experts past this size


class _Schemes:
    """The ways in which trainers are known to group a stage's parameters."""

    def __init__(self, checkpoint: DeepSpeedCheckpoint) -> None:
        self._parameters = checkpoint.parameters
        self._settings_by_name = checkpoint.settings_by_name()
        # In the order of the stage that has the most groups.
        self._distinct_settings: list[Settings | None] = []
        for groups in sorted(checkpoint.groups, key=len, reverse=True):
            for group in groups:
                if group.settings not in self._distinct_settings:
                    self._distinct_settings.append(group.settings)

    def all(self) -> list[Scheme]:
        # BLOOM's own trainer counts frozen matrices too, and DeepSpeed takes them out of the groups afterwards.
        # A changed one may leave them out first.
        return [
            self._by_settings,
            self._matrices_and_vectors,
            partial(self._halved_matrices, counted_kinds=(Kind.TRAINABLE, Kind.FROZEN, Kind.UNTRAINED)),
            partial(self._halved_matrices, counted_kinds=(Kind.TRAINABLE,)),
        ]

    def _by_settings(self, names: Sequence[str]) -> list[Group]:
        members: list[list[str]] = [[] for _ in self._distinct_settings]
        for name in self._in_optimizer(names):
            members[self._distinct_settings.index(self._settings_by_name[name])].append(name)
        return self._as_groups(members)

    def _matrices_and_vectors(self, names: Sequence[str]) -> list[Group]:
        names = self._in_optimizer(names)
        return self._as_groups([self._matrices(names), self._vectors(names)])

    def _halved_matrices(self, names: Sequence[str], counted_kinds: tuple[Kind, ...]) -> list[Group]:
        """BLOOM's, which cuts the matrices in two by count."""
        names = [
            name for name in names if name in self._settings_by_name or self._parameters[name].kind in counted_kinds
        ]
        matrices = self._matrices(names)
        half = len(matrices) // 2
        return self._as_groups([matrices[:half], matrices[half:], self._vectors(names)])

    def _in_optimizer(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._settings_by_name]

    def _matrices(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._parameters[name].ndim >= 2]

    def _vectors(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._parameters[name].ndim < 2]

    def _as_groups(self, members: list[list[str]]) -> list[Group]:
        """Each has the settings of its first parameter. Empty ones are left out."""
        groups = []
        for names in members:
            if trained := self._in_optimizer(names):
                groups.append(Group(self._settings_by_name[trained[0]], tuple(trained)))
        return groups


def scheme(checkpoint: DeepSpeedCheckpoint) -> Scheme | None:
    """The way of grouping that gives exactly the source's groups on each of its stages."""
    stages = checkpoint.native.stages
    if len(stages) != len(checkpoint.groups):
        return None
    saved = []
    for groups in checkpoint.groups:
        saved.append([group for group in groups if group.names])
    for candidate in _Schemes(checkpoint).all():
        if [candidate(names) for names in stages] == saved:
            return candidate
    return None


def for_stages(checkpoint: DeepSpeedCheckpoint, stages: list[list[str]]) -> list[list[Group]]:
    """The groups of pipeline stages that hold these tensors."""
    if not checkpoint.groups or stages == checkpoint.native.stages:
        return checkpoint.groups
    make_groups = scheme(checkpoint)
    if make_groups is None:
        raise CheckpointError(
            "Cannot change the pipeline: the optimizer's groups follow no known scheme, so those of the new stages "
            f"cannot be told. Keep PP={checkpoint.topology.pp}, or use to-universal."
        )
    return [make_groups(names) for names in stages]


def for_experts(checkpoint: DeepSpeedCheckpoint, tp: int, ep: int) -> DeepSpeedCheckpoint:
    """The checkpoint with its experts in the groups that DeepSpeed-MoE makes at these degrees."""
    old = checkpoint.topology
    if not checkpoint.native.modules.experts or not checkpoint.groups or (tp, ep) == (old.tp, old.ep):
        return checkpoint
    limit_numel = _expert_group_limit(checkpoint)
    fewest_experts = min(Experts(checkpoint.parameters).counts.values(), default=0)
    if limit_numel is None or fewest_experts < max(ep, old.ep):
        raise CheckpointError(
            f"Cannot tell how the trainer groups these experts at another degree. Keep TP={old.tp} and EP={old.ep}."
        )
    groups = []
    for group in _groups_at(checkpoint, tp, ep, limit_numel):
        if group.settings and group.settings.get("name") == f"ep_size_{old.ep}":
            group = replace(group, settings={**group.settings, "name": f"ep_size_{ep}"})
        groups.append(group)
    return replace(checkpoint, groups=[groups])


def _expert_group_limit(checkpoint: DeepSpeedCheckpoint) -> float | None:
    """The size limit that gives the source's groups: DeepSpeed's own, or infinity. None if neither does."""
    topology = checkpoint.topology
    for limit_numel in (_EXPERT_GROUP_NUMEL, inf):
        if _groups_at(checkpoint, topology.tp, topology.ep, limit_numel) == checkpoint.groups[0]:
            return limit_numel
    return None


def _groups_at(checkpoint: DeepSpeedCheckpoint, tp: int, ep: int, limit_numel: float) -> list[Group]:
    """The source's groups, with those of experts joined and then cut anew. An MoE has only one pipeline stage."""
    groups = []
    for group in _with_expert_groups_joined(checkpoint):
        if _is_moe(group) and all(is_expert(name) for name in group.names):
            groups.extend(_cut_by_size(checkpoint, group, tp, ep, limit_numel))
        else:
            groups.append(group)
    return groups


def _is_moe(group: Group) -> bool:
    return bool(group.settings and group.settings.get("moe"))


def _with_expert_groups_joined(checkpoint: DeepSpeedCheckpoint) -> list[Group]:
    joined: list[Group] = []
    for group in checkpoint.groups[0]:
        if joined and _were_one_group(checkpoint, joined[-1], group):
            joined[-1] = replace(group, names=joined[-1].names + group.names)
        else:
            joined.append(group)
    return joined


def _were_one_group(checkpoint: DeepSpeedCheckpoint, first: Group, second: Group) -> bool:
    """Whether only the size limit parted two neighbours. Matrices and vectors stay apart under equal settings."""
    if not _is_moe(second) or first.settings != second.settings:
        return False
    are_matrices = {checkpoint.parameters[name].ndim > 1 for name in first.names + second.names}
    return len(are_matrices) == 1


def _cut_by_size(checkpoint: DeepSpeedCheckpoint, group: Group, tp: int, ep: int, limit_numel: float) -> list[Group]:
    """Cuts by what the first EP rank holds. Every other rank's experts go where their counterparts there do."""
    experts = Experts(checkpoint.parameters)
    members = set(group.names)
    names = [name for name in checkpoint.parameters if name in members]

    index_by_name = {}
    index = 0
    group_numel = 0
    for name in experts.held(names, ep, 0):
        numel = prod(checkpoint.parameters[name].placement.shard_shape(0, tp))
        if group_numel and group_numel + numel > limit_numel:
            index += 1
            group_numel = 0
        group_numel += numel
        for ep_rank in range(ep):
            index_by_name[experts.overall(name, ep, ep_rank)] = index

    names_by_index: list[list[str]] = [[] for _ in range(index + 1)]
    for name in names:
        names_by_index[index_by_name[name]].append(name)
    return [replace(group, names=tuple(cut_names)) for cut_names in names_by_index]
