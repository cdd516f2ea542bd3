"""Takes a checkpoint to another topology, ZeRO stage and release, refusing what cannot be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megatron_ext import limits, release
from megatron_ext.errors import CheckpointError, choices, some
from megatron_ext.formats.checkpoint import Checkpoint, Settings, Topology
from megatron_ext.formats.experts import Experts
from megatron_ext.formats.zero import zenflow
from megatron_ext.formats.zero.write import trained
from megatron_ext.losses import Loss, LossName
from megatron_ext.release import Release
from megatron_ext.transforms import (
    continuation,
    loadable,
    local_positions,
    moment_scale,
    optimizer,
    pipeline,
    rank_state,
    regroup,
    tensor_parallel,
    vocabulary,
)
from megatron_ext.transforms.restate import restate, without_validation_logits


@dataclass(frozen=True)
class Target:
    """What the user asked for. None keeps the source's."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None
    zero_stage: int | None = None
    for_deepspeed: str | None = None
    qkv_layout: str | None = None
    padded_vocab_size: int | str | None = None
    new_rows: str | None = None
    pp_partition_method: str | None = None
    pipeline_parts: Sequence[int] | None = None
    sub_group_size: int | None = None
    group_settings: Sequence[Settings] | None = None
    keep_fp32: str | Sequence[str] | None = None


def writer_for(checkpoint: Checkpoint, requested: str | None) -> Release:
    if requested is not None:
        return Release.requested(requested)
    return checkpoint.release if checkpoint.release.since(release.OLDEST_WRITTEN) else Release.recorded("0.6.0")


def valid_expert_degrees(checkpoint: Checkpoint, dp: int) -> list[int]:
    counts = Experts(checkpoint.parameters).counts.values() if checkpoint.modules.experts else [1]
    return [ep for ep in range(1, max(counts) + 1) if dp % ep == 0 and all(n % min(ep, n) == 0 for n in counts)]


def topology_for(checkpoint: Checkpoint, target: Target) -> Topology:
    """Checks all that can be checked without reading a tensor."""
    degrees = {key: getattr(target, key) for key in ("tp", "pp", "dp", "ep")}
    if target.pp is None and target.pipeline_parts:
        degrees["pp"] = len(target.pipeline_parts) - 1
    for key, degree in {**degrees, "sub-group-size": target.sub_group_size}.items():
        if degree is not None and (type(degree) is not int or degree < 1):
            raise CheckpointError(f"--{key} must be a whole number of 1 or more, not {degree}.")
    topology = replace(checkpoint.topology, **{key: degree for key, degree in degrees.items() if degree is not None})
    if topology.gpus > limits.RANKS:
        raise CheckpointError(f"{topology} is {topology.gpus} GPUs, over the limit of {limits.RANKS}.")
    if target.zero_stage not in (None, 0, 1, 2, 3):
        raise CheckpointError(f"There is no ZeRO stage {target.zero_stage}. Choose 0, 1, 2 or 3.")
    tensor_parallel.check(checkpoint, topology.tp)
    if topology.ep not in (valid := valid_expert_degrees(checkpoint, topology.dp)):
        why = (
            f"it must divide DP={topology.dp} and the experts" if checkpoint.modules.experts else "there are no experts"
        )
        raise CheckpointError(f"Cannot use EP={topology.ep}: {why}. Choose --ep {choices(valid)}.")
    return topology


def check_optimizer(checkpoint: Checkpoint, keeps_entries: bool = False) -> Checkpoint:
    """For a job that carries the optimizer's state over: refuses what cannot be, and records what would be lost.

    `keeps_entries`: the target numbers its entries as the source does, so it does not matter whose they are.
    """
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return checkpoint
    if optimizer.obstacle:
        raise CheckpointError(optimizer.obstacle)
    if optimizer.assumed_order and not keeps_entries:
        checkpoint = checkpoint.losing(optimizer.assumed_order)
    return checkpoint.losing(*optimizer.losses)


def _check_experts(checkpoint: Checkpoint, ep: int) -> None:
    experts, trainable = Experts(checkpoint.parameters), [n for n, p in checkpoint.parameters.items() if p.moments]
    local = [{experts.local(name, ep, rank) for name in experts.held(trainable, ep, rank)} for rank in range(ep)]
    if odd := sorted(name for own in local for name in own ^ local[0]):
        raise CheckpointError(
            f"Only some EP ranks would train their {some(odd, 2)}, and DeepSpeed saves one layout for all. "
            "Freeze the same experts on every rank, or choose --ep 1."
        )


def _keeps_entries(source: Checkpoint, topology: Topology, stage: int | None) -> bool:
    """Whether the target's optimizer lists the parameters as the source's does, whatever that order is."""
    same_shards = replace(topology, dp=source.topology.dp) == source.topology
    return same_shards and stage == source.zero_stage


def for_universal(checkpoint: Checkpoint, qkv_layout: str | None) -> Checkpoint:
    """The model files keep the source's topology, as DeepSpeed's converter has them. Experts are all listed."""
    checkpoint = moment_scale.rescaled(check_optimizer(checkpoint), unscaled_target=False)
    if zenflow.is_configured(checkpoint):
        what = "DeepSpeed's universal loader would give a job with ZenFlow at stage 3 its matrices untransposed."
        checkpoint = checkpoint.losing(Loss(LossName.UNKNOWN_LAYOUT, what, "Use reshape, or load without ZenFlow."))
    source, topology = checkpoint, replace(checkpoint.topology, ep=1)
    checkpoint = tensor_parallel.with_qkv_layout(checkpoint, qkv_layout)
    checkpoint = regroup.for_experts(optimizer.with_settings(checkpoint, None), topology.tp, 1)
    groups = [[group for group in stage if trained(checkpoint, group)] for stage in checkpoint.groups]
    checkpoint = restate(
        source, replace(checkpoint, topology=topology, groups=groups, release=writer_for(source, None))
    )
    return without_validation_logits(checkpoint).losing(*rank_state.losses(source, None))


def retarget(checkpoint: Checkpoint, target: Target) -> Checkpoint:
    """Replicas must have been resolved."""
    source = checkpoint
    topology = topology_for(source, target)
    writer = writer_for(source, target.for_deepspeed)
    stage = optimizer.default_stage(checkpoint, topology.pp, writer) if target.zero_stage is None else target.zero_stage
    checkpoint = check_optimizer(checkpoint, keeps_entries=_keeps_entries(source, topology, stage))
    if target.zero_stage is None and stage != checkpoint.zero_stage:
        checkpoint = checkpoint.noting(
            f"The target cannot resume at stage {checkpoint.zero_stage}: writing stage {stage}."
        )
    if checkpoint.ranks and writer != checkpoint.release and target.for_deepspeed is None:
        checkpoint = checkpoint.noting(f"DeepSpeed {checkpoint.release} is older than we write: writing for {writer}.")
    if writer.version > Release.recorded(release.CURRENT).version:
        checkpoint = checkpoint.noting(f"DeepSpeed {writer} is newer than we know: writing as for {release.CURRENT}.")
    if checkpoint.optimizer is None:
        checkpoint = checkpoint.noting("The source has no optimizer state, so only the weights are written.")
    checkpoint = local_positions.for_degree(checkpoint, topology.tp)
    checkpoint = tensor_parallel.with_qkv_layout(checkpoint, target.qkv_layout)
    checkpoint = vocabulary.repad(checkpoint, topology.tp, target.padded_vocab_size, target.new_rows)
    checkpoint = optimizer.with_settings(checkpoint, target.group_settings)
    checkpoint = pipeline.restage(checkpoint, topology.pp, writer, target.pp_partition_method, target.pipeline_parts)
    if (stage or 0) > 1 and checkpoint.modules.layers:
        if topology.pp > 1 or not pipeline.can_switch(checkpoint):
            way = "Choose --pp 1 too, or stage 0 or 1." if pipeline.can_switch(checkpoint) else "Choose 0 or 1."
            raise CheckpointError(f"DeepSpeed's pipeline engine does not run under ZeRO stage {stage}. {way}")
        checkpoint = pipeline.switched(checkpoint)
    _check_experts(checkpoint, topology.ep)
    checkpoint = regroup.for_experts(checkpoint, topology.tp, topology.ep)
    checkpoint = optimizer.with_fp32_weights(checkpoint, target.keep_fp32, stage, writer)
    checkpoint = optimizer.for_stage(checkpoint, stage, writer, target.sub_group_size)
    checkpoint = replace(checkpoint, topology=topology, release=writer)
    loadable.check(source, checkpoint)
    layouts = [(c.topology.tp, c.topology.pp, vocabulary.padded_size(c)) for c in (source, checkpoint)]
    if layouts[0] != layouts[1]:
        checkpoint = without_validation_logits(checkpoint)
    checkpoint = continuation.continued(source, restate(source, checkpoint))
    return checkpoint.losing(*rank_state.losses(source, checkpoint))
