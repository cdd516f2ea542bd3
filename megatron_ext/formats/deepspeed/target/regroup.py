"""The optimizer's groups after parameters have moved between pipeline stages.

The files do not say how the trainer makes its groups. So each known way is tried on the source, and the one that gives
exactly the source's groups makes the target's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

Scheme = Callable[[Sequence[str]], list[Group]]  # makes a pipeline stage's groups of the names of its tensors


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
            self._sorted_by_name,
        ]

    def _by_settings(self, names: Sequence[str]) -> list[Group]:
        members: list[list[str]] = [[] for _ in self._distinct_settings]
        for name in self._in_optimizer(names):
            members[self._distinct_settings.index(self._settings_by_name[name])].append(name)
        return self._as_groups(members)

    def _sorted_by_name(self, names: Sequence[str]) -> list[Group]:
        return self._by_settings(sorted(names))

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
