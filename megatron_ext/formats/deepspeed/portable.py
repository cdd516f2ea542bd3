"""A DeepSpeed checkpoint for another format's writer: all that has a counterpart there goes into the neutral fields."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.core.checkpoint import Checkpoint, Topology, Wrapper
from megatron_ext.core.dtypes import FLOAT16, FLOAT32
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.formats.deepspeed import batch, run_state, side_files, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import moment_scale, optimizer_settings, rank_state, special_state
from megatron_ext.formats.deepspeed.zero import zenflow
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.megatron import run as megatron_run
from megatron_ext.trainers.megatron import schedule
from megatron_ext.trainers.model_folder import WEIGHT_FILES
from megatron_ext.trainers.wrappers import schedulers, trainer_groups
from megatron_ext.transforms import optimizer_state

_OWN_SCHEDULERS_KEY = "last_batch_iteration"  # of WarmupLR, OneCycle and DeepSpeed's others
_LAYOUT_KEYS = (run_state.UNIVERSAL_INFO, run_state.VALIDATION_LOGITS, "checkpoint_info")
_MEGATRON_KEYS = (
    *("args", "iteration", "tokens", "checkpoint_version", "rng_state", "rng_tracker_states"),
    *("random_rng_state", "np_rng_state", "torch_rng_state", "cuda_rng_state"),
)


def _in_torchs_words(settings: Settings | None, config: dict[str, Any]) -> Settings | None:
    """FusedAdam and CPUAdam count steps in the group too, and decouple the weight decay unless the config says not."""
    if settings is None or not torch_optimizer.is_adam(settings):
        return settings
    converted = {key: value for key, value in settings.items() if key not in ("step", "param_names")}
    converted["betas"] = tuple(settings["betas"])
    if "bias_correction" in settings:
        stated = run_state.section(run_state.section(config, "optimizer"), "params")
        converted.setdefault("decoupled_weight_decay", stated.get("adam_w_mode") is not False)
    return converted


def _on_one_stage(groups_by_stage: list[list[Group]]) -> list[Group]:
    """The groups of a model that is not cut into stages. Those of equal settings are one."""
    if len(groups_by_stage) == 1:
        return groups_by_stage[0]
    merged: list[Group] = []
    for group in (group for groups in groups_by_stage for group in groups):
        index = next((index for index, other in enumerate(merged) if other.settings == group.settings), None)
        if index is None:
            merged.append(group)
        else:
            merged[index] = replace(group, names=tuple(dict.fromkeys(merged[index].names + group.names)))
    return merged


def _with_plain_optimizer(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """With each parameter's own moments at their true size and its own step count, and the groups on one stage."""
    checkpoint = optimizer_state.cut_anew(optimizer_state.carried_over(checkpoint))
    if checkpoint.optimizer is None:
        return replace(checkpoint, groups=[])
    if owner := special_state.owner_of_own_layout(checkpoint):
        loss = Loss(LossName.OPTIMIZER_STATE, Note.of("optimizer-has-no-counterpart", optimizer=owner))
        return torch_optimizer.left_behind(checkpoint, loss)
    checkpoint = special_state.without_unfactored_moments(moment_scale.at_true_size(checkpoint))
    checkpoint = optimizer_settings.with_settings(checkpoint, None).losing(*zenflow.dropped_updates(checkpoint))
    if any((settings or {}).get("bias_correction") is False for settings in checkpoint.settings_by_name().values()):
        checkpoint = checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, Note.of("bias-correction-is-off")))

    parameters = dict(checkpoint.parameters)
    for name, count in steps.optimizer_steps(checkpoint).items():
        if set(torch_optimizer.ADAM_MOMENTS) <= set(parameters[name].moments):
            parameters[name] = torch_optimizer.with_count(parameters[name], count)
    config = run_state.config_of(checkpoint.native.run)
    groups_by_stage = []
    for groups in checkpoint.groups:
        groups_by_stage.append([replace(group, settings=_in_torchs_words(group.settings, config)) for group in groups])

    assert checkpoint.optimizer
    loss_scale = checkpoint.optimizer.loss_scale if checkpoint.dtype == FLOAT16 else None
    optimizer = replace(checkpoint.optimizer, loss_scale=loss_scale, unknown_order=checkpoint.native.zero.order_unknown)
    return replace(checkpoint, parameters=parameters, groups=[_on_one_stage(groups_by_stage)], optimizer=optimizer)


def _files_beside(checkpoint: DeepSpeedCheckpoint) -> dict[str, Path]:
    """Without DeepSpeed's scripts, and the 16-bit copy of the model that Trainer may have gathered."""
    files = side_files.in_tag_folder(checkpoint.location) | side_files.in_save_directory(checkpoint.location)
    return {
        name: path
        for name, path in files.items()
        if name not in side_files.SCRIPTS and not re.fullmatch(WEIGHT_FILES, name)
    }


def _with_run(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """With the scheduler, the client state and the side files."""
    run = checkpoint.native.run
    files = _files_beside(checkpoint)
    client_state = {key: value for key, value in run.items() if key not in (*run_state.ENGINE_KEYS, *_LAYOUT_KEYS)}
    checkpoint = checkpoint.losing(*rank_state.client_state_losses(checkpoint, None))

    scheduler = run.get("lr_scheduler")
    if checkpoint.wrapper is None and isinstance(client_state.get("scheduler"), dict):
        scheduler = client_state.pop("scheduler")
    elif checkpoint.wrapper and (path := files.pop(schedulers.file_name(checkpoint.wrapper), None)):
        scheduler = torch_read.load(path)
    # A job's own code can go on using such a scheduler without the engine. A wrapper builds one of torch's.
    if checkpoint.wrapper and isinstance(scheduler, dict) and _OWN_SCHEDULERS_KEY in scheduler:
        checkpoint = checkpoint.losing(Loss(LossName.SCHEDULER, Note.of("scheduler-is-deepspeeds")))
        scheduler = schedulers.at_step(
            scheduler[_OWN_SCHEDULERS_KEY] + 1, checkpoint.groups[0] if checkpoint.groups else []
        )
    if in_use := [key for key in run_state.DATA_SCHEDULE_KEYS if run.get(key)]:
        checkpoint = checkpoint.losing(Loss(LossName.SCHEDULER, Note.of("data-schedule-is-deepspeeds", keys=in_use)))

    progress = replace(checkpoint.progress, scheduler=scheduler, micro_batch=batch.micro_size(checkpoint))
    return replace(checkpoint, progress=progress, client_state=client_state, side_files=files)


def _with_megatrons_run(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """What a Megatron trainer or GPT-NeoX keeps in its client state goes into fields of its own."""
    args = checkpoint.native.args
    clipping = run_state.config_of(checkpoint.native.run).get("gradient_clipping")  # it wins over --clip-grad
    settings = megatron_run.shared_settings(args if clipping is None else {**args, "gradient_clipping": clipping})
    if megatron_run.has_dropout(settings):
        checkpoint = checkpoint.noting(Note.of("generators-start-anew"))
    scheduler = checkpoint.progress.scheduler
    return replace(
        checkpoint,
        topology=replace(checkpoint.topology, dp=batch.replicas_of(checkpoint)),
        progress=replace(checkpoint.progress, scheduler=schedule.of_fork(scheduler, args) or scheduler),
        client_state={key: value for key, value in checkpoint.client_state.items() if key not in _MEGATRON_KEYS},
        trainer_settings=settings,
    )


def _lacks_a_group_of_trainers(checkpoint: DeepSpeedCheckpoint) -> bool:
    """An optimizer that the DeepSpeed config describes has one group. And DeepSpeed drops a group that is empty."""
    if checkpoint.wrapper != Wrapper.TRAINER or not checkpoint.groups or len(checkpoint.groups[0]) != 1:
        return False
    return "optimizer" in run_state.config_of(checkpoint.native.run) or not all(trainer_groups.split(checkpoint))


def portable(checkpoint: DeepSpeedCheckpoint) -> Checkpoint:
    """The checkpoint with its run in the neutral fields. What only DeepSpeed could use is recorded as lost."""
    checkpoint = _with_run(_with_plain_optimizer(checkpoint))
    if _lacks_a_group_of_trainers(checkpoint):
        checkpoint = trainer_groups.in_two_groups(checkpoint)
    checkpoint = replace(checkpoint, compute_dtype=None if checkpoint.dtype == FLOAT32 else checkpoint.dtype)
    if checkpoint.native.model:
        return _with_megatrons_run(checkpoint)
    return replace(checkpoint, topology=Topology(dp=batch.replicas_of(checkpoint)))
