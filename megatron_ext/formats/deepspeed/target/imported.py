"""A known model or run from another format, as the save of Megatron-DeepSpeed or GPT-NeoX."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from megatron_ext.core import quoting
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, DType
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import release, save_directory, side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import first_save, launch
from megatron_ext.formats.protocol import LaidOut, LaunchAdvice, Target
from megatron_ext.options import ImportOptions, ReshapeOptions
from megatron_ext.storage.files import copy_file
from megatron_ext.trainers.megatron import arguments, choice, run
from megatron_ext.trainers.megatron.model import BIGSCIENCE, BLOCKED, DEEPSPEEDAI, NEOX, QKV_LAYOUTS
from megatron_ext.transforms import group_settings, optimizer_state

# With these the trainer takes the weights, and keeps its own optimizer settings, scheduler and seeds.
_FIRST_LAUNCH_FLAGS = {
    DEEPSPEEDAI: ["--finetune"],
    BIGSCIENCE: ["--finetune", "--no-load-optim", "--override-lr-scheduler"],
}
_SCHEDULER_WORDS = {DEEPSPEEDAI: "opt_param-scheduler", BIGSCIENCE: "lr-scheduler"}


def _usual_release(trainer: str, dtype: DType) -> str:
    """The release of DeepSpeed that the trainer is usually run with."""
    if trainer == BIGSCIENCE:  # it needs torch 1, which today's DeepSpeed refuses
        return "0.6.3" if dtype == BFLOAT16 else "0.6.0"
    if trainer == NEOX:  # version 2.0 runs on DeeperSpeed 0.8.3
        return "0.8.3"
    return release.CURRENT


def _has_blocked_qkv(architecture: Architecture, trainer: str, options: ImportOptions) -> bool:
    """By default as the fork's latest commit wants it, unless that cannot run the model: it has lost rotary too."""
    layout = options.get("qkv_layout")
    is_possible = trainer == DEEPSPEEDAI and not architecture.grouped_query
    is_rotary = architecture.positions == "rotary"
    if layout is None:
        return is_possible and not is_rotary
    if layout not in QKV_LAYOUTS:
        raise CheckpointError(f"--qkv-layout takes {choices(QKV_LAYOUTS)}, not {layout}.")
    if layout != BLOCKED:
        return False
    if not is_possible:
        raise CheckpointError(
            "Only the deepspeedai fork has the blocked QKV layout, and not for grouped-query attention."
        )
    runs_as_pipeline = (options.get("zero_stage") or 0) < 2
    if is_rotary and runs_as_pipeline:
        raise CheckpointError(
            "The commits of the fork that have the blocked QKV layout cannot run rotary positions in a pipeline. "
            "Leave --qkv-layout out."
        )
    return True


def _job(model: Checkpoint, trainer: str, adam: run.Adam | None, options: ImportOptions) -> first_save.Job:
    assert model.architecture
    dtype = choice.training_dtype(model, options.get("dtype"))
    return first_save.Job(
        trainer=trainer,
        dtype=dtype,
        zero_stage=0 if options.get("zero_stage") == 0 else 1,  # a higher stage is reached by reshaping this save
        has_blocked_qkv=_has_blocked_qkv(model.architecture, trainer, options),
        release=Release.requested(options.get("for_deepspeed") or _usual_release(trainer, dtype)),
        adam=adam,
    )


def _with_schedule_for(model: Checkpoint, adam: run.Adam | None, trainer: str) -> tuple[Checkpoint, run.Adam | None]:
    if adam is None or not adam.keeps_schedule or first_save.scheduler(model, trainer, adam):
        return model, adam
    lost = Loss(LossName.SCHEDULER, Note.of("schedule-has-no-counterpart"))
    return model.losing(lost), replace(adam, keeps_schedule=False)


def _as_yaml(settings: Mapping[str, Any], separator: str = " ") -> str:
    """Flat settings as JSON that PyYAML reads alike. It takes 1e-05 for a string, and 1.0e-05 for a number."""
    items = []
    for key, value in settings.items():
        text = quoting.json_line(value)
        if isinstance(value, float) and "." not in text:
            text = text.replace("e", ".0e")
        items.append(f"{json.dumps(key)}: {text}")
    return "{" + f",{separator}".join(items) + "}"


def _neox_settings(checkpoint: DeepSpeedCheckpoint, model: Checkpoint) -> dict[str, Any]:
    """The YAML config with which GPT-NeoX builds the checkpoint's model."""
    settings = dict(checkpoint.native.args)
    for not_a_setting in ("padded_vocab_size", "checkpoint_version"):
        settings.pop(not_a_setting, None)
    settings["model_parallel_size"] = checkpoint.topology.tp
    settings["pipe_parallel_size"] = checkpoint.topology.pp
    settings["precision"] = {"float32": "fp32", "float16": "fp16"}.get(checkpoint.dtype.name, "bfloat16")
    return settings | {key: value for key, value in model.trainer_settings.items() if key.endswith("_dropout")}


def _neox_advice(advice: LaunchAdvice, settings: Mapping[str, Any], job: first_save.Job, path: Path) -> LaunchAdvice:
    """The whole config takes the place of all but the first two lines of a reshape's advice."""
    loading = {"no_load_rng": True, "override_lr_scheduler": True} if job.adam else {"finetune": True}
    first_launch = {**settings, **loading, "load": str(path)}
    return replace(advice, lines=[*advice.lines[:2], f"GPT-NeoX 2.0 config: {_as_yaml(first_launch)}"])


def _megatron_advice(advice: LaunchAdvice, model: Checkpoint, job: first_save.Job) -> LaunchAdvice:
    """A reshape's advice, with the flags that build the model and start from its weights, or go on with its run."""
    assert model.architecture
    given = arguments.for_model(model.architecture, job.trainer)
    run.add_flags(given, model.trainer_settings)  # both forks would otherwise take a dropout of 0.1
    given.add_switch("fp16", job.dtype == FLOAT16)
    given.add_switch("bf16", job.dtype == BFLOAT16)

    first_launch = _FIRST_LAUNCH_FLAGS[job.trainer]
    reminder = f"{' '.join(first_launch)}: for the first launch only. Your optimizer settings then apply."
    if job.adam:
        given.add_all(job.adam.arguments())
        given.add_all(
            {"global_batch_size": model.progress.global_batch, "micro_batch_size": model.progress.micro_batch}
        )
        whose = "use-checkpoint" if job.adam.keeps_schedule else "override"
        given.flags.append(f"--{whose}-{_SCHEDULER_WORDS[job.trainer]}")
        first_launch = ["--no-load-rng"]
        clipping = model.trainer_settings.get("clip_grad", "the run's own")
        reminder = (
            f"Set gradient_clipping to {clipping} in the DeepSpeed config, since --clip-grad does nothing under "
            "DeepSpeed. --no-load-rng: for the first launch only."
        )
    flags = [*given.flags, "--deepspeed", *first_launch, *advice.flags]
    return replace(advice, flags=flags, lines=[*advice.lines, reminder])


def lay_out(model: Checkpoint, target: Target[ImportOptions]) -> LaidOut:
    """Plans the save from which a trainer takes this model or portable run, whose parameters are named by their roles.

    The model's config goes along, so that an export gives the same type and token ids.
    """
    options = target.options
    trainer = options.get("trainer") or DEEPSPEEDAI
    model = choice.for_trainer(model, trainer, adds_biases=options.get("add_zero_biases", False))
    # The first save is of stage 0 already if that was asked for.
    reshaping = cast(ReshapeOptions, {**options, "zero_stage": options.get("zero_stage") or None})
    if model.is_run:
        degrees = model.topology.with_degrees(options)
        model = group_settings.with_given(model, options.get("group_settings"))
        reshaping.update({"tp": degrees.tp, "pp": degrees.pp, "dp": degrees.dp, "group_settings": None})
    model, adam = _with_schedule_for(*run.fitted(model), trainer)
    job = _job(model, trainer, adam, options)
    source = first_save.checkpoint(model if adam else optimizer_state.without_moments(model), job)

    plan = Plan()
    checkpoint, tag = save_directory.add_engine(plan, source, reshaping)
    for path in model.config.files if model.config else ():
        copy_file(plan, f"{tag}/{path.name}", path)

    advice = launch.advice_for(source, checkpoint, target.path)
    if trainer == NEOX:
        settings = _neox_settings(checkpoint, model)
        plan.write(f"{tag}/configs/model.yml", _as_yaml(settings, separator="\n ") + "\n")
        advice = _neox_advice(advice, settings, job, target.path)
    else:
        advice = _megatron_advice(advice, model, job)
    side_files.write_markers(plan, checkpoint, tag)
    return LaidOut(plan, checkpoint, advice)
