"""The checkpoint that a trainer would save of a given model before its first step, on one GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.containers.records import Global, instance
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from megatron_ext.core.geometry import Shape, with_dim
from megatron_ext.core.optimizer import Group, OptimizerState
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas, Scalar, cast_value
from megatron_ext.core.placement import WHOLE, Placement
from megatron_ext.core.tensors import InMemory, Value, Zeros
from megatron_ext.formats.deepspeed import neutral, release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.modules import modules_for
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.models import roles, rotary
from megatron_ext.trainers.megatron import arguments, naming, trainer_settings
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, FPDT, NEOX, Model

_SKELETONS = {BIGSCIENCE: naming.TRANSPOSING, DEEPSPEEDAI: naming.DEEPSPEEDAI, NEOX: naming.NEOX}
_CHECKPOINT_VERSION = 3.0
# The only arguments that GPT-NeoX gets in the save itself. It compares each on loading.
_NEOX_SAVED = ("num_layers", "hidden_size", "num_attention_heads", "model_parallel_size")

# A job that loads these by mistake stops at its scheduler's comparison, or learns nothing in its first step.
_ADAM = {"lr": 0.0, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "step": 0}
_MEGATRON_SCHEDULER = {
    "max_lr": 0.0,
    "min_lr": 0.0,
    "warmup_steps": 0,
    "decay_steps": 1,
    "decay_style": "constant",
    "num_steps": 0,
}
_SCHEDULERS: dict[str, dict[str, Any]] = {
    BIGSCIENCE: _MEGATRON_SCHEDULER,
    DEEPSPEEDAI: {**_MEGATRON_SCHEDULER, "warmup_tokens": None, "decay_tokens": None, "num_tokens": 0},
    NEOX: {"start_lr": 0.0, "min_lr": 0.0, "warmup_iter": 0, "end_iter": 1, "decay_style": "constant", "num_iters": 0},
}


@dataclass(frozen=True)
class Job:
    """The job that would have written the save."""

    trainer: str
    dtype: DType
    zero_stage: int
    has_blocked_qkv: bool
    release: Release  # DeepSpeed's


def _arguments(architecture: Architecture, job: Job) -> dict[str, Any]:
    """The model's arguments, and those of a job on one GPU that does not pad the vocabulary."""
    args = arguments.for_model(architecture, job.trainer).saved
    args["make_vocab_size_divisible_by"] = architecture.vocabulary
    args["padded_vocab_size"] = architecture.vocabulary
    if job.trainer == NEOX:
        args["model_parallel_size"] = 1
        args["pipe_parallel_size"] = 1
        return args
    args |= {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "data_parallel_size": 1,
        "params_dtype": Global("torch", job.dtype.name),
        "fp16": job.dtype == FLOAT16,
        "bf16": job.dtype == BFLOAT16,
        "zero_stage": job.zero_stage,
        "consumed_train_samples": 0,
        "consumed_valid_samples": 0,
        "world_size": 1,
        "rank": 0,
        "tokenizer_type": "GPT2BPETokenizer",  # compared only by a job that has a --vocab-file, as this one does
    }
    if job.trainer == BIGSCIENCE:
        args["pad_vocab_size_to"] = architecture.vocabulary
        args["make_vocab_size_divisible_by"] = 1
        args["pp_partition_method"] = "type:transformer"
        return args
    args["no_pipeline_parallel"] = False
    args["ds_pipeline_enabled"] = True
    if job.has_blocked_qkv:
        args[FPDT] = False  # that the argument exists is the mark of that layout
    return args


def _by_own_name(values: Mapping[str, Value], architecture: Architecture, model: Model) -> dict[str, Value]:
    """All that the trainer's state_dict holds. That of GPT-NeoX has each layer's rotary frequencies too."""
    values = dict(values)
    if model.trainer == NEOX and architecture.positions == "rotary":
        for layer in range(architecture.layers):
            name = f"{roles.ROTARY.name.format(layer)}.{rotary.BUFFER}"
            values[name] = {WHOLE: InMemory(rotary.frequencies(architecture))}
    return {trainer_settings.own_name(model, name): value for name, value in values.items()}


def _fused_shape(value: Value) -> Shape:
    """The shape of a value's parts, one after another along their rows."""
    shapes = [tensor.shape for tensor in value.values()]
    return with_dim(shapes[0], 0, sum(shape[0] for shape in shapes))


def _zeros_like(value: Value) -> Value:
    return {part: Zeros(tensor.shape, FLOAT32) for part, tensor in value.items()}


def _parameter(name: str, value: Value, placement: Placement, dtype: DType) -> Parameter:
    states = {WEIGHT: Replicas.of(cast_value(value, dtype, name))}
    if name.endswith(rotary.BUFFER):
        return Parameter(Kind.BUFFER, placement, states)
    states[MASTER] = Replicas.of(cast_value(value, FLOAT32))
    states["exp_avg"] = Replicas.of(_zeros_like(value))
    states["exp_avg_sq"] = Replicas.of(_zeros_like(value))
    return Parameter(Kind.TRAINABLE, placement, states, scalars={"step": Scalar(0)})


def _parameters(values: Mapping[str, Value], model: Model, dtype: DType) -> dict[str, Parameter]:
    """In the order of the trainer's state_dict. `values` are by its own names."""
    shapes = {name: _fused_shape(value) for name, value in values.items()}
    parameters = {}
    for name in sorted(values, key=model.table_position):
        rule = model.rule(name, shapes, tp=1)
        assert rule
        parameters[name] = _parameter(name, values[name], rule.place([shapes[name]]), dtype)
    return parameters


def _groups(parameters: Mapping[str, Parameter], trainer: str) -> list[Group]:
    """The optimizer's groups as the trainer forms them: matrices have weight decay, and vectors none."""
    trained = [name for name, parameter in parameters.items() if parameter.kind == Kind.TRAINABLE]
    matrices = tuple(name for name in trained if parameters[name].ndim == 2)
    vectors = tuple(name for name in trained if parameters[name].ndim == 1)
    decayed = {**_ADAM, "weight_decay": 0.01}
    undecayed = {**_ADAM, "weight_decay": 0.0}
    if trainer == DEEPSPEEDAI:
        decayed |= {"name": "wd_no_scale_lr", "wd_mult": 1.0, "lr_mult": 1.0}
        undecayed |= {"name": "no_wd_no_scale_lr", "wd_mult": 0.0, "lr_mult": 1.0}
    if trainer == BIGSCIENCE:  # it has two groups of matrices
        half = len(matrices) // 2
        return [Group(decayed, matrices[:half]), Group(decayed, matrices[half:]), Group(undecayed, vectors)]
    return [Group(decayed, matrices), Group(undecayed, vectors)]


def _run_state(args: dict[str, Any], architecture: Architecture, job: Job) -> dict[str, Any]:
    """What the model file holds besides the weights."""
    state: dict[str, Any] = {
        "lr_scheduler": _SCHEDULERS[job.trainer],
        "skipped_steps": 0,
        "global_steps": 0,
        "global_samples": 0,
    }
    if job.trainer == NEOX:
        state["args"] = {key: args[key] for key in _NEOX_SAVED}
        state["iteration"] = 0
    else:
        state["args"] = instance("argparse", "Namespace", args)
        state["iteration"] = 0
        state["checkpoint_version"] = _CHECKPOINT_VERSION
        state["tokens"] = 0
    state[run_state.UNIVERSAL_INFO] = {
        "universal_checkpoint_version": 0.2,
        "original_vocab_size": architecture.vocabulary,
    }
    return run_state.for_release(state, job.release)


def _optimizer_form(job: Job) -> Form:
    if job.dtype == BFLOAT16 and job.zero_stage == 0 and job.release.since(release.BF16_OPTIMIZER):
        return Form.BF16
    return Form.ZERO


def checkpoint(
    source: Checkpoint, values: Mapping[str, Value], architecture: Architecture, job: Job
) -> DeepSpeedCheckpoint:
    """The first save of a model with these values, by neutral name. Its masters equal them; its moments are zero."""
    args = _arguments(architecture, job)
    spelling = naming.pipeline(_SKELETONS[job.trainer], architecture.layers, architecture.tied)
    model = Model(job.trainer, spelling, architecture.tied, {**args, "checkpoint_version": _CHECKPOINT_VERSION})
    parameters = _parameters(_by_own_name(values, architecture, model), model, job.dtype)
    layout = SaveLayout(
        release=job.release,
        modules=modules_for(list(parameters), spelling),
        args=dict(model.args),
        model=model,
        stages=[list(parameters)],
        zero_stage=job.zero_stage,
        zero=ZeroLayout(_optimizer_form(job)),
        ranks={(0, 0): [_run_state(args, architecture, job)]},
    )
    saved = replace(
        source,
        native=layout,
        parameters=parameters,
        architecture=architecture,
        groups=[_groups(parameters, job.trainer)],
        optimizer=OptimizerState(),
    )
    return neutral.with_neutral_facts(saved)
