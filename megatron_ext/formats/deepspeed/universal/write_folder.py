"""Lays out a universal checkpoint that DeepSpeed loads under ZeRO stage 1, 2 and 3."""

from __future__ import annotations

import os
from dataclasses import replace
from itertools import chain
from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import folder, native_write, release, result_kinds, run_state, side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.universal import manifest, write_tensors
from megatron_ext.formats.deepspeed.universal.optimizer_groups import STAGE_SETTINGS, shared_settings
from megatron_ext.formats.deepspeed.universal.stage3 import shared_step
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.formats.deepspeed.zero.saved_optimizer import INNER
from megatron_ext.formats.deepspeed.zero.write import RankWriter
from megatron_ext.trainers.torch_optimizer import saved_scalar, saved_settings


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, positions: list[list[Group]], tag: str, stage3: bool) -> None:
    """Plans every file of the tag folder, and `latest_universal` beside it.

    `positions` has the groups that get each entry of param_groups. Without `stage3`, that stage cannot load it.
    """
    write_tensors.write(plan, checkpoint)
    torch_write.save(plan, "zero/optimizer_state.pt", _optimizer_file(checkpoint, positions))
    _write_model_files(plan, checkpoint, stage3)
    plan.write(side_files.MANIFEST, manifest.text_for(checkpoint))
    plan.beside["latest_universal"] = os.fsencode(tag)
    plan.replaces = result_kinds.universal_checkpoint


def _optimizer_file(checkpoint: DeepSpeedCheckpoint, positions: list[list[Group]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if optimizer := checkpoint.optimizer:
        if optimizer.loss_scale:
            config = run_state.config_of(checkpoint.native.run)
            fields.update(loss_scale.as_object(optimizer.loss_scale, config, Release.recorded(release.CURRENT)))
        fields.update(checkpoint.native.zero.extras)
    fields["ds_version"] = checkpoint.native.release.text

    settings_by_position = [shared_settings(groups) for groups in positions]
    if settings_by_position:
        fields["param_groups"] = _param_groups(settings_by_position)
    else:
        # The loader passes over the weights of a job's groups beyond this list. None has more groups than parameters.
        fields["param_groups"] = _param_groups([{}] * len(checkpoint.parameters))

    settings_by_stage = [_settings_of(groups) for groups in checkpoint.groups]
    if any(settings != settings_by_position for settings in settings_by_stage):
        fields[STAGE_SETTINGS] = [_param_groups(settings) for settings in settings_by_stage]

    fields[INNER] = _stage3_optimizer(checkpoint, positions)
    return fields


def _settings_of(groups: list[Group]) -> list[Settings]:
    return [group.settings or {} for group in groups]


def _param_groups(by_group: list[Settings]) -> list[dict[str, Any]]:
    return [{**saved_settings(settings), "params": [position]} for position, settings in enumerate(by_group)]


def _stage3_optimizer(checkpoint: DeepSpeedCheckpoint, positions: list[list[Group]]) -> dict[str, Any]:
    """Stage 3 gives group 0's settings to every group, so it is shown only those that all groups share."""
    settings = shared_settings(list(chain.from_iterable(positions)))
    group_count = max(1, len(positions))
    return {
        "state": {0: {"step": saved_scalar(shared_step(checkpoint))}},
        "param_groups": _param_groups([settings] * group_count),
    }


def _write_model_files(plan: Plan, checkpoint: DeepSpeedCheckpoint, stage3: bool) -> None:
    as_stage1 = _as_zero_stage_1(checkpoint)
    module = checkpoint.native.modules.module
    for pipeline_stage, tp_rank in checkpoint.native.ranks:
        model_file = next(native_write.model_files(RankWriter(plan, as_stage1, pipeline_stage, tp_rank), None)).state
        mp_rank = pipeline_stage * checkpoint.topology.tp + tp_rank
        torch_write.save(plan, folder.model_file(mp_rank), model_file)
        if stage3 and module:
            # Stage 3 looks for a file of another name, and reads only the buffers in it.
            placeholders = native_write.placeholders(checkpoint)
            state_dict = native_write.filled(plan, checkpoint, module, tp_rank, placeholders)
            torch_write.save(plan, folder.model_file(tp_rank, 0), {**model_file, "module": state_dict})


def _as_zero_stage_1(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """So that the model files always have param_shapes, and never an optimizer inside."""
    zero = checkpoint.native.zero
    if zero.form not in (None, Form.BF16):
        zero = replace(zero, form=Form.ZERO)
    ranks = {}
    for rank, model_files in checkpoint.native.ranks.items():
        ranks[rank] = [{**model_files[0], "param_shapes": None}]
    return checkpoint.with_native(zero=zero, zero_stage=1, ranks=ranks)
