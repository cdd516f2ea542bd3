"""The order of the matrices in Muon's groups.

DeepSpeed's Muon sorts them by shape, the largest first, and ZeRO then loads them by position. A parameter that was
built under zero.Init is empty at that moment. So at stage 3 the order depends on how the job builds its model.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from megatron_ext.core.checkpoint import Edited
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target.optimizer_settings import all_groups
from megatron_ext.formats.deepspeed.zero import muon
from megatron_ext.options import Patterns
from megatron_ext.transforms import rename

_NONE = "none"


def _sorted(names: Sequence[str], checkpoint: DeepSpeedCheckpoint, empty: Collection[str] = ()) -> tuple[str, ...]:
    def shape_in_job(name: str) -> Shape:
        if name in empty:
            return (0,)
        return checkpoint.parameters[name].placement.shard_shape(0, checkpoint.topology.tp)

    return tuple(sorted(names, key=shape_in_job, reverse=True))


def _in_model_order(names: Sequence[str], checkpoint: DeepSpeedCheckpoint) -> tuple[str, ...]:
    members = set(names)
    owners = dict.fromkeys(checkpoint.aliases.get(name, name) for name in checkpoint.state_dict_names())
    return tuple(name for name in owners if name in members)


def _muon_groups(checkpoint: DeepSpeedCheckpoint) -> list[tuple[str, ...]]:
    return [group.names for group in all_groups(checkpoint) if muon.is_muon(group.settings)]


def _keeps_order(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    """Whether the job lists them as the source's did: it sees the same shapes, or its optimizer does not sort."""
    if source.edited != Edited.NOTHING:
        return False
    if source.native.zero_stage == 3:
        return target.native.zero_stage == 3 and source.topology.tp == target.topology.tp
    return any(names != _sorted(names, source) for names in _muon_groups(source))


def _built_empty(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, zero_init: Patterns | None) -> set[str]:
    """The parameters that the job builds under zero.Init."""
    if target.native.zero_stage != 3 or zero_init in (_NONE, [_NONE]):
        return set()
    if zero_init is not None:
        return set(rename.selected(zero_init, target.parameters))
    groups = [_in_model_order(names, target) for names in _muon_groups(target)]
    if all(names == _sorted(names, target) for names in groups):
        return set()
    if source.native.zero_stage == 3:  # the same job goes on
        if all(names == _in_model_order(names, source) for names in _muon_groups(source)):
            return set(target.parameters)
        if all(names == _sorted(names, source) for names in _muon_groups(source)):
            return set()
    elif source.wrapper is None and source.trainer is None:  # only the user's own line would bring zero.Init in
        return set()
    raise CheckpointError(
        "At stage 3 the order of Muon's matrices depends on which the job builds under zero.Init. Give "
        "--zero-init '.*' for all, as when transformers loads a model after Trainer's arguments are made, or "
        "--zero-init none, as for LoRA's matrices."
    )


def as_job_sorts(
    source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, zero_init: Patterns | None
) -> DeepSpeedCheckpoint:
    """The target, which has its topology and stage, with Muon's groups in the order that its job will have."""
    if not _muon_groups(target) or (zero_init is None and _keeps_order(source, target)):
        return target
    empty = _built_empty(source, target, zero_init)
    sees_other_shapes = bool(empty) or source.topology.tp != target.topology.tp or source.edited != Edited.NOTHING

    groups_by_stage = []
    depends_on_job = False
    for groups in target.groups:
        sorted_groups = []
        for group in groups:
            if muon.is_muon(group.settings):
                # Matrices of one shape stay as the job listed them. Only the model's order tells that across shapes.
                in_model_order = _in_model_order(group.names, target)
                group = replace(
                    group, names=_sorted(in_model_order if sees_other_shapes else group.names, target, empty)
                )
                depends_on_job |= group.names != in_model_order
            sorted_groups.append(group)
        groups_by_stage.append(sorted_groups)

    target = replace(target, groups=groups_by_stage)
    enters_stage_3 = target.native.zero_stage == 3 and source.native.zero_stage != 3
    if enters_stage_3 and depends_on_job and zero_init is None:
        return target.noting(Note.of("muon-without-zero-init"))
    return target
