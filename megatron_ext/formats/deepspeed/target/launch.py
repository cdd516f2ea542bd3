"""What to tell the trainer so that it loads a checkpoint that we wrote."""

from __future__ import annotations

import json
from math import prod
from pathlib import Path
from typing import Any

from megatron_ext.core import quoting
from megatron_ext.core.checkpoint import Wrapper
from megatron_ext.core.dtypes import BFLOAT16
from megatron_ext.core.losses import LossName
from megatron_ext.core.parameter import MASTER, Kind
from megatron_ext.formats.deepspeed import batch as batches
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form, ZeroLayout
from megatron_ext.formats.deepspeed.target import (
    continuation,
    job_settings,
    local_positions,
    padding,
    precision,
    special_state,
)
from megatron_ext.formats.deepspeed.zero.write import PARTITIONED_FORMS
from megatron_ext.formats.protocol import LaunchAdvice
from megatron_ext.trainers.batch import Batch
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, NEOX, Model
from megatron_ext.trainers.wrappers import run_files


def advice_for(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, path: Path) -> LaunchAdvice:
    """All that a job needs to load `target` from the save directory `path`."""
    batch = continuation.changed_batch(source, target)
    advice = LaunchAdvice(topology=target.topology, bytes_per_gpu=bytes_per_gpu(target))

    if target.native.ranks:
        advice.lines.append(_release_advice(source, target))
    if batch:
        advice.lines.append(run_files.batch_advice(batch, target.wrapper))
    if target.optimizer:
        advice.lines.append(f"DeepSpeed config: {json.dumps(_deepspeed_config(source, target))}")
    if trainer_advice := _trainer_advice(source, target, path):
        advice.lines.append(trainer_advice)

    if target.dtype != source.dtype and (target.wrapper == Wrapper.TRAINER or _is_megatron(target)):
        advice.add_flags(f"--{precision.SHORT_NAMES[target.dtype]}")
    if batch and target.wrapper == Wrapper.TRAINER:
        advice.add_flags("--per_device_train_batch_size", batch.micro)
        advice.add_flags("--gradient_accumulation_steps", batch.accumulation)
    elif _is_megatron(target):
        _add_layout_flags(advice, target)
        _add_resuming_flags(advice, source, target, batch)
        advice.add_flags("--load", path)
    return advice


def fork_advice(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """Which commits of the deepspeedai fork have this QKV layout."""
    model = checkpoint.native.model
    if not model or model.trainer != DEEPSPEEDAI or not model.qkv_layout:
        return None
    when = "from" if model.qkv_layout == "blocked" else "before"
    return f"The QKV layout is {model.qkv_layout}: use the fork as it is {when} commit 676a482c (December 2024)."


def bytes_per_gpu(checkpoint: DeepSpeedCheckpoint) -> int:
    """Weights and optimizer state on the fullest GPU. Gradients and activations come on top."""
    if checkpoint.topology.pp > 1 and checkpoint.native.stages:
        stages = checkpoint.native.stages
    else:
        stages = [list(checkpoint.parameters)]
    bytes_by_stage = []
    for names in stages:
        bytes_by_stage.append(sum(_bytes_on_one_gpu(checkpoint, name) for name in names))
    return round(max(bytes_by_stage))


def _bytes_on_one_gpu(checkpoint: DeepSpeedCheckpoint, name: str) -> float:
    """One parameter's share of a GPU on its stage. An expert's is spread evenly over the EP ranks."""
    topology = checkpoint.topology
    form = checkpoint.native.zero.form
    parameter = checkpoint.parameters[name]
    ep = topology.ep if is_expert(name) or name in checkpoint.native.modules.stacks else 1
    numel = prod(parameter.placement.shard_shape(0, topology.tp)) / ep

    weight_bytes: float = parameter.dtype().itemsize
    if checkpoint.native.zero_stage == 3 and parameter.kind != Kind.BUFFER:
        weight_bytes /= topology.dp / ep
    optimizer_bytes: float = 0
    for state in parameter.moments:
        optimizer_bytes += 1 if state in parameter.encodings else parameter.dtype(state).itemsize
    if MASTER in parameter.states and form != Form.PLAIN:
        optimizer_bytes += parameter.dtype(MASTER).itemsize
    if form in PARTITIONED_FORMS:
        optimizer_bytes /= topology.dp / ep
    return numel * (weight_bytes + optimizer_bytes)


def _is_megatron(checkpoint: DeepSpeedCheckpoint) -> bool:
    if model := checkpoint.native.model:
        return model.trainer != NEOX
    return "tensor_model_parallel_size" in checkpoint.native.args


def _is_deepspeedai_fork(checkpoint: DeepSpeedCheckpoint) -> bool:
    model = checkpoint.native.model
    return model is not None and model.trainer == DEEPSPEEDAI


def _add_layout_flags(advice: LaunchAdvice, target: DeepSpeedCheckpoint) -> None:
    """Megatron's flags on which the layout of the files depends."""
    topology = target.topology
    advice.add_flags("--tensor-model-parallel-size", topology.tp)
    advice.add_flags("--pipeline-model-parallel-size", topology.pp)
    if target.native.modules.module:
        advice.add_flags("--no-pipeline-parallel")
    if local_positions.name_in(target):
        advice.add_flags("--sequence-parallel")
    if target.native.modules.experts:
        advice.add_flags("--moe-expert-parallel-size", topology.ep)
        if topology.tp > 1:
            advice.add_flags("--enable-expert-tensor-parallelism")
    for key in ("pp_partition_method", padding.DIVISOR, padding.PAD_TO):
        if value := target.native.args.get(key):
            advice.add_flags("--" + key.replace("_", "-"), value)
    if target.vocabulary.added_tokens and (size := target.native.args.get(padding.GIVEN_SIZE)):
        advice.add_flags("--vocab-size", size)
    if target.native.zero_stage is not None:
        advice.add_flags("--zero-stage", target.native.zero_stage)


def _add_resuming_flags(
    advice: LaunchAdvice, source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, batch: Batch | None
) -> None:
    """Megatron's flags for what the job cannot take over as it was."""
    if target.optimizer is None:
        advice.add_flags("--finetune" if _is_deepspeedai_fork(target) else "--no-load-optim")
    if batch and batch.micro != batches.micro_size(source):
        advice.add_flags("--micro-batch-size", batch.micro)
    if any(loss.name == LossName.RANDOM_STREAMS for loss in target.losses):
        advice.add_flags("--no-load-rng")


def _release_advice(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> str:
    gpus = target.topology.gpus
    start = "Run on 1 GPU" if gpus == 1 else f"Run on {gpus} GPUs"
    source_ran_so = source.is_run and _rounds_rotary_angles(source)
    if _rounds_rotary_angles(target) and not source_ran_so:
        return (
            f"{start} with DeepSpeed 0.19.2 or later, which loads this too. Without a pipeline, "
            f"{target.native.release} casts the fork's rotary frequencies (inv_freq) to bf16, which changes the "
            "loss. With that release, write a pipeline instead: --zero-stage 1."
        )
    return f"{start} with DeepSpeed {target.native.release}."


def _rounds_rotary_angles(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Without a pipeline, the fork's rotary frequencies are a buffer, and older engines cast it to bf16."""
    if not _is_deepspeedai_fork(checkpoint) or not checkpoint.native.modules.module:
        return False
    if not checkpoint.native.args.get("use_rotary_position_embeddings"):
        return False
    return checkpoint.dtype == BFLOAT16 and not checkpoint.native.release.since(release.KEEPS_FP32_BUFFERS)


def adopted_run_advice(target: DeepSpeedCheckpoint) -> str:
    """What a job that comes from another trainer must keep, so that the state reaches its parameters."""
    precision_name = precision.SHORT_NAMES.get(target.dtype, "fp32 or bf16")
    if target.native.zero_stage == 0:  # there the precision decides the layout
        precision_name = precision.SHORT_NAMES.get(target.dtype, "fp32")
    return (
        f"Run in {precision_name}. Build the optimizer as before, and leave 'optimizer' and 'scheduler' out of the "
        "DeepSpeed config. Set its gradient_clipping to the run's own."
    )


def _deepspeed_config(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any]:
    """The settings on which the layout of the optimizer depends."""
    layout = target.native.zero
    zero: dict[str, Any] = {"stage": target.native.zero_stage}
    if layout.form == Form.ZERO:
        zero["round_robin_gradients"] = layout.round_robin
        if layout.aligned:
            zero["parameter_alignment"] = True
    if layout.form == Form.ZERO3:
        zero["sub_group_size"] = layout.sub_group_size
    zero.update(job_settings.zero_changes(source, target))
    if special_state.uses_muon(target):
        zero.update(_muon_settings(layout))
    config: dict[str, Any] = {"zero_optimization": zero}
    if target.dtype != source.dtype:
        config.update(precision.config_sections(target.dtype))
    if layout.form == Form.BF16 and target.native.zero_stage == 1:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if target.native.modules.stacked:
        config["expert_parallel"] = {"autoep_size": target.topology.ep}
    return config


def _muon_settings(layout: ZeroLayout) -> dict[str, Any]:
    """The settings under which Muon finds its momentum as we have written it."""
    if layout.form not in (Form.ZERO, Form.ZERO3):
        return {}
    settings: dict[str, Any] = {"offload_optimizer": {"device": "cpu" if layout.offloaded else "none"}}
    if layout.form == Form.ZERO3:
        settings["reduce_scatter"] = False  # it refuses to start otherwise
        settings["save_muon_momentum_buffer_in_memory"] = False  # loading does not fill that buffer
    return settings


def _trainer_advice(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, path: Path) -> str | None:
    """What the user's own trainer needs besides flags."""
    model = target.native.model
    if model and model.trainer == NEOX:
        config = _neox_config(target, model, path)
        if target.dtype != source.dtype:
            config["precision"] = precision.trainer_arguments(target.dtype)["precision"]
        return f"GPT-NeoX config: {quoting.json_line(config)}"
    if _is_megatron(target):
        return fork_advice(target)
    if target.wrapper:
        return run_files.resume_advice(target.wrapper, path)
    return f"Resume with engine.load_checkpoint({quoting.python_string(path)})."


def _neox_config(target: DeepSpeedCheckpoint, model: Model, path: Path) -> dict[str, Any]:
    args = target.native.args
    config: dict[str, Any] = {
        "model_parallel_size": target.topology.tp,
        "pipe_parallel_size": target.topology.pp if target.native.modules.layers else 0,
    }
    if padding.DIVISOR in args:
        config[padding.DIVISOR] = args[padding.DIVISOR]
    if method := args.get("pp_partition_method"):
        config["pipe_partition_method"] = method
    if head := target.parameters.get(model.naming.spell("head.weight")):
        is_cut_by_inputs = getattr(head.placement, "dim", 0) != 0
        config["output_layer_parallelism"] = "row" if is_cut_by_inputs else "column"
    config["load"] = str(path)
    return config
