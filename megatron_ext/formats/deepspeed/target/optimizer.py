"""Fits the optimizer's state to another ZeRO stage or DeepSpeed release."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Box
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import Group, LossScale, Settings
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Scalar
from megatron_ext.core.tensors import Zeros
from megatron_ext.engine import measure
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import release, run_state, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import moment_scale
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.trainers.megatron.model import NEOX
from megatron_ext.transforms import group_settings, rename


def _annealed_rate(scheduler: dict[str, Any], decay_tokens: int | None) -> float:
    """The learning rate that Megatron's AnnealingLR had set for the next step."""
    top, floor, done, warmup = (scheduler[key] for key in ("max_lr", "min_lr", "num_steps", "warmup_steps"))
    if warmup > 0 and done <= warmup:
        return float(top * done / warmup)
    if scheduler["decay_style"] == "constant":
        return float(top)
    end = scheduler["decay_steps"]
    if decay_tokens:
        done, warmup, end = scheduler["num_tokens"], scheduler["warmup_tokens"], decay_tokens
    if done > end:
        return float(floor)
    progress = (done - warmup) / (end - warmup)
    left = {"linear": 1 - progress, "cosine": 0.5 * (math.cos(math.pi * progress) + 1)}[scheduler["decay_style"]]
    return float(floor + left * (top - floor))


def _from_args(checkpoint: DeepSpeedCheckpoint, group: Group, step: int) -> Settings | None:
    """A group of apex's FusedAdam as Megatron set it up, for the releases that did not save it."""
    args, model = checkpoint.native.args, checkpoint.native.model
    if not model or model.trainer == NEOX or checkpoint.native.release.since(release.RIGID_STATE):
        return None
    try:
        decayed = any(checkpoint.parameters[name].ndim > 1 for name in group.names)
        settings = {
            "lr": _annealed_rate(checkpoint.native.run["lr_scheduler"], args.get("lr_decay_tokens")),
            "bias_correction": True,
            "betas": (args["adam_beta1"], args["adam_beta2"]),
            "eps": args["adam_eps"],
            "weight_decay": args["weight_decay"] if decayed else 0.0,
            "step": step,
        }
    except (KeyError, TypeError, ZeroDivisionError):
        return None
    return settings if args.get("optimizer") == "adam" and not args.get("cpu_optimizer") else None


def with_settings(checkpoint: DeepSpeedCheckpoint, given: Sequence[Settings] | None) -> DeepSpeedCheckpoint:
    """Fills in what an elastic save leaves out: the groups' settings, and often the step."""
    if not checkpoint.optimizer:
        return checkpoint
    counts, by_name = steps.optimizer_steps(checkpoint), checkpoint.settings_by_name()
    lost = {name for name, settings in by_name.items() if steps.is_lost(checkpoint, name, settings)}
    step = max(counts.values(), default=0)
    if given is not None and any(len(stage) != len(given) for stage in checkpoint.groups):
        raise CheckpointError(
            f"--group-settings has {len(given)} groups, and the optimizer {len(checkpoint.groups[0])}."
        )
    groups: list[list[Group]] = [[] for _ in checkpoint.groups]
    for own, stage in zip(groups, checkpoint.groups):
        for index, group in enumerate(stage):
            settings = group.settings or _from_args(checkpoint, group, step)
            if given is not None:
                settings = group_settings.merged(settings, given[index], index)
                settings |= {"step": step} if "bias_correction" in settings and group.settings is None else {}
            own.append(replace(group, settings=settings))
    in_group = {n for stage in groups for group in stage if "step" in (group.settings or {}) for n in group.names}
    parameters = {
        name: replace(p, scalars={**p.scalars, "step": Scalar(step, FLOAT32)}) if name in lost - in_group else p
        for name, p in checkpoint.parameters.items()
    }
    notes = [f"Adam's step count was not saved. It is taken to be {step}, from the updates made."] if lost else []
    if any(group.settings is None for stage in groups for group in stage):
        notes.append("The learning rate and other group settings were not saved: the job keeps its own.")
    elif given is None and None in by_name.values():
        notes.append("The optimizer's settings were not saved. They are rebuilt from the trainer's arguments.")
    return replace(checkpoint, groups=groups, parameters=parameters).noting(*notes)


def _with_steps(checkpoint: DeepSpeedCheckpoint, writer: Release) -> DeepSpeedCheckpoint:
    """Puts the step where the target release's FusedAdam looks for it. apex always looks in the group."""
    counts, parameters, groups = (
        steps.optimizer_steps(checkpoint),
        dict(checkpoint.parameters),
        checkpoint.groups,
    )
    settings, dropped_step = checkpoint.settings_by_name(), False
    moved = writer.since(release.STEP_IN_STATE) != checkpoint.native.release.since(release.STEP_IN_STATE)
    for name, count in counts.items():
        scalars = dict(parameters[name].scalars)
        if writer.since(release.STEP_IN_STATE):
            scalars |= {"step": Scalar(count)} if writer != checkpoint.native.release and "step" not in scalars else {}
        elif settings[name] is None and scalars.get("step") == Scalar(count, FLOAT32):
            del scalars["step"]
            dropped_step = True
        elif moved and "step" in scalars:
            scalars["step"] = Scalar(count)
        parameters[name] = replace(parameters[name], scalars=scalars)

    def counted(group: Group) -> Group:
        if group.settings is None or "step" not in group.settings or not group.names or group.names[0] not in counts:
            return group
        return replace(group, settings={**group.settings, "step": counts[group.names[0]]})

    if moved and not writer.since(release.STEP_IN_STATE):
        groups = [list(map(counted, stage)) for stage in groups]
    checkpoint = replace(checkpoint, parameters=parameters, groups=groups)
    if not dropped_step:
        return checkpoint
    what = f"DeepSpeed {writer} has no place for Adam's step in this save."
    if checkpoint.native.release.since(release.STEP_IN_STATE):
        return checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, what, "Choose --for-deepspeed 0.6.5 or later."))
    return checkpoint.noting(f"{what} The source has none either. See --for-deepspeed.")


def default_stage(checkpoint: DeepSpeedCheckpoint, pp: int, writer: Release) -> int | None:
    """The source's stage, unless the target cannot run or save it."""
    stage, _optimizer = checkpoint.native.zero_stage, checkpoint.optimizer
    bf16_files = checkpoint.native.zero.form == Form.BF16 and writer.since(release.NO_BF16_FILES_AT_STAGE_0)
    piped_bf16 = pp > 1 and checkpoint.dtype == BFLOAT16 and writer.since(release.NO_BF16_FILES_AT_STAGE_0)
    if stage is not None and ((stage == 0 and (bf16_files or piped_bf16)) or (stage > 1 and pp > 1)):
        return 1
    return stage


def _form(checkpoint: DeepSpeedCheckpoint, old: Form, stage: int, writer: Release) -> Form:
    if stage > 0:
        keeps_bf16 = old == Form.BF16 and stage == 1 and writer.since(release.BF16_AT_STAGE_1)
        return Form.BF16 if keeps_bf16 else Form.ZERO3 if stage == 3 else Form.ZERO
    if checkpoint.dtype not in (FLOAT16, BFLOAT16):
        return Form.PLAIN
    if checkpoint.dtype == BFLOAT16:
        piped = bool(checkpoint.native.modules.layers)
        if not writer.since(release.BF16_OPTIMIZER) and not (old == Form.BF16 and writer == checkpoint.native.release):
            raise CheckpointError(f"DeepSpeed {writer} has no bf16 at stage 0. Choose 0.6.2 or later, or stage 1.")
        if not writer.since(release.NO_BF16_FILES_AT_STAGE_0):
            if piped or old == Form.BF16 or not writer.since(release.BF16_FLAT_STAGE_0):
                return Form.BF16
        elif piped:
            raise CheckpointError(f"DeepSpeed {writer} cannot resume a bf16 pipeline at stage 0. Choose stage 1.")
    if old in (Form.FLAT, Form.SHAPED):
        return old
    settings = next((group.settings for stage_groups in checkpoint.groups for group in stage_groups), None) or {}
    return Form.FLAT if "bias_correction" in settings and "max_coeff" not in settings else Form.SHAPED


def _never_got_a_gradient(parameter: Parameter, reader: Reader) -> bool:
    """By samples of the second moment, which any gradient leaves above zero."""
    if "exp_avg_sq" not in parameter.states or not parameter.numel:
        return False
    parts = [part for part in parameter.value("exp_avg_sq").values() if part.numel]
    if any(measure.sampled_gap([part, Zeros(part.shape, part.dtype)], 64, reader).count for part in parts):
        return False
    return not any(
        measure.gap([part, Zeros(part.shape, part.dtype)], measure.windows(Box.whole(part.shape)), reader).count
        for part in parts
    )


def _frozen_in_buffers(checkpoint: DeepSpeedCheckpoint, stage: int, writer: Release) -> list[Loss]:
    """Old releases kept frozen parameters in the flat buffers if they were given to the optimizer."""
    kept_them = not checkpoint.native.release.since((0, 8, 0) if checkpoint.native.zero_stage == 3 else (0, 6, 1))
    if checkpoint.native.model or not kept_them or not writer.since((0, 8, 0) if stage == 3 else (0, 6, 1)):
        return []
    with Reader() as reader:
        idle = [name for name, p in checkpoint.parameters.items() if _never_got_a_gradient(p, reader)]
    if not idle or len(idle) == sum("exp_avg_sq" in p.states for p in checkpoint.parameters.values()):
        return []
    what = (
        f"{some(idle)} never got a gradient. Stage {checkpoint.native.zero_stage} of DeepSpeed {checkpoint.native.release} kept "
        f"frozen parameters in the optimizer, and stage {stage} of {writer} does not: if these are frozen, the sizes "
        "will not match on loading."
    )
    return [Loss(LossName.UNKNOWN_LAYOUT, what, "Name the frozen ones with 'edit --freeze'.")]


def with_fp32_weights(
    checkpoint: DeepSpeedCheckpoint, patterns: str | Sequence[str] | None, stage: int | None, writer: Release
) -> DeepSpeedCheckpoint:
    """Stage 3 gives each dtype sub-groups of its own. Other stages cast all parameters alike, and cannot tell."""
    if not patterns:
        return checkpoint.noting(*_fp32_adapters_note(checkpoint, stage, writer))
    if stage != 3 or not writer.since(release.ALIGNMENT_PADDINGS):
        raise CheckpointError("--keep-fp32 is for stage 3 of DeepSpeed 0.20 and later. Leave it out.")
    parameters = dict(checkpoint.parameters)
    for name in rename.selected(patterns, [*parameters, *checkpoint.aliases]):
        parameter = parameters[name := checkpoint.aliases.get(name, name)]
        if parameter.holds_numbers:
            parameters[name] = parameter.derived(WEIGHT, parameter.best, FLOAT32)
    return replace(checkpoint, parameters=parameters)


def _fp32_adapters_note(checkpoint: DeepSpeedCheckpoint, stage: int | None, writer: Release) -> list[str]:
    if stage != 3 or checkpoint.native.zero_stage == 3 or not writer.since(release.ALIGNMENT_PADDINGS):
        return []
    for group in (group for own in checkpoint.groups for group in own):
        adapters = [name for name in group.names if ".lora_" in name and checkpoint.parameters[name].dtype() != FLOAT32]
        if 0 < len(adapters) < len(group.names):
            return [
                "If your stage 3 job builds its model under zero.Init, as transformers does, PEFT keeps the LoRA "
                "weights in fp32 and DeepSpeed will refuse this layout. Then pass --keep-fp32 '.*lora_.*'."
            ]
    return []


def _for_stage_3(checkpoint: DeepSpeedCheckpoint, writer: Release) -> DeepSpeedCheckpoint:
    """Stage 3 has no parameter in `module`. It restores those that are not trained only if they are frozen."""
    if checkpoint.native.modules.experts:
        raise CheckpointError("DeepSpeed-MoE does not run under stage 3. Choose 0, 1 or 2.")
    parameters = checkpoint.parameters
    frozen = [name for name, parameter in parameters.items() if parameter.kind == Kind.FROZEN]
    if frozen and not writer.since(release.FROZEN_FRAGMENTS):
        raise CheckpointError(
            f"Stage 3 of DeepSpeed {writer} has no place for frozen weights, so {some(frozen)} would be lost. "
            "Pass --for-deepspeed 0.9.1 or later."
        )
    if frozen and checkpoint.excluded is not None and (checkpoint.native.zero_stage or 0) >= 2:
        raise CheckpointError(
            f"Stage 3 restores all frozen weights or none. This save left its own out, so it cannot hold "
            f"{some(frozen)}. Choose --zero-stage 2, or leave them out too with 'edit --drop'."
        )
    if unfrozen := [name for name in frozen if parameters[name].needs_gradient]:
        what = f"{some(unfrozen)} is neither trained nor frozen, and stage 3 would leave it at its initial values."
        remedy = "Set requires_grad=False on it in the job, and say so with 'edit --freeze'."
        checkpoint = checkpoint.losing(Loss(LossName.FROZEN_WEIGHTS, what, remedy))
    elif frozen and (checkpoint.native.zero_stage or 0) < 2:
        checkpoint = checkpoint.noting(
            f"Stage 3 restores {some(frozen, 3)} only if your job sets requires_grad=False on them."
        )
    if unsure := [name for name, parameter in parameters.items() if parameter.kind == Kind.UNTRAINED]:
        return checkpoint.noting(
            f"{some(unsure)}: taken for buffers. If any is a frozen parameter, use 'edit --freeze'."
        )
    return checkpoint


def for_stage(
    checkpoint: DeepSpeedCheckpoint, stage: int | None, writer: Release, sub_group_size: int | None
) -> DeepSpeedCheckpoint:
    optimizer = checkpoint.optimizer
    old_form = checkpoint.native.zero.form
    if optimizer is None or old_form is None or stage is None:
        if stage == 3:
            raise CheckpointError("Stage 3 keeps its weights in the optimizer files, and there is no optimizer state.")
        return checkpoint.with_native(zero_stage=stage)
    form = _form(checkpoint, old_form, stage, writer)
    notes = []
    checkpoint = checkpoint.losing(*_frozen_in_buffers(checkpoint, stage, writer))
    if checkpoint.native.zero.merged_order and stage != 3:
        checkpoint = checkpoint.losing(checkpoint.native.zero.merged_order)
    if form != Form.ZERO and any(group.settings is None for own in checkpoint.groups for group in own):
        raise CheckpointError(
            f"Stage {stage} restores the learning rate and other settings from the checkpoint, and this elastic save "
            "has none. Give them with --group-settings, or use to-universal, where the job keeps its own."
        )
    kinds = {name: parameter.kind for name, parameter in checkpoint.parameters.items()}
    if stage == 3:
        checkpoint = _for_stage_3(checkpoint, writer)
    if form != old_form and form in (Form.FLAT, Form.SHAPED):
        notes.append(f"Stage 0 is laid out for {'' if form == Form.FLAT else 'an optimizer other than '}FusedAdam.")
    scale = optimizer.loss_scale
    if checkpoint.dtype == FLOAT16 and scale is None:
        scale = loss_scale.from_config(run_state.config_of(checkpoint.native.run))
    elif checkpoint.dtype != FLOAT16 and stage == 0 and form != old_form:
        scale = LossScale(1.0, dynamic=False) if form == Form.SHAPED else None  # its loader wants one
    keeps_empty = form in (Form.ZERO3, Form.PLAIN)
    groups = [
        [g for g in own if keeps_empty or any(kinds[n] == Kind.TRAINABLE for n in g.names)] for own in checkpoint.groups
    ]
    if not all(groups):
        raise CheckpointError("A pipeline stage would have nothing to train, which DeepSpeed cannot run.")
    checkpoint = replace(checkpoint, optimizer=replace(optimizer, loss_scale=scale))
    checkpoint = moment_scale.rescaled(checkpoint, moment_scale.is_unscaled(checkpoint, stage, writer))
    zero = checkpoint.native.zero
    aligned = zero.aligned and writer.since(release.ALIGNMENT_PADDINGS)
    zero = replace(zero, form=form, aligned=aligned, sub_group_size=sub_group_size or zero.sub_group_size)
    result = replace(checkpoint, groups=groups).with_native(zero=zero, zero_stage=stage)
    return _with_steps(result, writer).noting(*notes)
