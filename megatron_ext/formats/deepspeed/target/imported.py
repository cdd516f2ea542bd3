"""A known model from another format, as the save that a Megatron trainer or GPT-NeoX starts from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from megatron_ext.core import quoting
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, TRAINING_DTYPES, DType, dtype_named
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.parameter import WEIGHT
from megatron_ext.core.plan import Plan, dtype_of
from megatron_ext.core.tensors import Value, Zeros
from megatron_ext.formats.deepspeed import release, save_directory, side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import first_save, launch
from megatron_ext.formats.protocol import LaidOut, LaunchAdvice, Target
from megatron_ext.models import hf_config, roles
from megatron_ext.models.family import Family
from megatron_ext.options import ImportOptions, ReshapeOptions
from megatron_ext.storage.files import copy_file
from megatron_ext.trainers.megatron import arguments
from megatron_ext.trainers.megatron.model import BIGSCIENCE, BLOCKED, DEEPSPEEDAI, NEOX, QKV_LAYOUTS, TRAINERS

# With these the trainer takes the weights, and keeps its own optimizer settings, scheduler and seeds.
_FIRST_LAUNCH_FLAGS = {
    DEEPSPEEDAI: ["--finetune"],
    BIGSCIENCE: ["--finetune", "--no-load-optim", "--override-lr-scheduler"],
}


@dataclass(frozen=True)
class _Weights:
    """The model that is imported."""

    family: Family
    architecture: Architecture
    values: dict[str, Value]  # by neutral name

    @property
    def dtype(self) -> DType:
        return dtype_of(self.values[roles.EMBEDDING.weight_name()])

    def with_all_biases(self) -> _Weights:
        """The same function, with a bias of zeros on each linear layer of a block that had none."""
        architecture = replace(self.architecture, qkv_bias=True, output_bias=True, mlp_bias=True)
        values = dict(self.values)
        for name, parts in self.family.shapes(architecture).items():
            if name not in values:
                values[name] = {part: Zeros(shape, self.dtype) for part, shape in parts.items()}
        return _Weights(self.family, architecture, values)

    def beyond(self, trainer: str) -> list[str]:
        """What a trainer cannot express of it."""
        return arguments.beyond(self.architecture, self.values, trainer)


def _refuse_inexpressible(weights: _Weights, trainer: str) -> None:
    beyond = weights.beyond(trainer)
    if not beyond:
        return
    able_trainers = [other for other in TRAINERS if not weights.beyond(other)]
    if not weights.with_all_biases().beyond(trainer):
        remedy = "--add-zero-biases gives the same function, with biases that then train too."
    elif able_trainers:
        remedy = f"Choose --trainer {choices(able_trainers)}."
    else:
        remedy = "It is not approximated."
    raise CheckpointError(f"The {trainer} trainer cannot express {some(beyond)}. {remedy}")


def _training_dtype(weights: _Weights, options: ImportOptions) -> DType:
    """The user's, else the model's own if one can train in that."""
    if requested := options.get("dtype"):
        return dtype_named(requested)
    return TRAINING_DTYPES.get(weights.dtype.name, FLOAT32)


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


def _first_save(model: Checkpoint, family: Family, trainer: str, options: ImportOptions) -> DeepSpeedCheckpoint:
    assert model.architecture
    values = {name: parameter.value(WEIGHT) for name, parameter in model.parameters.items()}
    weights = _Weights(family, model.architecture, values)
    if options.get("add_zero_biases"):
        weights = weights.with_all_biases()
    _refuse_inexpressible(weights, trainer)
    dtype = _training_dtype(weights, options)
    job = first_save.Job(
        trainer=trainer,
        dtype=dtype,
        zero_stage=0 if options.get("zero_stage") == 0 else 1,  # a higher stage is reached by reshaping this save
        has_blocked_qkv=_has_blocked_qkv(weights.architecture, trainer, options),
        release=Release.requested(options.get("for_deepspeed") or _usual_release(trainer, dtype)),
    )
    return first_save.checkpoint(model, weights.values, weights.architecture, job)


def _as_yaml(settings: Mapping[str, Any], separator: str = " ") -> str:
    """Flat settings as JSON that PyYAML reads alike. It takes 1e-05 for a string, and 1.0e-05 for a number."""
    items = []
    for key, value in settings.items():
        text = quoting.json_line(value)
        if isinstance(value, float) and "." not in text:
            text = text.replace("e", ".0e")
        items.append(f"{json.dumps(key)}: {text}")
    return "{" + f",{separator}".join(items) + "}"


def _neox_settings(checkpoint: DeepSpeedCheckpoint, dropout: Mapping[str, float]) -> dict[str, Any]:
    """The YAML config with which GPT-NeoX builds the checkpoint's model."""
    settings = dict(checkpoint.native.args)
    for not_a_setting in ("padded_vocab_size", "checkpoint_version"):
        settings.pop(not_a_setting, None)
    settings["model_parallel_size"] = checkpoint.topology.tp
    settings["pipe_parallel_size"] = checkpoint.topology.pp
    settings["precision"] = {"float32": "fp32", "float16": "fp16"}.get(checkpoint.dtype.name, "bfloat16")
    settings.update(dropout)
    return settings


def _neox_advice(advice: LaunchAdvice, settings: Mapping[str, Any], target: Target[ImportOptions]) -> LaunchAdvice:
    """The whole config takes the place of all but the first two lines of a reshape's advice."""
    first_launch = {**settings, "finetune": True, "load": str(target.path)}
    return replace(advice, lines=[*advice.lines[:2], f"GPT-NeoX 2.0 config: {_as_yaml(first_launch)}"])


def _megatron_advice(
    advice: LaunchAdvice, source: DeepSpeedCheckpoint, trainer: str, dropout: Mapping[str, float]
) -> LaunchAdvice:
    """A reshape's advice, with the flags that build the model and start from its weights."""
    assert source.architecture
    flags = arguments.for_model(source.architecture, trainer).flags
    for key, rate in dropout.items():  # both forks would otherwise take 0.1
        flags += [arguments.flag_for(key), str(rate)]
    if source.dtype == FLOAT16:
        flags.append("--fp16")
    elif source.dtype == BFLOAT16:
        flags.append("--bf16")
    first_launch = _FIRST_LAUNCH_FLAGS[trainer]
    flags += ["--deepspeed", *first_launch]
    reminder = f"{' '.join(first_launch)}: for the first launch only. Your optimizer settings then apply."
    return replace(advice, flags=[*flags, *advice.flags], lines=[*advice.lines, reminder])


def lay_out(model: Checkpoint, target: Target[ImportOptions]) -> LaidOut:
    """Plans the save from which a trainer starts with this model, whose parameters are named by their roles.

    The model's config goes along, so that an export gives the same type and token ids.
    """
    assert model.config
    options = target.options
    family = hf_config.family_of(model.config.settings)
    trainer: str | None = options.get("trainer")
    if trainer is None:
        trainer = family.trainer
    if trainer not in TRAINERS:
        raise CheckpointError(f"--trainer takes {choices(TRAINERS)}, not {trainer}.")
    dropout = hf_config.dropout(model.config.settings, family)
    source = _first_save(model, family, trainer, options)

    plan = Plan()
    # The first save is of stage 0 already if that was asked for.
    reshaping = cast(ReshapeOptions, {**options, "zero_stage": options.get("zero_stage") or None})
    checkpoint, tag = save_directory.add_engine(plan, source, reshaping)
    for path in model.config.files:
        copy_file(plan, f"{tag}/{path.name}", path)
    advice = launch.advice_for(source, checkpoint, target.path)
    if trainer == NEOX:
        settings = _neox_settings(checkpoint, dropout)
        plan.write(f"{tag}/configs/model.yml", _as_yaml(settings, separator="\n ") + "\n")
        advice = _neox_advice(advice, settings, target)
    else:
        advice = _megatron_advice(advice, source, trainer, dropout)
    side_files.write(plan, checkpoint, tag, {})
    return LaidOut(plan, checkpoint, advice)
