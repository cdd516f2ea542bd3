"""A known model from another format, as the save that a Megatron trainer or GPT-NeoX starts from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from megatron_ext.core import quoting
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import BFLOAT16, FLOAT32, TRAINING_DTYPES, DType, dtype_named
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.parameter import WEIGHT
from megatron_ext.core.plan import Plan, dtype_of
from megatron_ext.core.tensors import Value, Zeros
from megatron_ext.formats.deepspeed import release, save_directory, side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import first_save, launch
from megatron_ext.formats.protocol import LaidOut, LaunchAdvice, Target
from megatron_ext.models import hf_config, hf_slots
from megatron_ext.options import ImportOptions, ReshapeOptions
from megatron_ext.storage.files import copy_file
from megatron_ext.trainers.megatron import trainer_settings
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, NEOX, QKV_LAYOUTS, TRAINERS

# With these the trainer takes the weights, and keeps its own optimizer settings, scheduler and seeds.
_START = {DEEPSPEEDAI: ["--finetune"], BIGSCIENCE: ["--finetune", "--no-load-optim", "--override-lr-scheduler"]}


def _usual_release(trainer: str, dtype: DType) -> str:
    """GPT-NeoX 2.0 runs on DeeperSpeed 0.8.3. BigScience's fork needs torch 1, which today's DeepSpeed refuses."""
    if trainer == BIGSCIENCE:
        return "0.6.3" if dtype == BFLOAT16 else "0.6.0"
    return "0.8.3" if trainer == NEOX else release.CURRENT


def _with_all_biases(architecture: Architecture, values: dict[str, Value]) -> tuple[Architecture, dict[str, Value]]:
    full, dtype = (
        replace(architecture, qkv_bias=True, output_bias=True, mlp_bias=True),
        dtype_of(values[hf_slots.EMBEDDING]),
    )
    zeros = {
        name: {part: Zeros(shape, dtype) for part, shape in parts.items()} for name, parts in full.tensors().items()
    }
    return full, {**zeros, **values}


def _is_blocked(architecture: Architecture, trainer: str, layout: str | None, stage: int | None) -> bool:
    """By default as the fork's latest commit wants it, unless that cannot run the model: it has lost rotary too."""
    if layout not in (None, *QKV_LAYOUTS):
        raise CheckpointError(f"--qkv-layout takes {choices(QKV_LAYOUTS)}, not {layout}.")
    possible = trainer == DEEPSPEEDAI and not architecture.grouped_query
    if layout == "blocked" and not possible:
        raise CheckpointError(
            "Only the deepspeedai fork has the blocked QKV layout, and not for grouped-query attention."
        )
    if layout == "blocked" and architecture.positions == "rotary" and (stage or 0) < 2:
        raise CheckpointError(
            "The commits of the fork that have the blocked QKV layout cannot run rotary positions in a pipeline. "
            "Leave --qkv-layout out."
        )
    return layout == "blocked" if layout else possible and architecture.positions != "rotary"


def _as_yaml(settings: dict[str, Any], separator: str = " ") -> str:
    """Flat settings as JSON that PyYAML reads alike. It takes 1e-05 for a string, and 1.0e-05 for a number."""
    items = []
    for key, value in settings.items():
        text = quoting.json_line(value)
        if isinstance(value, float) and "." not in text:
            text = text.replace("e", ".0e")
        items.append(f"{json.dumps(key)}: {text}")
    return "{" + f",{separator}".join(items) + "}"


def _neox_settings(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    precision = {"float32": "fp32", "float16": "fp16"}.get(checkpoint.dtype.name, "bfloat16")
    settings = {k: v for k, v in checkpoint.native.args.items() if k not in ("padded_vocab_size", "checkpoint_version")}
    degrees = {"model_parallel_size": checkpoint.topology.tp, "pipe_parallel_size": checkpoint.topology.pp}
    return {**settings, **degrees, "precision": precision}


def _refuse_inexpressible(architecture: Architecture, values: dict[str, Value], trainer: str) -> None:
    beyond = trainer_settings.beyond(architecture, trainer)
    if not beyond:
        return
    able = [name for name in TRAINERS if not trainer_settings.beyond(architecture, name)]
    remedy = f"Choose --trainer {choices(able)}." if able else "It is not approximated."
    if not trainer_settings.beyond(_with_all_biases(architecture, values)[0], trainer):
        remedy = "--add-zero-biases gives the same function, with biases that then train too."
    raise CheckpointError(f"The {trainer} trainer cannot express {some(beyond)}. {remedy}")


def _first_save(model: Checkpoint, trainer: str, options: ImportOptions) -> DeepSpeedCheckpoint:
    architecture = model.architecture
    assert architecture
    values = {role: parameter.value(WEIGHT) for role, parameter in model.parameters.items()}
    if options.get("add_zero_biases"):
        architecture, values = _with_all_biases(architecture, values)
    _refuse_inexpressible(architecture, values, trainer)
    dtype = TRAINING_DTYPES.get(dtype_of(values[hf_slots.EMBEDDING]).name, FLOAT32)
    if asked_dtype := options.get("dtype"):
        dtype = dtype_named(asked_dtype)
    stage = options.get("zero_stage")
    return first_save.checkpoint(
        model,
        values,
        architecture,
        trainer,
        dtype=dtype,
        stage=int(stage != 0),
        blocked=_is_blocked(architecture, trainer, options.get("qkv_layout"), stage),
        writer=Release.requested(options.get("for_deepspeed") or _usual_release(trainer, dtype)),
    )


def _megatron_advice(
    advice: LaunchAdvice, source: DeepSpeedCheckpoint, trainer: str, dropout: Mapping[str, Any]
) -> LaunchAdvice:
    assert source.architecture
    flags = [str(flag) for flag in trainer_settings.arguments(source.architecture, trainer)[1]]
    for key, rate in dropout.items():  # both forks would otherwise take 0.1
        flags += [f"--{key.replace('_', '-')}", str(rate)]
    flags += {"float16": ["--fp16"], "bfloat16": ["--bf16"]}.get(source.dtype.name, [])
    flags += ["--deepspeed", *_START[trainer]]
    later = f"{' '.join(_START[trainer])}: for the first launch only. Your optimizer settings then apply."
    return replace(advice, flags=[*flags, *advice.flags], lines=[*advice.lines, later])


def lay_out(model: Checkpoint, target: Target[ImportOptions]) -> LaidOut:
    """`model` is named by its roles. Its config goes along, so that an export gives the same type and token ids."""
    assert model.config
    options, plan = target.options, Plan()
    family = hf_config.family_of(model.config.settings)
    trainer = options.get("trainer") or family.trainer
    if trainer not in TRAINERS:
        raise CheckpointError(f"--trainer takes {choices(TRAINERS)}, not {trainer}.")
    dropout = hf_config.dropout(model.config.settings, family)
    source = _first_save(model, trainer, options)
    reshaping = cast(ReshapeOptions, {**options, "zero_stage": options.get("zero_stage") or None})
    checkpoint, tag = save_directory.add_engine(plan, source, reshaping)
    for path in model.config.files:
        copy_file(plan, f"{tag}/{path.name}", path)
    advice = launch.advice_for(source, checkpoint, target.path)
    if trainer == NEOX:
        settings = _neox_settings(checkpoint) | dropout
        plan.write(f"{tag}/configs/model.yml", _as_yaml(settings, "\n ") + "\n")
        settings |= {"finetune": True, "load": str(target.path)}
        advice = replace(advice, lines=[*advice.lines[:2], f"GPT-NeoX 2.0 config: {_as_yaml(settings)}"])
    else:
        advice = _megatron_advice(advice, source, trainer, dropout)
    side_files.write(plan, checkpoint, tag, {})
    return LaidOut(plan, checkpoint, advice)
