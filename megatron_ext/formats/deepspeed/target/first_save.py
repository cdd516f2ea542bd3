"""The checkpoint that a trainer would save of a given model before its first step, on one GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.containers.records import Global, instance
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from megatron_ext.core.optimizer import Group, OptimizerState
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas, Scalar, cast_value
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.tensors import InMemory, Value, Zeros
from megatron_ext.formats.deepspeed import neutral, release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.modules import modules_for
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.models import hf_slots
from megatron_ext.trainers.megatron import naming, trainer_settings
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, FPDT, NEOX, Model

_SKELETONS = {BIGSCIENCE: naming.TRANSPOSING, DEEPSPEEDAI: naming.DEEPSPEEDAI, NEOX: naming.NEOX}
_NEOX_SAVED = ("num_layers", "hidden_size", "num_attention_heads", "model_parallel_size")  # it compares each on loading
# A job that loads these by mistake stops at its scheduler's comparison, or learns nothing in its first step.
_ADAM = {"lr": 0.0, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "step": 0}
_SCHEDULERS: dict[str, dict[str, Any]] = {
    BIGSCIENCE: {
        "max_lr": 0.0,
        "min_lr": 0.0,
        "warmup_steps": 0,
        "decay_steps": 1,
        "decay_style": "constant",
        "num_steps": 0,
    },
    NEOX: {"start_lr": 0.0, "min_lr": 0.0, "warmup_iter": 0, "end_iter": 1, "decay_style": "constant", "num_iters": 0},
}
_SCHEDULERS[DEEPSPEEDAI] = {**_SCHEDULERS[BIGSCIENCE], "warmup_tokens": None, "decay_tokens": None, "num_tokens": 0}


def _arguments(architecture: Architecture, trainer: str, dtype: DType, stage: int, blocked: bool) -> dict[str, Any]:
    args = trainer_settings.arguments(architecture, trainer)[0]
    args |= {"make_vocab_size_divisible_by": architecture.vocabulary, "padded_vocab_size": architecture.vocabulary}
    if trainer == NEOX:
        return args | {"model_parallel_size": 1, "pipe_parallel_size": 1}
    args |= {f"{kind}_parallel_size": 1 for kind in ("tensor_model", "pipeline_model", "data")}
    args |= {"params_dtype": Global("torch", dtype.name), "fp16": dtype == FLOAT16, "bf16": dtype == BFLOAT16}
    args |= {"zero_stage": stage, "consumed_train_samples": 0, "consumed_valid_samples": 0, "world_size": 1, "rank": 0}
    args["tokenizer_type"] = "GPT2BPETokenizer"  # compared only by a job that has a --vocab-file, as this one does
    if trainer == BIGSCIENCE:
        return args | {
            "pad_vocab_size_to": architecture.vocabulary,
            "make_vocab_size_divisible_by": 1,
            "pp_partition_method": "type:transformer",
        }
    return args | {"no_pipeline_parallel": False, "ds_pipeline_enabled": True} | ({FPDT: False} if blocked else {})


def _groups(parameters: dict[str, Parameter], trainer: str) -> list[Group]:
    trained = [name for name, parameter in parameters.items() if parameter.kind == Kind.TRAINABLE]
    matrices, vectors = (tuple(name for name in trained if parameters[name].ndim == ndim) for ndim in (2, 1))
    decayed, undecayed = {**_ADAM, "weight_decay": 0.01}, {**_ADAM, "weight_decay": 0.0}
    if trainer == DEEPSPEEDAI:
        decayed |= {"name": "wd_no_scale_lr", "wd_mult": 1.0, "lr_mult": 1.0}
        undecayed |= {"name": "no_wd_no_scale_lr", "wd_mult": 0.0, "lr_mult": 1.0}
    half = len(matrices) // 2 if trainer == BIGSCIENCE else 0
    groups = [Group(decayed, matrices[:half]), Group(decayed, matrices[half:]), Group(undecayed, vectors)]
    return [group for group in groups if group.names]


def checkpoint(
    source: Checkpoint,
    values: Mapping[str, Value],
    architecture: Architecture,
    trainer: str,
    *,
    dtype: DType,
    stage: int,
    blocked: bool,
    writer: Release,
) -> DeepSpeedCheckpoint:
    """The masters are the given values, exactly, and the moments are zero."""
    args = _arguments(architecture, trainer, dtype, stage, blocked)
    spelling = naming.pipeline(_SKELETONS[trainer], architecture.layers, architecture.tied)
    model = Model(trainer, spelling, architecture.tied, {**args, "checkpoint_version": 3.0})
    named = {trainer_settings.own_name(model, neutral): value for neutral, value in values.items()}
    if trainer == NEOX and architecture.positions == "rotary":
        names = (
            spelling.spell(f"layers.{layer}.attention.rotary_emb.inv_freq") for layer in range(architecture.layers)
        )
        named |= {name: {WHOLE: InMemory(hf_slots.frequencies(architecture))} for name in names}
    first = {name: next(iter(value.values())).shape for name, value in named.items()}
    shapes = {name: (sum(t.shape[0] for t in value.values()), *first[name][1:]) for name, value in named.items()}
    parameters = {}
    for name in sorted(named, key=model.table_position):
        rule = model.rule(name, shapes, 1)
        assert rule
        states = {WEIGHT: cast_value(named[name], dtype, name)}
        trained = not name.endswith("inv_freq")
        if trained:
            states[MASTER] = cast_value(named[name], FLOAT32)
            for moment in ("exp_avg", "exp_avg_sq"):
                states[moment] = {part: Zeros(tensor.shape, FLOAT32) for part, tensor in named[name].items()}
        copies = {state: Replicas.of(value) for state, value in states.items()}
        scalars = {"step": Scalar(0)} if trained else {}
        parameters[name] = Parameter(
            Kind.TRAINABLE if trained else Kind.BUFFER, rule.place([shapes[name]]), copies, scalars
        )
    saved = {key: args[key] for key in _NEOX_SAVED} if trainer == NEOX else instance("argparse", "Namespace", args)
    state = {"lr_scheduler": _SCHEDULERS[trainer], "skipped_steps": 0, "global_steps": 0, "global_samples": 0}
    state |= {"args": saved, "iteration": 0} | ({} if trainer == NEOX else {"checkpoint_version": 3.0, "tokens": 0})
    state[run_state.UNIVERSAL_INFO] = {
        "universal_checkpoint_version": 0.2,
        "original_vocab_size": architecture.vocabulary,
    }
    form = Form.BF16 if dtype == BFLOAT16 and stage == 0 and writer.since(release.BF16_OPTIMIZER) else Form.ZERO
    layout = SaveLayout(
        release=writer,
        modules=modules_for(list(parameters), spelling),
        args=dict(model.args),
        model=model,
        stages=[list(parameters)],
        zero_stage=stage,
        zero=ZeroLayout(form),
        ranks={(0, 0): [run_state.for_release(state, writer)]},
    )
    groups = [_groups(parameters, trainer)]
    saved_once = replace(
        source,
        native=layout,
        parameters=parameters,
        architecture=architecture,
        groups=groups,
        optimizer=OptimizerState(),
    )
    return neutral.with_neutral_facts(saved_once)
