"""Another trainer's run, as the save that DeepSpeed would have made of it. Its parameters keep their names."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.core.checkpoint import Checkpoint, Topology, Wrapper
from megatron_ext.core.dtypes import FLOAT16, FLOAT32, TRAINING_DTYPES, DType, dtype_named
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, Kind, Parameter
from megatron_ext.core.placement import Opaque
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import release, run_state, save_directory, side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import launch, precision
from megatron_ext.formats.protocol import LaidOut, Target
from megatron_ext.models import module_state
from megatron_ext.options import ReshapeOptions
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.batch import Batch
from megatron_ext.trainers.wrappers import run_files, schedulers, trainer_folder

_STAGE = 2  # of the save that is made first. It lists frozen weights, and any other stage follows by reshaping it
_LIGHTNING_SUB_GROUP_SIZE = 10**12


def _in_precision(name: str, parameter: Parameter, dtype: DType, casts_frozen: bool) -> Parameter:
    """Masters and moments become fp32, which is exact. A frozen weight keeps its bits, and the job rounds it."""
    parameter = replace(parameter, placement=Opaque((parameter.placement.shard_shape(0, 1),), "no rule describes it"))
    if parameter.kind == Kind.TRAINABLE and parameter.dtype(MASTER).name in TRAINING_DTYPES:
        for state in (MASTER, *parameter.moments):
            parameter = parameter.derived(state, state, FLOAT32)
        return precision.with_weight_in(dtype, name, parameter)
    if casts_frozen and parameter.kind == Kind.FROZEN and parameter.holds_numbers:
        return precision.with_weight_in(dtype, name, parameter)
    return parameter


def _without_empty_groups(checkpoint: Checkpoint) -> Checkpoint:
    """DeepSpeed takes them out of the optimizer, and so out of its scheduler."""
    if not checkpoint.groups:
        return checkpoint
    kept = {number: group for number, group in enumerate(checkpoint.groups[0]) if group.names}
    return schedulers.regrouped(checkpoint, list(kept.values()), list(kept))


def _model_file(checkpoint: Checkpoint, dtype: DType, batch: Batch | None, deepspeed: Release) -> dict[str, Any]:
    """All that it holds besides the weights."""
    progress = checkpoint.progress
    config: dict[str, Any] = {"zero_optimization": {"stage": _STAGE}, **precision.config_sections(dtype)}
    micro_batch = batch.micro if batch else progress.micro_batch
    global_batch = progress.global_batch
    if micro_batch and global_batch and global_batch % (micro_batch * checkpoint.topology.dp) == 0:
        config["train_batch_size"] = global_batch
        config["train_micro_batch_size_per_gpu"] = micro_batch
        config["gradient_accumulation_steps"] = global_batch // (micro_batch * checkpoint.topology.dp)

    state = {key: value for key, value in checkpoint.client_state.items() if key not in run_state.ENGINE_KEYS}
    if checkpoint.wrapper is None and progress.scheduler is not None:  # for a job that steps its scheduler itself
        state["scheduler"] = progress.scheduler
    state |= {
        "lr_scheduler": progress.scheduler,
        "global_steps": progress.step or 0,
        "global_samples": progress.samples,
        "dp_world_size": checkpoint.topology.dp,
        "mp_world_size": 1,
        "ds_config": config,
    }
    return run_state.for_release(state, deepspeed)


def as_save(checkpoint: Checkpoint, options: ReshapeOptions, batch: Batch | None = None) -> DeepSpeedCheckpoint:
    """A portable checkpoint as a save of stage 2, by the job that `options` describe."""
    topology = Topology(dp=checkpoint.topology.dp).with_degrees(options)
    if topology.gpus != topology.dp:
        raise CheckpointError("This model is not cut for TP or PP. Leave --tp and --pp out.")
    dtype = checkpoint.compute_dtype or checkpoint.dtype
    if requested := options.get("dtype"):
        dtype = dtype_named(requested)
    deepspeed = Release.requested(options.get("for_deepspeed") or release.CURRENT)

    parameters = {}
    for name, parameter in checkpoint.parameters.items():
        parameters[name] = _in_precision(name, parameter, dtype, casts_frozen=options.get("zero_stage") == 0)
    checkpoint = _without_empty_groups(replace(checkpoint, parameters=parameters, topology=topology))
    if taken := [key for key in checkpoint.client_state if key in run_state.ENGINE_KEYS]:
        checkpoint = checkpoint.losing(Loss(LossName.RANK_STATE, Note.of("client-state-has-no-place", keys=taken)))
    if checkpoint.optimizer and dtype != FLOAT16:
        checkpoint = replace(checkpoint, optimizer=replace(checkpoint.optimizer, loss_scale=None))

    zero = ZeroLayout(Form.ZERO if checkpoint.optimizer else None)
    if checkpoint.wrapper == Wrapper.LIGHTNING:
        zero = replace(zero, sub_group_size=_LIGHTNING_SUB_GROUP_SIZE)
    tensors = StateDict.of(checkpoint.state_dict_names())
    layout = SaveLayout(
        release=deepspeed,
        modules=Modules(StateDict("", module_state.nested({**tensors.tree, **checkpoint.outline.object_values}))),
        stages=[list(parameters)],
        zero_stage=_STAGE,
        zero=zero,
        ranks={(0, 0): [_model_file(checkpoint, dtype, batch, deepspeed)]},
    )
    files = {name: path for name, path in checkpoint.side_files.items() if name != run_files.SCALER}
    return replace(checkpoint, native=layout, side_files=files)


def for_any_adam(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """With the one key that FusedAdam and CPUAdam need in a loaded group, and torch's own Adam passes over."""
    groups_by_stage = []
    for groups in checkpoint.groups:
        completed = []
        for group in groups:
            if group.settings and torch_optimizer.is_adam(group.settings):
                group = replace(group, settings={"bias_correction": True, **group.settings})
            completed.append(group)
        groups_by_stage.append(completed)
    return replace(checkpoint, groups=groups_by_stage)


def _losses(checkpoint: Checkpoint, zero_stage: int) -> list[Loss]:
    """What the source does not tell, and the layout of DeepSpeed's files depends on."""
    losses = []
    if checkpoint.optimizer and checkpoint.optimizer.unknown_order:
        losses.append(checkpoint.optimizer.unknown_order)
    unsure = [name for name, parameter in checkpoint.parameters.items() if parameter.kind == Kind.UNTRAINED]
    if unsure and zero_stage == 3:
        losses.append(Loss(LossName.UNKNOWN_LAYOUT, Note.of("frozen-or-buffer", names=unsure)))
    return losses


def lay_out(source: Checkpoint, request: Target[ReshapeOptions]) -> LaidOut:
    """Plans the save directory for a portable checkpoint. By default it is of stage 3, which shards as FSDP does."""
    trainer_folder.check(source, trusting=bool(request.options.get("trust")))
    zero_stage = request.options.get("zero_stage")
    if zero_stage is None:
        zero_stage = 3 if source.optimizer else _STAGE
    options: ReshapeOptions = {**request.options, "zero_stage": zero_stage}
    dp = source.topology.with_degrees(options).dp
    continuation = run_files.continuation(source, dp)
    source = run_files.with_scheduler_for_trainer(source)
    if zero_stage != 0:
        source = source.noting(*run_files.frozen_member_notes(source))

    save = as_save(source.losing(*_losses(source, zero_stage)), options, continuation.batch)
    if zero_stage != 0:  # there the optimizer's class decides the layout, and the source's is torch's
        save = for_any_adam(save)
    plan = Plan()
    target, tag = save_directory.add_engine(plan, save, {**options, "dtype": None})
    side_files.write_markers(plan, target, tag)

    prefix = "" if source.wrapper else f"{tag}/"
    job = run_files.Job(request.path, dp, continuation.batch, prefix=prefix)
    carried = run_files.write(plan, replace(target, topology=source.topology), job)
    target = replace(carried, topology=target.topology).noting(*continuation.notes).losing(*continuation.losses)

    advice = launch.advice_for(save, target, request.path)
    advice.lines[1:1] = [*continuation.lines, launch.adopted_run_advice(target)]
    advice.flags += continuation.flags
    return LaidOut(plan, target, advice)
