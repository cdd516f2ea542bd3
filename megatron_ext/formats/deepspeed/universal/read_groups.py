"""Recovers each pipeline stage's optimizer groups. DeepSpeed's converter keeps the settings of only one stage."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.parameter import Parameter
from megatron_ext.formats.deepspeed import weights
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.universal.optimizer_groups import STAGE_SETTINGS
from megatron_ext.formats.deepspeed.zero import groups as zero_groups
from megatron_ext.formats.deepspeed.zero import saved_optimizer

_MEGATRON_WITHOUT_DECAY = {"weight_decay": 0.0, "wd_mult": 0.0, "name": "no_wd_no_scale_lr"}


class RecoveredGroups(NamedTuple):
    """The optimizer's groups, as far as the folder tells them."""

    by_stage: list[list[Group]]
    losses: list[Loss]  # one for each stage whose settings had to be guessed


def read(
    optimizer_file: dict[str, Any], ranks: Ranks, parameters: dict[str, Parameter], is_megatron: bool
) -> RecoveredGroups:
    """Puts the names that the model files list together with the settings that optimizer_state.pt has."""
    stages = _groups_without_settings(optimizer_file, ranks, parameters)
    saved = _settings_of(optimizer_file["param_groups"])
    decay_by_stage = [_which_are_decayed(groups, parameters) for groups in stages]
    saved_decay = next((decay for decay in decay_by_stage if len(decay) == len(saved)), None)

    recovered = RecoveredGroups([], [])
    for stage, groups in enumerate(stages):
        is_like_saved = len(groups) == len(saved)
        if is_megatron:
            is_like_saved = decay_by_stage[stage] == saved_decay

        if STAGE_SETTINGS in optimizer_file:
            settings = _settings_of(optimizer_file[STAGE_SETTINGS][stage])
        elif is_like_saved:
            settings = saved
        else:
            settings = [_megatron_settings(saved, decayed) for decayed in decay_by_stage[stage]]
            if not is_megatron and any(saved):
                guessed = Note.of("universal-stage-settings-guessed", stage=stage)
                recovered.losses.append(Loss(LossName.OPTIMIZER_STATE, guessed))
        recovered.by_stage.append(_with_settings(groups, settings))
    return recovered


def _groups_without_settings(
    optimizer_file: dict[str, Any], ranks: Ranks, parameters: dict[str, Parameter]
) -> list[list[Group]]:
    param_shapes_by_stage = []
    for (_stage, tp_rank), model_files in ranks.states.items():
        if tp_rank == 0:
            param_shapes_by_stage.append(weights.shape_lists(model_files[0].get("param_shapes")))
    position_in_model = {name: position for position, name in enumerate(parameters)}
    stages = zero_groups.from_shapes(param_shapes_by_stage, ranks, position_in_model)
    if not ranks.stage3:
        return stages

    # At ZeRO stage 3, param_shapes lists sub-groups, and a group's "params" are the numbers of its sub-groups.
    groups = []
    for param_group in optimizer_file["param_groups"]:
        names: list[str] = []
        for sub_group in param_group["params"]:
            names.extend(stages[0][sub_group].names)
        groups.append(Group(None, tuple(names)))
    return [groups]


def _settings_of(param_groups: Any) -> list[Settings | None]:
    """An empty entry stands for settings that were not saved."""
    return [settings or None for settings in saved_optimizer.settings_of(param_groups)]


def _with_settings(groups: list[Group], by_group: list[Settings | None]) -> list[Group]:
    return [replace(group, settings=settings) for group, settings in zip(groups, by_group, strict=True)]


def _which_are_decayed(groups: list[Group], parameters: dict[str, Parameter]) -> list[bool]:
    """Megatron decays its matrices and not its vectors."""
    decayed = []
    for group in groups:
        decayed.append(any(parameters[name].ndim > 1 for name in group.names))
    return decayed


def _megatron_settings(saved: list[Settings | None], decayed: bool) -> Settings | None:
    """The settings for a group of a Megatron stage whose groups are not those of the one stage that was saved."""
    if not saved:
        return None
    first = saved[0]
    last = saved[-1]
    if first is None or decayed:
        return first
    if last and not last.get("weight_decay"):
        return last
    return {key: _MEGATRON_WITHOUT_DECAY.get(key, value) for key, value in first.items()}
