"""Takes a checkpoint to another topology, ZeRO stage and release, refusing what cannot be."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.autoep import limits as autoep_limits
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import (
    continuation,
    empty_parameters,
    entry_order,
    expert_groups,
    fp32_weights,
    job_settings,
    loadable,
    local_positions,
    moment_scale,
    muon_order,
    padding,
    pipeline,
    precision,
    qkv,
    rank_state,
    special_state,
    validation_logits,
    zero_stages,
)
from megatron_ext.formats.deepspeed.target.optimizer_settings import with_settings
from megatron_ext.formats.deepspeed.target.run_state_writer import with_run_state
from megatron_ext.formats.deepspeed.zero import zenflow
from megatron_ext.formats.deepspeed.zero.write import trained_names
from megatron_ext.options import ReshapeOptions
from megatron_ext.transforms import optimizer_state, tensor_parallel, vocabulary


def retarget(source: DeepSpeedCheckpoint, options: ReshapeOptions) -> DeepSpeedCheckpoint:
    """The checkpoint that the job which `options` describe would have saved. Replicas must have been resolved."""
    topology = topology_for(source, options)
    target_release = release_for(source, options.get("for_deepspeed"))
    zero_stage = options.get("zero_stage")
    if zero_stage is None:
        dtype = precision.dtype_for(source, options.get("dtype"))
        zero_stage = zero_stages.default_stage(source, topology.pp, dtype, target_release)

    # Until the end of this block, `target` still has the source's topology and release. The steps rely on that.
    target = optimizer_state.carried_over(source, _keeps_entries(source, topology, zero_stage), minds_order=False)
    target = _noting_defaults(target, options, zero_stage, target_release)
    target = precision.with_dtype(target, options.get("dtype"))
    has_unscaled_moments = target.dtype == source.dtype and moment_scale.has_unscaled_moments(source)
    target = local_positions.for_degree(target, topology.tp)
    target = qkv.with_qkv_layout(target, options.get("qkv_layout"))
    target = padding.repad(target, topology.tp, options.get("padded_vocab_size"), options.get("new_rows"))
    target = with_settings(target, options.get("group_settings"))
    target = pipeline.restage(
        target, topology.pp, target_release, options.get("pp_partition_method"), options.get("pipeline_parts")
    )
    target = pipeline.for_zero_stage(target, topology.pp, zero_stage)
    _check_experts_train_alike(target, topology.ep)
    target = expert_groups.regrouped(target, topology.tp, topology.ep, options.get("expert_group_size"))
    target = fp32_weights.kept(target, options.get("keep_fp32"), zero_stage, target_release)
    if zero_stage == 3:
        target = target.losing(*zenflow.dropped_updates(source))
    target = zero_stages.for_stage(target, zero_stage, target_release, options.get("sub_group_size"))
    needs_unscaled_moments = moment_scale.is_unscaled(target, zero_stage, target_release)
    target = moment_scale.rescaled(target, has_unscaled_moments, needs_unscaled_moments)
    target = replace(target, topology=topology).with_native(release=target_release)
    target = muon_order.as_job_sorts(source, target, options.get("zero_init"))
    target = special_state.for_target(source, target, may_copy=not options.get("replicas"))
    loadable.check(source, target)
    target = autoep_limits.checked(source, target)
    target = empty_parameters.listed_for_job(source, target)
    target = entry_order.checked(source, target)

    # The tensors are in place. What is left is the run state of each rank.
    if not _has_same_logits(source, target):
        target = validation_logits.left_out(target)
    target = with_run_state(source, target)
    target = continuation.continued(source, target)
    target = target.noting(*job_settings.notes(source, target))
    return target.losing(*rank_state.losses(source, target))


def for_universal(checkpoint: DeepSpeedCheckpoint, qkv_layout: str | None) -> DeepSpeedCheckpoint:
    """The checkpoint as a universal folder holds it.

    The model files keep the source's topology, as DeepSpeed's converter has them. Experts are all listed.
    """
    source = special_state.for_universal(optimizer_state.carried_over(checkpoint))
    source = moment_scale.at_true_size(source)
    source = source.losing(*zenflow.dropped_updates(source))
    if zenflow.has_transposed_masters(source):
        source = source.losing(Loss(LossName.UNKNOWN_LAYOUT, Note.of("zenflow-loaded-untransposed")))

    topology = replace(source.topology, ep=1)
    target = qkv.with_qkv_layout(source, qkv_layout)
    target = with_settings(target, None)
    target = expert_groups.regrouped(target, topology.tp, topology.ep)
    target = _without_untrained_groups(target)
    target = replace(target, topology=topology).with_native(release=release_for(source, None))
    target = with_run_state(source, target)
    target = validation_logits.left_out(target)
    target = target.noting(*job_settings.notes_for_any_topology(source))
    return target.losing(*rank_state.losses(source, None))


def release_for(checkpoint: DeepSpeedCheckpoint, requested: str | None) -> Release:
    """The release to write for: the one that the user named, else the source's or the oldest that we write."""
    if requested is not None:
        return Release.requested(requested)
    if checkpoint.native.release.since(release.OLDEST_WRITTEN):
        return checkpoint.native.release
    return Release.recorded("0.6.0")


def topology_for(checkpoint: DeepSpeedCheckpoint, options: ReshapeOptions) -> Topology:
    """The source's degrees with the user's on top. Checks all that can be checked without reading a tensor."""
    topology = checkpoint.topology.with_degrees(_requested_degrees(options))
    if options.get("sub_group_size") is not None:
        _check_count("--sub-group-size", options.get("sub_group_size"))
    if options.get("zero_stage") not in (None, 0, 1, 2, 3):
        raise CheckpointError(f"There is no ZeRO stage {options.get('zero_stage')}. Choose 0, 1, 2 or 3.")
    tensor_parallel.check(checkpoint, topology.tp)
    _check_expert_degree(checkpoint, topology)
    return topology


def valid_expert_degrees(checkpoint: DeepSpeedCheckpoint, dp: int) -> list[int]:
    """The EP degrees at which the model runs with this DP."""
    if checkpoint.native.modules.stacked:
        return autoep_limits.valid_degrees(checkpoint, dp)
    if not checkpoint.native.modules.experts:
        return [1]
    expert_counts = Experts(checkpoint.parameters).counts.values()
    degrees = []
    for ep in range(1, max(expert_counts, default=1) + 1):
        # A layer with fewer experts than EP ranks spreads them over only that many.
        divides_experts = all(count % min(ep, count) == 0 for count in expert_counts)
        if dp % ep == 0 and divides_experts:
            degrees.append(ep)
    return degrees


def _requested_degrees(options: ReshapeOptions) -> dict[str, int]:
    """By the fields of Topology. Boundaries of stages imply their number."""
    pp = options.get("pp")
    boundaries = options.get("pipeline_parts")
    if pp is None and boundaries:
        pp = len(boundaries) - 1
    degrees = {"tp": options.get("tp"), "pp": pp, "dp": options.get("dp"), "ep": options.get("ep")}
    return {name: degree for name, degree in degrees.items() if degree is not None}


def _check_count(flag: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise CheckpointError(f"{flag} must be a whole number of 1 or more, not {value}.")


def _check_expert_degree(checkpoint: DeepSpeedCheckpoint, topology: Topology) -> None:
    valid = valid_expert_degrees(checkpoint, topology.dp)
    if topology.ep in valid:
        return
    if checkpoint.native.modules.has_experts:
        reason = f"it must divide DP={topology.dp} and the experts"
    else:
        reason = "there are no experts"
    raise CheckpointError(f"Cannot use EP={topology.ep}: {reason}. Choose --ep {choices(valid)}.")


def _check_experts_train_alike(checkpoint: DeepSpeedCheckpoint, ep: int) -> None:
    """Every EP rank must train the same parameters, by the names that they have on their own rank."""
    experts = Experts(checkpoint.parameters)
    trained = [name for name, parameter in checkpoint.parameters.items() if parameter.moments]
    local_names_by_rank = []
    for ep_rank in range(ep):
        names = experts.held(trained, ep, ep_rank)
        local_names_by_rank.append({experts.local(name, ep, ep_rank) for name in names})

    differing: list[str] = []
    for local_names in local_names_by_rank:
        differing.extend(local_names ^ local_names_by_rank[0])
    if differing:
        raise CheckpointError(
            f"Only some EP ranks would train their {some(sorted(differing), 2)}, and DeepSpeed saves one layout for "
            "all. Freeze the same experts on every rank, or choose --ep 1."
        )


def _keeps_entries(source: DeepSpeedCheckpoint, topology: Topology, zero_stage: int | None) -> bool:
    """Whether the target's optimizer lists the parameters as the source's does, whatever that order is."""
    only_dp_changes = replace(topology, dp=source.topology.dp) == source.topology
    return only_dp_changes and zero_stage == source.native.zero_stage


def _noting_defaults(
    checkpoint: DeepSpeedCheckpoint, options: ReshapeOptions, zero_stage: int | None, target_release: Release
) -> DeepSpeedCheckpoint:
    """Tells of each way in which the target is not what the user may expect."""
    source_stage = checkpoint.native.zero_stage
    source_release = checkpoint.native.release
    notes = []
    if options.get("zero_stage") is None and zero_stage != source_stage:
        notes.append(Note.of("zero-stage-changed", source_stage=source_stage, target_stage=zero_stage))
    if options.get("for_deepspeed") is None and target_release != source_release and checkpoint.native.ranks:
        notes.append(Note.of("release-too-old", source_release=str(source_release), target_release=str(target_release)))
    if target_release.version > Release.recorded(release.CURRENT).version:
        notes.append(Note.of("release-too-new", target_release=str(target_release), newest_known=release.CURRENT))
    if checkpoint.optimizer is None:
        notes.append(Note.of("only-weights-written"))
    return checkpoint.noting(*notes)


def _has_same_logits(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    """Whether each rank of the target computes the logits that the source's rank of that number did."""
    return (
        source.dtype == target.dtype
        and source.topology.tp == target.topology.tp
        and source.topology.pp == target.topology.pp
        and vocabulary.padded_size(source) == vocabulary.padded_size(target)
    )


def _without_untrained_groups(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    groups_by_stage = []
    for groups in checkpoint.groups:
        groups_by_stage.append([group for group in groups if trained_names(checkpoint, group)])
    return replace(checkpoint, groups=groups_by_stage)
