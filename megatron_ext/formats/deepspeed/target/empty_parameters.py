"""Trainable parameters without elements. They hold nothing, but they take a place in the optimizer's lists.

A bare torch optimizer lists them. Recent releases' wrappers leave them out, and save them as if they were frozen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import WEIGHT, Kind
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form

_LEFT_OUT_SINCE = (0, 19, 8)


def listed_for_job(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The target with the empty parameters in its groups just if its job has them there."""
    if target.optimizer is None:
        return target
    if target.native.zero.form == Form.PLAIN:
        if source.native.zero.form != Form.PLAIN:
            return _listed(target)
    elif target.native.release.since(_LEFT_OUT_SINCE) and target.native.release != source.native.release:
        return _taken_as_frozen(target)
    return target


def _taken_as_frozen(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind == Kind.TRAINABLE and not parameter.numel:
            weight_alone = {WEIGHT: parameter.states[WEIGHT]}
            parameters[name] = replace(parameter, kind=Kind.FROZEN, states=weight_alone, scalars={})
    return replace(checkpoint, parameters=parameters)


def _listed(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Each goes into the one group that has its like. Where there is no such group, the layout is a loss."""
    unlisted = _likely_trainable(checkpoint)
    if not unlisted:
        return checkpoint
    position = {name: index for index, name in enumerate(checkpoint.parameters)}
    unplaced = []
    groups_by_stage = [list(groups) for groups in checkpoint.groups]
    for name in unlisted:
        stages = checkpoint.native.stages_holding(name) if checkpoint.topology.pp > 1 else [0]
        if not stages:
            unplaced.append(name)
        for stage in stages:
            groups = groups_by_stage[stage]
            index = _group_for(checkpoint, name, groups)
            if index is None or list(groups[index].names) != sorted(groups[index].names, key=position.__getitem__):
                unplaced.append(name)
                continue
            names = sorted([*groups[index].names, name], key=position.__getitem__)
            groups[index] = replace(groups[index], names=tuple(names))

    checkpoint = replace(checkpoint, groups=groups_by_stage)
    if unplaced:
        return checkpoint.losing(Loss(LossName.UNKNOWN_LAYOUT, Note.of("empty-parameters-unplaced", names=unplaced)))
    return checkpoint.noting(Note.of("empty-parameters-listed", names=unlisted))


def _likely_trainable(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    """The empty parameters outside the groups, but for those of a module whose other weights are frozen."""
    listed = checkpoint.settings_by_name()
    empty = []
    frozen_modules = set()
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind != Kind.FROZEN or name in listed:
            continue
        if parameter.numel:
            frozen_modules.add(_module_of(name))
        elif parameter.holds_numbers:
            empty.append(name)
    return [name for name in empty if _module_of(name) not in frozen_modules]


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _group_for(checkpoint: DeepSpeedCheckpoint, name: str, groups: Sequence[Group]) -> int | None:
    """The only group whose members are experts if it is one and, among several such, vectors if it is one."""

    def is_vector(member: str) -> bool:
        return checkpoint.parameters[member].ndim < 2

    fitting = [index for index, group in enumerate(groups) if is_expert(name) in map(is_expert, group.names)]
    if len(fitting) > 1:
        fitting = [index for index in fitting if is_vector(name) in map(is_vector, groups[index].names)]
    return fitting[0] if len(fitting) == 1 else None
