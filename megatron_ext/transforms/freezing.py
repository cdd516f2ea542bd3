"""Takes parameters out of training, or puts them back."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas, cast_value
from megatron_ext.transforms import edits


def _buffers_among(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    return [name for name in names if checkpoint.parameters[name].kind == Kind.BUFFER]


def _as_frozen(parameter: Parameter) -> Parameter:
    # From the master, which is then held against the saved weight as it is read.
    weight = cast_value(parameter.value(parameter.best), parameter.dtype())
    return replace(parameter, kind=Kind.FROZEN, states={WEIGHT: Replicas.of(weight)}, scalars={}, needs_gradient=False)


def _frozen_leave_their_groups(checkpoint: Checkpoint) -> bool:
    """Whether it is a plain torch optimizer that the job gave only its trainable parameters.

    Such an optimizer numbers frozen parameters too, if it was given them. For any other, writers skip them.
    """
    if checkpoint.optimizer is None or checkpoint.optimizer.has_masters:
        return False
    for group in chain.from_iterable(checkpoint.groups):
        if any(checkpoint.parameters[name].kind != Kind.TRAINABLE for name in group.names):
            return False
    return True


def _without(group: Group, names: Collection[str]) -> Group:
    return replace(group, names=tuple(name for name in group.names if name not in names))


def frozen(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """With these parameters frozen. Their masters and moments go, as they would never have existed."""
    if buffers := _buffers_among(checkpoint, names):
        raise CheckpointError(f"{some(buffers)} is a buffer, which cannot be frozen. Narrow the pattern.")

    parameters = dict(checkpoint.parameters)
    for name in names:
        parameters[name] = _as_frozen(parameters[name])

    groups = checkpoint.groups
    if _frozen_leave_their_groups(checkpoint):
        groups = []
        names = set(names)
        for stage in checkpoint.groups:
            groups.append([_without(group, names) for group in stage])
    return replace(checkpoint, parameters=parameters, groups=groups)


def _check_trainable(checkpoint: Checkpoint, names: Collection[str]) -> None:
    if not checkpoint.optimizer or not checkpoint.groups:
        raise CheckpointError("There is no optimizer state for unfrozen parameters to join. Leave --unfreeze out.")
    if buffers := _buffers_among(checkpoint, names):
        raise CheckpointError(f"{some(buffers)} is a buffer, which cannot be trained. Narrow the pattern.")
    quantised = [name for name in names if not checkpoint.parameters[name].holds_numbers]
    if quantised:
        raise CheckpointError(f"{some(quantised)} is quantised, and cannot be trained. Narrow the pattern.")


def _stages_holding(checkpoint: Checkpoint, name: str) -> list[int]:
    if len(checkpoint.groups) == 1:
        return [0]
    stages: list[int] = checkpoint.native.stages_holding(name)
    if not stages:
        raise CheckpointError(f"The files do not tell which pipeline stage holds {name}. Reshape to PP=1 first.")
    return stages


class _GrowingGroup:
    """An optimizer group that parameters join, each in its place in the model's order."""

    def __init__(self, checkpoint: Checkpoint, group: Group, model_position: Mapping[str, int]) -> None:
        self._group = group
        self._model_position = model_position
        self._members = list(group.names)
        self._positions = sorted(model_position[name] for name in group.names)
        self.listed = set(group.names)  # before any joined
        self.members_are_matrices = {checkpoint.parameters[name].ndim > 1 for name in group.names}
        self.peer = _trained_peer(checkpoint, group)

    def add(self, name: str) -> None:
        position = self._model_position[name]
        earlier_members = bisect_left(self._positions, position)
        if name not in self.listed:
            self._positions.insert(earlier_members, position)
        elif self._members[earlier_members] == name:
            return
        else:
            self._members.remove(name)
        self._members.insert(earlier_members, name)

    def finished(self) -> Group:
        return replace(self._group, names=tuple(self._members))


def _likely_groups(checkpoint: Checkpoint, name: str, groups: Sequence[_GrowingGroup]) -> list[int]:
    """The groups that a parameter may belong to. Those that list it already come before any guess."""
    candidates = [index for index, group in enumerate(groups) if name in group.listed]
    if not candidates:
        candidates = list(range(len(groups)))
    if len(candidates) == 1:
        return candidates
    # Trainers keep matrices apart from biases and norms, which get no weight decay.
    is_matrix = checkpoint.parameters[name].ndim > 1
    return [index for index in candidates if groups[index].members_are_matrices == {is_matrix}]


def _group_to_join(checkpoint: Checkpoint, name: str, groups: Sequence[_GrowingGroup], into_group: int | None) -> int:
    """The index of the user's group, or of the only likely one."""
    if into_group is None:
        likely = _likely_groups(checkpoint, name, groups)
        if len(likely) == 1:
            return likely[0]
    elif 0 <= into_group < len(groups):
        return into_group
    raise CheckpointError(f"Which optimizer group is {name} to join? Give --into-group {choices(range(len(groups)))}.")


def _trained_peer(checkpoint: Checkpoint, group: Group) -> Parameter | None:
    """A parameter that shows what state the optimizer keeps: one of this group, if it has any."""
    for name in chain(group.names, checkpoint.parameters):
        if MASTER in checkpoint.parameters[name].states:
            return checkpoint.parameters[name]
    return None


def _as_trainable(parameter: Parameter, peer: Parameter | None) -> Parameter:
    if peer is None:
        return replace(parameter.derived(MASTER, WEIGHT, FLOAT32), kind=Kind.TRAINABLE, scalars={})
    parameter = parameter.derived(MASTER, WEIGHT, peer.dtype(MASTER))
    parameter = edits.with_zero_moments_like(parameter, peer)
    return replace(parameter, kind=Kind.TRAINABLE, scalars=peer.scalars)


def unfrozen(checkpoint: Checkpoint, names: Collection[str], into_group: int | None) -> Checkpoint:
    """With these parameters trained. A new master is the 16-bit weight, its moments are zero, its step its group's."""
    _check_trainable(checkpoint, names)
    parameters = dict(checkpoint.parameters)
    model_position = {name: position for position, name in enumerate(parameters)}
    growing = []
    for stage_groups in checkpoint.groups:
        growing.append([_GrowingGroup(checkpoint, group, model_position) for group in stage_groups])
    notes = []
    for name in names:
        if checkpoint.parameters[name].kind == Kind.TRAINABLE:
            continue
        for stage in _stages_holding(checkpoint, name):
            index = _group_to_join(checkpoint, name, growing[stage], into_group)
            joined_group = growing[stage][index]
            joined_group.add(name)
            notes.append(Note.of("unfrozen-join-group", group=index))
        parameters[name] = _as_trainable(parameters[name], joined_group.peer)
    groups = [[group.finished() for group in stage_groups] for stage_groups in growing]
    return replace(checkpoint, parameters=parameters, groups=groups).noting(*notes)
