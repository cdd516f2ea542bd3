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
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind
from megatron_ext.formats.deepspeed import batch as batches
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.batch import Batch
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.target import continuation, loadable, local_positions, padding
from megatron_ext.formats.protocol import LaunchAdvice
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, NEOX


def _is_megatron(checkpoint: DeepSpeedCheckpoint) -> bool:
    model = checkpoint.native.model
    return model.trainer != NEOX if model else "tensor_model_parallel_size" in checkpoint.native.args


def changed_batch(source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint) -> Batch | None:
    """The batch settings that keep the global batch, if DP has changed and any do."""
    replicas = batches.replicas_of(checkpoint)
    return continuation.target_batch(source, replicas) if replicas != batches.replicas_of(source) else None


def flags(source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint, target: Path) -> list[str]:
    """The trainer's command-line arguments."""
    batch = changed_batch(source, checkpoint)
    if batch and checkpoint.wrapper == Wrapper.TRAINER:
        sizes = {"--per_device_train_batch_size": batch.micro, "--gradient_accumulation_steps": batch.accumulation}
        return [str(word) for pair in sizes.items() for word in pair]
    if not _is_megatron(checkpoint):
        return []
    args, topology = checkpoint.native.args, checkpoint.topology
    found: list[Any] = [
        "--tensor-model-parallel-size",
        topology.tp,
        "--pipeline-model-parallel-size",
        topology.pp,
    ]
    if checkpoint.native.modules.module:
        found.append("--no-pipeline-parallel")
    if local_positions.name_in(checkpoint):
        found.append("--sequence-parallel")
    if checkpoint.native.modules.experts:
        found += [
            "--moe-expert-parallel-size",
            topology.ep,
            *["--enable-expert-tensor-parallelism"] * (topology.tp > 1),
        ]
    for key in ("pp_partition_method", padding.DIVISOR, padding.PAD_TO):
        found += [f"--{key.replace('_', '-')}", args[key]] if args.get(key) else []
    if checkpoint.native.zero_stage is not None:
        found += ["--zero-stage", checkpoint.native.zero_stage]
    if checkpoint.optimizer is None:
        found.append(
            "--finetune"
            if checkpoint.native.model and checkpoint.native.model.trainer == DEEPSPEEDAI
            else "--no-load-optim"
        )
    if batch and batch.micro != batches.micro_size(source):
        found += ["--micro-batch-size", batch.micro]
    if any(loss.name == LossName.RANDOM_STREAMS for loss in checkpoint.losses):
        found.append("--no-load-rng")
    return [*map(str, found), "--load", str(target)]


def deepspeed_config(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    """The settings on which the layout depends."""
    optimizer, stage = checkpoint.optimizer, checkpoint.native.zero_stage
    if optimizer is None:
        return {}
    zero: dict[str, Any] = {"stage": stage}
    if checkpoint.native.zero.form == Form.ZERO:
        zero |= {"round_robin_gradients": checkpoint.native.zero.round_robin} | (
            {"parameter_alignment": True} if checkpoint.native.zero.aligned else {}
        )
    if checkpoint.native.zero.form == Form.ZERO3:
        zero["sub_group_size"] = checkpoint.native.zero.sub_group_size
    accumulates = checkpoint.native.zero.form == Form.BF16 and stage == 1
    return {"zero_optimization": zero} | ({"data_types": {"grad_accum_dtype": "fp32"}} if accumulates else {})


def fork_advice(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """Which commits of the deepspeedai fork have this QKV layout."""
    model = checkpoint.native.model
    if not model or model.trainer != DEEPSPEEDAI or not model.qkv_layout:
        return None
    when = "from" if model.qkv_layout == "blocked" else "before"
    return f"The QKV layout is {model.qkv_layout}: use the fork as it is {when} commit 676a482c (December 2024)."


def _batch_advice(batch: Batch, wrapper: Wrapper | None) -> str:
    start = f"To keep the global batch of {batch.samples}"
    if wrapper == Wrapper.TRAINER:
        return f"{start}, and with it the place in the data and the schedule, use the flags below."
    if wrapper == Wrapper.LIGHTNING:
        return (
            f"{start}, and with it the place in the data and the schedule, give the DataLoader "
            f"batch_size={batch.micro} and the Trainer accumulate_grad_batches={batch.accumulation}."
        )
    return f"{start}, use a micro batch of {batch.micro} and {batch.accumulation} as gradient_accumulation_steps."


def _rounds_rotary_angles(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Without a pipeline, the fork's rotary frequencies are a buffer, and older engines cast it to bf16."""
    model = checkpoint.native.model
    if (
        not model
        or model.trainer != DEEPSPEEDAI
        or not checkpoint.native.modules.module
        or checkpoint.dtype != BFLOAT16
    ):
        return False
    rotary = bool(checkpoint.native.args.get("use_rotary_position_embeddings"))
    return rotary and not checkpoint.native.release.since(release.KEEPS_FP32_BUFFERS)


def _release_advice(source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint) -> str:
    gpus = checkpoint.topology.gpus
    start = f"Run on {gpus} GPU{'s' * (gpus > 1)}"
    ran_so = source.is_run and _rounds_rotary_angles(source)
    if _rounds_rotary_angles(checkpoint) and not ran_so:
        return (
            f"{start} with DeepSpeed 0.19.2 or later, which loads this too. Without a pipeline, "
            f"{checkpoint.native.release} casts the fork's rotary frequencies (inv_freq) to bf16, which changes the "
            "loss. With that release, write a pipeline instead: --zero-stage 1."
        )
    return f"{start} with DeepSpeed {checkpoint.native.release}."


def advice(source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint, target: Path) -> list[str]:
    """What the job needs besides the flags, in words."""
    topology, model, lines = checkpoint.topology, checkpoint.native.model, []
    if checkpoint.native.ranks:
        lines.append(_release_advice(source, checkpoint))
    if batch := changed_batch(source, checkpoint):
        lines.append(_batch_advice(batch, checkpoint.wrapper))
    if config := deepspeed_config(checkpoint):
        lines.append(f"DeepSpeed config: {json.dumps(config)}")
    if model and model.trainer == NEOX:
        settings: dict[str, Any] = {
            "model_parallel_size": topology.tp,
            "pipe_parallel_size": topology.pp if checkpoint.native.modules.layers else 0,
        }
        settings |= {key: checkpoint.native.args[key] for key in (padding.DIVISOR,) if key in checkpoint.native.args}
        if method := checkpoint.native.args.get("pp_partition_method"):
            settings["pipe_partition_method"] = method
        if head := checkpoint.parameters.get(model.naming.spell("head.weight")):
            settings["output_layer_parallelism"] = "row" if getattr(head.placement, "dim", 0) else "column"
        lines.append(f"GPT-NeoX config: {quoting.json_line({**settings, 'load': str(target)})}")
    elif fork := fork_advice(checkpoint):
        lines.append(fork)
    elif not _is_megatron(checkpoint):
        calls: dict[Wrapper | None, str] = {
            Wrapper.TRAINER: "trainer.train(resume_from_checkpoint=",
            Wrapper.LIGHTNING: "trainer.fit(..., ckpt_path=",
            Wrapper.ACCELERATE: "accelerator.load_state(",
        }
        call = calls.get(checkpoint.wrapper, "engine.load_checkpoint(")
        lines.append(f"Resume with {call}{quoting.python_string(target)}).")
    return lines


def notes(target: DeepSpeedCheckpoint) -> list[str]:
    if target.topology.tp * target.topology.pp <= loadable.SORTED_RANKS:
        return []
    return [
        f"With over {loadable.SORTED_RANKS} model-parallel ranks, DeepSpeed sorts mp_rank_100 before mp_rank_11 and "
        "gives ranks each other's generator states, as it does with its own saves."
    ]


def bytes_per_gpu(checkpoint: DeepSpeedCheckpoint) -> int:
    """Weights and optimizer state on the fullest GPU. Gradients and activations come on top."""
    topology, _optimizer = checkpoint.topology, checkpoint.optimizer
    shared = checkpoint.native.zero.form in (Form.ZERO, Form.BF16, Form.ZERO3)

    def held(name: str) -> float:
        parameter = checkpoint.parameters[name]
        ep = topology.ep if is_expert(name) else 1
        numel = prod(parameter.placement.shard_shape(0, topology.tp)) / ep
        states = [
            s
            for s in parameter.states
            if s != WEIGHT and not (s == MASTER and checkpoint.native.zero.form == Form.PLAIN)
        ]
        weight = parameter.dtype().itemsize / (
            topology.dp if checkpoint.native.zero_stage == 3 and parameter.kind != Kind.BUFFER else 1
        )
        return numel * (weight + sum(parameter.dtype(s).itemsize for s in states) / (topology.dp / ep if shared else 1))

    stages = checkpoint.native.stages if topology.pp > 1 and checkpoint.native.stages else [list(checkpoint.parameters)]
    return round(max(sum(map(held, names)) for names in stages))


def advice_for(source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint, target: Path) -> LaunchAdvice:
    """All that a job needs to load `checkpoint` from the save directory `target`."""
    return LaunchAdvice(
        lines=advice(source, checkpoint, target),
        flags=flags(source, checkpoint, target),
        topology=checkpoint.topology,
        bytes_per_gpu=bytes_per_gpu(checkpoint),
    )
