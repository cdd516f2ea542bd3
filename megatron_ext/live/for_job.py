"""Fits a checkpoint to the running job that is to load it: its replicas, vocabulary, moments and client state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch.distributed as dist

from megatron_ext.commands import reading
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import optimizer_settings, padding, rank_state
from megatron_ext.formats.deepspeed.target.run_state_writer import with_run_state
from megatron_ext.formats.protocol import KeptRanks
from megatron_ext.live import loss_scale, restore
from megatron_ext.live.engine import pipeline_degree
from megatron_ext.live.model import LiveModel
from megatron_ext.options import MergeOptions
from megatron_ext.transforms import optimizer_state, replicas, vocabulary


def fitted(
    model: LiveModel,
    source: DeepSpeedCheckpoint,
    saved_names: Mapping[str, str],
    options: MergeOptions,
    weights_only: bool,
) -> DeepSpeedCheckpoint:
    """The source as this rank needs it, with all that the job cannot get back recorded as lost."""
    job = _at_degrees_of_job(model, source)
    if not weights_only:
        source = source.losing(*rank_state.client_state_losses(source, job))
    if job.topology == source.topology and job.native.zero_stage == source.native.zero_stage == 3:
        dp_rank = dist.get_rank(model.engine.optimizer.dp_process_group)
        source = _as_dp_rank_saved_it(source, dp_rank, keep_own_buffers=options.get("replicas") is None)

    kept_ranks = KeptRanks(tp=source.topology.tp == model.tp)
    source = reading.merged(source, options, kept_ranks, moments=not weights_only)
    source = replicas.divide_sums(source, model.tp)
    if objects := list(source.native.modules.objects):
        source = source.losing(Loss(LossName.FROZEN_WEIGHTS, Note.of("live-objects-not-restored", names=objects)))
    if weights_only:
        return _with_vocabulary_of_job(model, source, saved_names)

    source = _with_optimizer_state_for_job(model, source)
    padded = _with_vocabulary_of_job(model, source, saved_names)
    return _with_client_state_for_each_rank(model, source, padded)


def _at_degrees_of_job(model: LiveModel, source: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The source, labelled with the running job's degrees and ZeRO stage."""
    pp = pipeline_degree(model.engine)
    dp = dist.get_world_size() // (model.tp * pp)
    topology = replace(source.topology, tp=model.tp, pp=pp, dp=dp)
    zero_stage = int(model.engine.zero_optimization_stage())
    return replace(source, topology=topology).with_native(zero_stage=zero_stage)


def _as_dp_rank_saved_it(source: DeepSpeedCheckpoint, dp_rank: int, keep_own_buffers: bool) -> DeepSpeedCheckpoint:
    """With the client state that this rank of stage 3 saved and, unless they are to agree, its own buffers."""
    ranks = {}
    for rank, model_files in source.native.ranks.items():
        ranks[rank] = [model_files[dp_rank % len(model_files)]]
    parameters = dict(source.parameters)
    for name, parameter in source.parameters.items():
        if parameter.by_dp_rank and keep_own_buffers:
            with_own_weight = parameter.with_values({WEIGHT: parameter.weight_on(dp_rank)})
            parameters[name] = replace(with_own_weight, by_dp_rank=False)
    return replace(source, parameters=parameters).with_native(ranks=ranks)


def _with_vocabulary_of_job(
    model: LiveModel, source: DeepSpeedCheckpoint, saved_names: Mapping[str, str]
) -> DeepSpeedCheckpoint:
    """Padded to as many rows as the job's embedding has."""
    for name, saved_name in saved_names.items():
        parameter = source.parameters[saved_name]
        if vocabulary.is_vocabulary(parameter) and getattr(parameter.placement, "dim", 0) == 0:
            rows = sum(shape[0] for shape in model.entries[name].shard_shapes.values())
            return padding.repad(source, model.tp, rows, None)
    return source


def _with_optimizer_state_for_job(model: LiveModel, source: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    source = optimizer_state.cut_anew(optimizer_state.carried_over(source))
    source = optimizer_settings.with_settings(source, None)
    source = loss_scale.with_moments_for(model.engine, source)
    return source.losing(*restore.never_saved(model, source))


def _with_client_state_for_each_rank(
    model: LiveModel, source: DeepSpeedCheckpoint, padded: DeepSpeedCheckpoint
) -> DeepSpeedCheckpoint:
    """`padded` with a client state for each of the job's TP ranks and stages, so that none shares a dropout stream."""
    topology = replace(source.topology, tp=model.tp, pp=pipeline_degree(model.engine))
    if topology == source.topology:
        return padded
    target = replace(padded, topology=topology).with_native(stages=[])
    return with_run_state(source, target)
