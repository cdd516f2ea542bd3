"""Moves a run between fp16 and bf16: its weights, its loss scale, and the settings that name its precision."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron_ext.containers.records import Global
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, DType, dtype_named
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter, cast_value
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import moment_scale
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.models.module_state import is_module_state

SHORT_NAMES = {FLOAT16: "fp16", BFLOAT16: "bf16"}  # as configs and flags have them


def dtype_for(source: DeepSpeedCheckpoint, requested: str | None) -> DType:
    """The precision that the target's job will run in."""
    if requested is None:
        return source.dtype
    dtype = dtype_named(requested)
    if dtype != source.dtype and {dtype, source.dtype} != set(SHORT_NAMES):
        raise CheckpointError(
            f"--dtype moves a run between float16 and bfloat16, and not from {source.dtype.name} to {dtype.name}. "
            "Leave it out."
        )
    return dtype


def with_dtype(checkpoint: DeepSpeedCheckpoint, requested: str | None) -> DeepSpeedCheckpoint:
    """The checkpoint as a job in that precision would hold it. If that is another, the moments get their true size."""
    old = checkpoint.dtype
    new = dtype_for(checkpoint, requested)
    if new == old:
        return checkpoint
    _refuse_packed_weights(checkpoint, old)
    checkpoint = moment_scale.at_true_size(checkpoint)
    checkpoint = checkpoint.noting(Note.of("precision-changed", old=old.name, new=new.name))

    parameters = dict(checkpoint.parameters)
    without_master = []
    for name, parameter in checkpoint.parameters.items():
        if parameter.dtype() == old and not parameter.packed:
            parameters[name] = with_weight_in(new, name, parameter)
            if MASTER not in parameter.states:
                without_master.append(name)
    if without_master:
        note = Note.of("precision-rounds-untrained", names=without_master, old=old.name, new=new.name)
        checkpoint = checkpoint.noting(note)
    placeholders = {name: new if dtype == old else dtype for name, dtype in checkpoint.placeholders.items()}
    return _with_new_loss_scale(replace(checkpoint, parameters=parameters, placeholders=placeholders))


def _refuse_packed_weights(checkpoint: DeepSpeedCheckpoint, old: DType) -> None:
    names = []
    for name, parameter in checkpoint.parameters.items():
        if parameter.packed and parameter.dtype() == old and not is_module_state(name):
            names.append(name)
    if names:
        raise CheckpointError(
            f"The 4-bit weights {some(names, 3)} are packed into {old.name}, and a job in another precision would take "
            "those bytes for numbers. Leave --dtype out."
        )


def with_weight_in(dtype: DType, name: str, parameter: Parameter) -> Parameter:
    """With its weight rounded to this dtype from its most precise state."""
    weights = parameter.states[parameter.best].map(lambda value: cast_value(value, dtype, name))
    return replace(parameter, states={**parameter.states, WEIGHT: weights})


def _with_new_loss_scale(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """bf16 has none. An fp16 job takes the saved scaler in place of its own, so it gets the one it starts with."""
    if checkpoint.optimizer is None:
        return checkpoint
    scale = LossScale(1.0, dynamic=False)
    if checkpoint.dtype == FLOAT16:
        scale = loss_scale.from_config(run_state.config_of(checkpoint.native.run))
        checkpoint = checkpoint.noting(Note.of("loss-scale-starts", scale=scale.value))
    assert checkpoint.optimizer
    return replace(checkpoint, optimizer=replace(checkpoint.optimizer, loss_scale=scale))


def config_sections(dtype: DType) -> dict[str, dict[str, bool]]:
    """What DeepSpeed's config says in a job of this precision."""
    return {short_name: {"enabled": its_dtype == dtype} for its_dtype, short_name in SHORT_NAMES.items()}


def in_config(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """A DeepSpeed config with this precision switched on, and the other off."""
    changed = dict(config)
    if "bfloat16" in changed:  # an older spelling
        changed["bf16"] = changed.pop("bfloat16")
    for key, switch in config_sections(dtype).items():
        changed[key] = run_state.section(changed, key) | switch
    return changed


def trainer_arguments(dtype: DType) -> dict[str, Any]:
    """The arguments in which Megatron and GPT-NeoX record their precision."""
    return {
        "fp16": dtype == FLOAT16,
        "bf16": dtype == BFLOAT16,
        "params_dtype": Global("torch", dtype.name),
        "precision": "fp16" if dtype == FLOAT16 else "bfloat16",
    }
