"""The checkpoint that a trainer would save, on one GPU, of a given model or of another trainer's run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.containers.records import Global, instance
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint, Progress, Topology
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, DType
from megatron_ext.core.optimizer import Group, OptimizerState
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas, Scalar, cast_value
from megatron_ext.core.placement import WHOLE, Placement
from megatron_ext.core.tensors import InMemory
from megatron_ext.formats.deepspeed import neutral, release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.modules import modules_for
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.models import roles, rotary
from megatron_ext.trainers.megatron import arguments, naming, run, schedule, trainer_settings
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
    adam: run.Adam | None = None  # of the run that it goes on with. None before the first step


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


def _by_own_name(source: Checkpoint, architecture: Architecture, model: Model) -> dict[str, Parameter]:
    """All that the trainer's state_dict holds. That of GPT-NeoX has each layer's rotary frequencies too."""
    parameters = dict(source.parameters)
    if model.trainer == NEOX and architecture.positions == "rotary":
        for layer in range(architecture.layers):
            name = f"{roles.ROTARY.name.format(layer)}.{rotary.BUFFER}"
            parameters[name] = Parameter.of_parts({WHOLE: InMemory(rotary.frequencies(architecture))})
    return {trainer_settings.own_name(model, name): parameter for name, parameter in parameters.items()}


def _parameter(name: str, source: Parameter, placement: Placement, job: Job) -> Parameter:
    if name.endswith(rotary.BUFFER):
        return Parameter(Kind.BUFFER, placement, {WEIGHT: Replicas.of(cast_value(source.value(WEIGHT), job.dtype))})
    step = job.adam.step if job.adam else 0
    return replace(run.trained(name, source, job.dtype, step), placement=placement, scalars={"step": Scalar(step)})


def _parameters(sources: Mapping[str, Parameter], model: Model, job: Job) -> dict[str, Parameter]:
    """In the order of the trainer's state_dict. `sources` are by its own names."""
    shapes = {name: source.placement.shard_shape(0, 1) for name, source in sources.items()}
    parameters = {}
    for name in sorted(sources, key=model.table_position):
        rule = model.rule(name, shapes, tp=1)
        assert rule
        parameters[name] = _parameter(name, sources[name], rule.place([shapes[name]]), job)
    return parameters


def _groups(parameters: Mapping[str, Parameter], job: Job) -> list[Group]:
    """The optimizer's groups as the trainer forms them: matrices have weight decay, and vectors none."""
    trained = [name for name, parameter in parameters.items() if parameter.kind == Kind.TRAINABLE]
    matrices = tuple(name for name in trained if parameters[name].ndim == 2)
    vectors = tuple(name for name in trained if parameters[name].ndim == 1)
    decayed = job.adam.settings(True) if job.adam else {**_ADAM, "weight_decay": 0.01}
    undecayed = {**decayed, "weight_decay": 0.0}
    if job.trainer == DEEPSPEEDAI:
        decayed |= {"name": "wd_no_scale_lr", "wd_mult": 1.0, "lr_mult": 1.0}
        undecayed |= {"name": "no_wd_no_scale_lr", "wd_mult": 0.0, "lr_mult": 1.0}
    if job.trainer == BIGSCIENCE:  # it has two groups of matrices
        half = len(matrices) // 2
        return [Group(decayed, matrices[:half]), Group(decayed, matrices[half:]), Group(undecayed, vectors)]
    return [Group(decayed, matrices), Group(undecayed, vectors)]


def _tokens(source: Checkpoint) -> int:
    """How many the run has consumed."""
    length: int = source.trainer_settings.get("seq_length", 0)
    return (source.progress.samples or 0) * length


def scheduler(source: Checkpoint, trainer: str, adam: run.Adam) -> dict[str, Any] | None:
    """The run's schedule as this trainer saves it. None if it has no such schedule."""
    if trainer == DEEPSPEEDAI:
        return schedule.for_deepspeedai(adam.schedule, _tokens(source))
    if trainer == BIGSCIENCE:
        return schedule.for_bigscience(adam.schedule, _tokens(source))
    return None


def _run_arguments(source: Checkpoint, adam: run.Adam) -> dict[str, Any]:
    progress = source.progress
    counts = {"consumed_train_samples": progress.samples or 0, "consumed_train_tokens": _tokens(source)}
    batch = {"global_batch_size": progress.global_batch, "micro_batch_size": progress.micro_batch}
    settings = {key: value for key, value in source.trainer_settings.items() if key != "tokenizer_type"}
    return settings | adam.arguments() | counts | batch


def _run_state(source: Checkpoint, args: dict[str, Any], job: Job) -> dict[str, Any]:
    """What the model file holds besides the weights."""
    assert source.architecture
    progress = source.progress if job.adam else Progress()
    step = progress.step or 0
    samples = progress.samples or 0
    position = {"num_iters": step} if job.trainer == NEOX else {"num_steps": samples}
    kept_scheduler = scheduler(source, job.trainer, job.adam) if job.adam else None
    state: dict[str, Any] = {
        "lr_scheduler": kept_scheduler or _SCHEDULERS[job.trainer] | position,
        "skipped_steps": 0,
        "global_steps": step,
        "global_samples": samples,
    }
    if job.trainer == NEOX:
        state["args"] = {key: args[key] for key in _NEOX_SAVED}
        state["iteration"] = step
    else:
        state["args"] = instance("argparse", "Namespace", args)
        state["iteration"] = step
        state["checkpoint_version"] = _CHECKPOINT_VERSION
        state["tokens"] = _tokens(source) if job.adam else 0
    state[run_state.UNIVERSAL_INFO] = {
        "universal_checkpoint_version": 0.2,
        "original_vocab_size": source.vocabulary.tokens or source.architecture.vocabulary,
    }
    return run_state.for_release(state, job.release)


def _optimizer_form(job: Job) -> Form:
    if job.dtype == BFLOAT16 and job.zero_stage == 0 and job.release.since(release.BF16_OPTIMIZER):
        return Form.BF16
    return Form.ZERO


def checkpoint(source: Checkpoint, job: Job) -> DeepSpeedCheckpoint:
    """The save of a model that is named by its roles. Without a run, its masters equal it and its moments are zero."""
    architecture = source.architecture
    assert architecture
    args = _arguments(architecture, job)
    if job.adam and job.trainer != NEOX:
        args |= _run_arguments(source, job.adam)
    spelling = naming.pipeline(_SKELETONS[job.trainer], architecture.layers, architecture.tied)
    model = Model(job.trainer, spelling, architecture.tied, {**args, "checkpoint_version": _CHECKPOINT_VERSION})
    parameters = _parameters(_by_own_name(source, architecture, model), model, job)
    layout = SaveLayout(
        release=job.release,
        modules=modules_for(list(parameters), spelling),
        args=dict(model.args),
        model=model,
        stages=[list(parameters)],
        zero_stage=job.zero_stage,
        zero=ZeroLayout(_optimizer_form(job)),
        ranks={(0, 0): [_run_state(source, args, job)]},
    )
    loss_scale = source.optimizer.loss_scale if source.optimizer and job.dtype == FLOAT16 else None
    saved = replace(
        source,
        native=layout,
        parameters=parameters,
        architecture=architecture,
        topology=Topology(),
        groups=[_groups(parameters, job)],
        optimizer=OptimizerState(loss_scale),
    )
    return replace(neutral.with_neutral_facts(saved), wrapper=None)
