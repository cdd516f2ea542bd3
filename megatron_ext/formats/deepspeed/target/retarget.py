"""Takes a checkpoint to another topology, ZeRO stage and release, refusing what cannot be."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import (
    continuation,
    loadable,
    local_positions,
    moment_scale,
    optimizer,
    padding,
    pipeline,
    qkv,
    rank_state,
    regroup,
)
from megatron_ext.formats.deepspeed.target.run_state_writer import restate, without_validation_logits
from megatron_ext.formats.deepspeed.zero import zenflow
from megatron_ext.formats.deepspeed.zero.write import trained
from megatron_ext.options import ReshapeOptions
from megatron_ext.transforms import optimizer_state, tensor_parallel, vocabulary


def writer_for(checkpoint: DeepSpeedCheckpoint, requested: str | None) -> Release:
    if requested is not None:
        return Release.requested(requested)
    return (
        checkpoint.native.release
        if checkpoint.native.release.since(release.OLDEST_WRITTEN)
        else Release.recorded("0.6.0")
    )


def valid_expert_degrees(checkpoint: DeepSpeedCheckpoint, dp: int) -> list[int]:
    counts = Experts(checkpoint.parameters).counts.values() if checkpoint.native.modules.experts else [1]
    return [ep for ep in range(1, max(counts) + 1) if dp % ep == 0 and all(n % min(ep, n) == 0 for n in counts)]


def topology_for(checkpoint: DeepSpeedCheckpoint, options: ReshapeOptions) -> Topology:
    """Checks all that can be checked without reading a tensor."""
    degrees = {"tp": options.get("tp"), "pp": options.get("pp"), "dp": options.get("dp"), "ep": options.get("ep")}
    if degrees["pp"] is None and (parts := options.get("pipeline_parts")):
        degrees["pp"] = len(parts) - 1
    for key, degree in {**degrees, "sub-group-size": options.get("sub_group_size")}.items():
        if degree is not None and (type(degree) is not int or degree < 1):
            raise CheckpointError(f"--{key} must be a whole number of 1 or more, not {degree}.")
    topology = replace(checkpoint.topology, **{key: degree for key, degree in degrees.items() if degree is not None})
    if topology.gpus > limits.RANKS:
        raise CheckpointError(f"{topology} is {topology.gpus} GPUs, over the limit of {limits.RANKS}.")
    if options.get("zero_stage") not in (None, 0, 1, 2, 3):
        raise CheckpointError(f"There is no ZeRO stage {options.get('zero_stage')}. Choose 0, 1, 2 or 3.")
    tensor_parallel.check(checkpoint, topology.tp)
    if topology.ep not in (valid := valid_expert_degrees(checkpoint, topology.dp)):
        why = (
            f"it must divide DP={topology.dp} and the experts"
            if checkpoint.native.modules.experts
            else "there are no experts"
        )
        raise CheckpointError(f"Cannot use EP={topology.ep}: {why}. Choose --ep {choices(valid)}.")
    return topology


def _check_experts(checkpoint: DeepSpeedCheckpoint, ep: int) -> None:
    experts, trainable = Experts(checkpoint.parameters), [n for n, p in checkpoint.parameters.items() if p.moments]
    local = [{experts.local(name, ep, rank) for name in experts.held(trainable, ep, rank)} for rank in range(ep)]
    if odd := sorted(name for own in local for name in own ^ local[0]):
        raise CheckpointError(
            f"Only some EP ranks would train their {some(odd, 2)}, and DeepSpeed saves one layout for all. "
            "Freeze the same experts on every rank, or choose --ep 1."
        )


def _keeps_entries(source: DeepSpeedCheckpoint, topology: Topology, stage: int | None) -> bool:
    """Whether the target's optimizer lists the parameters as the source's does, whatever that order is."""
    same_shards = replace(topology, dp=source.topology.dp) == source.topology
    return same_shards and stage == source.native.zero_stage


def for_universal(checkpoint: DeepSpeedCheckpoint, qkv_layout: str | None) -> DeepSpeedCheckpoint:
    """The model files keep the source's topology, as DeepSpeed's converter has them. Experts are all listed."""
    checkpoint = moment_scale.rescaled(optimizer_state.carried_over(checkpoint), unscaled_target=False)
    if zenflow.is_configured(checkpoint):
        what = "DeepSpeed's universal loader would give a job with ZenFlow at stage 3 its matrices untransposed."
        checkpoint = checkpoint.losing(Loss(LossName.UNKNOWN_LAYOUT, what, "Use reshape, or load without ZenFlow."))
    source, topology = checkpoint, replace(checkpoint.topology, ep=1)
    checkpoint = qkv.with_qkv_layout(checkpoint, qkv_layout)
    checkpoint = regroup.for_experts(optimizer.with_settings(checkpoint, None), topology.tp, 1)
    groups = [[group for group in stage if trained(checkpoint, group)] for stage in checkpoint.groups]
    checkpoint = restate(
        source, replace(checkpoint, topology=topology, groups=groups).with_native(release=writer_for(source, None))
    )
    return without_validation_logits(checkpoint).losing(*rank_state.losses(source, None))


def retarget(checkpoint: DeepSpeedCheckpoint, options: ReshapeOptions) -> DeepSpeedCheckpoint:
    """Replicas must have been resolved."""
    source = checkpoint
    topology = topology_for(source, options)
    writer = writer_for(source, options.get("for_deepspeed"))
    stage = options.get("zero_stage")
    if stage is None:
        stage = optimizer.default_stage(checkpoint, topology.pp, writer)
    checkpoint = optimizer_state.carried_over(checkpoint, keeps_entries=_keeps_entries(source, topology, stage))
    if options.get("zero_stage") is None and stage != checkpoint.native.zero_stage:
        checkpoint = checkpoint.noting(
            f"The target cannot resume at stage {checkpoint.native.zero_stage}: writing stage {stage}."
        )
    if checkpoint.native.ranks and writer != checkpoint.native.release and options.get("for_deepspeed") is None:
        checkpoint = checkpoint.noting(
            f"DeepSpeed {checkpoint.native.release} is older than we write: writing for {writer}."
        )
    if writer.version > Release.recorded(release.CURRENT).version:
        checkpoint = checkpoint.noting(f"DeepSpeed {writer} is newer than we know: writing as for {release.CURRENT}.")
    if checkpoint.optimizer is None:
        checkpoint = checkpoint.noting("The source has no optimizer state, so only the weights are written.")
    checkpoint = local_positions.for_degree(checkpoint, topology.tp)
    checkpoint = qkv.with_qkv_layout(checkpoint, options.get("qkv_layout"))
    checkpoint = padding.repad(checkpoint, topology.tp, options.get("padded_vocab_size"), options.get("new_rows"))
    checkpoint = optimizer.with_settings(checkpoint, options.get("group_settings"))
    checkpoint = pipeline.restage(
        checkpoint, topology.pp, writer, options.get("pp_partition_method"), options.get("pipeline_parts")
    )
    if (stage or 0) > 1 and checkpoint.native.modules.layers:
        if topology.pp > 1 or not pipeline.can_switch(checkpoint):
            way = "Choose --pp 1 too, or stage 0 or 1." if pipeline.can_switch(checkpoint) else "Choose 0 or 1."
            raise CheckpointError(f"DeepSpeed's pipeline engine does not run under ZeRO stage {stage}. {way}")
        checkpoint = pipeline.switched(checkpoint)
    _check_experts(checkpoint, topology.ep)
    checkpoint = regroup.for_experts(checkpoint, topology.tp, topology.ep)
    checkpoint = optimizer.with_fp32_weights(checkpoint, options.get("keep_fp32"), stage, writer)
    checkpoint = optimizer.for_stage(checkpoint, stage, writer, options.get("sub_group_size"))
    checkpoint = replace(checkpoint, topology=topology).with_native(release=writer)
    loadable.check(source, checkpoint)
    layouts = [(c.topology.tp, c.topology.pp, vocabulary.padded_size(c)) for c in (source, checkpoint)]
    if layouts[0] != layouts[1]:
        checkpoint = without_validation_logits(checkpoint)
    checkpoint = continuation.continued(source, restate(source, checkpoint))
    return checkpoint.losing(*rank_state.losses(source, checkpoint))
