"""Fits the optimizer's state to another ZeRO stage or DeepSpeed release."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, LossScale
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import frozen_weights, step_counts
from megatron_ext.formats.deepspeed.target.optimizer_settings import all_groups, lacks_settings
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.formats.deepspeed.zero.write import trained_names


def default_stage(source: DeepSpeedCheckpoint, pp: int, dtype: DType, target_release: Release) -> int | None:
    """The source's ZeRO stage, unless the target cannot run or save it."""
    zero_stage = source.native.zero_stage
    if zero_stage is None:
        return None
    if zero_stage > 1 and pp > 1:
        return 1
    needs_bf16_optimizer = dtype == BFLOAT16 and (pp > 1 or source.native.zero.form == Form.BF16)
    if zero_stage == 0 and needs_bf16_optimizer and target_release.since(release.NO_BF16_FILES_AT_STAGE_0):
        return 1
    return zero_stage


def for_stage(
    checkpoint: DeepSpeedCheckpoint, zero_stage: int | None, target_release: Release, sub_group_size: int | None
) -> DeepSpeedCheckpoint:
    """The checkpoint with its optimizer as this ZeRO stage of that release keeps it."""
    optimizer = checkpoint.optimizer
    source_zero = checkpoint.native.zero
    if optimizer is None or source_zero.form is None or zero_stage is None:
        if zero_stage == 3:
            raise CheckpointError("Stage 3 keeps its weights in the optimizer files, and there is no optimizer state.")
        return checkpoint.with_native(zero_stage=zero_stage)

    form = _form(checkpoint, zero_stage, target_release)
    checkpoint = checkpoint.losing(*frozen_weights.left_in_buffers(checkpoint, zero_stage, target_release))
    if source_zero.order_unknown and zero_stage != 3:
        checkpoint = checkpoint.losing(source_zero.order_unknown)
    if form != Form.ZERO and lacks_settings(checkpoint):
        raise CheckpointError(
            f"Stage {zero_stage} restores the learning rate and other settings from the checkpoint, and this elastic "
            "save has none. Give them with --group-settings, or use to-universal, where the job keeps its own."
        )
    if zero_stage == 3:
        if checkpoint.native.modules.experts:
            raise CheckpointError("DeepSpeed-MoE does not run under stage 3. Choose 0, 1 or 2.")
        checkpoint = frozen_weights.for_stage_3(checkpoint, target_release)
    groups = _groups_kept_by(checkpoint, form)

    scale = _loss_scale(checkpoint, optimizer.loss_scale, zero_stage, form)
    checkpoint = replace(checkpoint, optimizer=replace(optimizer, loss_scale=scale))

    zero = replace(
        source_zero,
        form=form,
        aligned=source_zero.aligned and target_release.since(release.ALIGNMENT_PADDINGS),
        sub_group_size=sub_group_size or source_zero.sub_group_size,
    )
    checkpoint = replace(checkpoint, groups=groups).with_native(zero=zero, zero_stage=zero_stage)
    checkpoint = step_counts.for_release(checkpoint, target_release)
    if form == Form.FLAT and source_zero.form != Form.FLAT:
        return checkpoint.noting(Note.of("stage-0-for-fused-adam"))
    if form == Form.SHAPED and source_zero.form != Form.SHAPED:
        return checkpoint.noting(Note.of("stage-0-not-for-fused-adam"))
    return checkpoint


def _form(checkpoint: DeepSpeedCheckpoint, zero_stage: int, target_release: Release) -> Form:
    """The class that will wrap the optimizer in the target's job."""
    source_form = checkpoint.native.zero.form
    if zero_stage == 3:
        return Form.ZERO3
    keeps_bf16_optimizer = source_form == Form.BF16 and checkpoint.dtype == BFLOAT16
    if zero_stage == 1 and keeps_bf16_optimizer and target_release.since(release.BF16_AT_STAGE_1):
        return Form.BF16
    if zero_stage > 0:
        return Form.ZERO

    if checkpoint.dtype not in (FLOAT16, BFLOAT16):
        return Form.PLAIN
    if checkpoint.dtype == BFLOAT16 and _has_bf16_optimizer_at_stage_0(checkpoint, target_release):
        return Form.BF16
    if source_form in (Form.FLAT, Form.SHAPED):
        return source_form
    return Form.FLAT if _is_fused_adam(checkpoint) else Form.SHAPED


def _has_bf16_optimizer_at_stage_0(checkpoint: DeepSpeedCheckpoint, target_release: Release) -> bool:
    """Whether a bf16 job would use BF16_Optimizer there. Refuses a release that cannot run the job at all."""
    source_had_it = checkpoint.native.zero.form == Form.BF16
    ran_so = source_had_it and target_release == checkpoint.native.release
    if not target_release.since(release.BF16_OPTIMIZER) and not ran_so:
        raise CheckpointError(f"DeepSpeed {target_release} has no bf16 at stage 0. Choose 0.6.2 or later, or stage 1.")
    is_pipeline = bool(checkpoint.native.modules.layers)
    if target_release.since(release.NO_BF16_FILES_AT_STAGE_0):
        if is_pipeline:
            raise CheckpointError(
                f"DeepSpeed {target_release} cannot resume a bf16 pipeline at stage 0. Choose stage 1."
            )
        return False
    return is_pipeline or source_had_it or not target_release.since(release.BF16_FLAT_STAGE_0)


def _is_fused_adam(checkpoint: DeepSpeedCheckpoint) -> bool:
    """By the first group's settings. FusedLamb has bias_correction too, and max_coeff besides."""
    groups = all_groups(checkpoint)
    if not groups or not groups[0].settings:
        return False
    return "bias_correction" in groups[0].settings and "max_coeff" not in groups[0].settings


def _groups_kept_by(checkpoint: DeepSpeedCheckpoint, form: Form) -> list[list[Group]]:
    """Only stage 3 and a bare torch optimizer keep a group that has nothing to train."""
    keeps_empty = form in (Form.ZERO3, Form.PLAIN)
    groups_by_stage = []
    for groups in checkpoint.groups:
        kept = [group for group in groups if keeps_empty or trained_names(checkpoint, group)]
        if not kept:
            raise CheckpointError("A pipeline stage would have nothing to train, which DeepSpeed cannot run.")
        groups_by_stage.append(kept)
    return groups_by_stage


def _loss_scale(
    checkpoint: DeepSpeedCheckpoint, saved: LossScale | None, zero_stage: int, form: Form
) -> LossScale | None:
    if checkpoint.dtype == FLOAT16:
        if saved is None:
            return loss_scale.from_config(run_state.config_of(checkpoint.native.run))
        return saved
    if zero_stage != 0 or form == checkpoint.native.zero.form:
        return saved
    if form == Form.SHAPED:  # its loader wants one
        return LossScale(1.0, dynamic=False)
    return None
