"""What to tell the trainer so that it loads a checkpoint that we wrote."""

from __future__ import annotations

import json
from math import prod
from pathlib import Path
from typing import Any

from megatron_ext.errors import choices, some
from megatron_ext.families.megatron import DEEPSPEEDAI, NEOX
from megatron_ext.formats import run_state, side_files
from megatron_ext.formats.checkpoint import MASTER, WEIGHT, Checkpoint, Form, Kind
from megatron_ext.formats.experts import is_expert
from megatron_ext.transforms import vocabulary
from megatron_ext.transforms.restate import UNKNOWN_GENERATOR, sequence_parallel


def _is_megatron(checkpoint: Checkpoint) -> bool:
    model = checkpoint.model
    return model.trainer != NEOX if model else "tensor_model_parallel_size" in checkpoint.args


def flags(checkpoint: Checkpoint, target: Path) -> list[str]:
    if not _is_megatron(checkpoint):
        return []
    args, topology = checkpoint.args, checkpoint.topology
    found: list[Any] = [
        "--tensor-model-parallel-size",
        topology.tp,
        "--pipeline-model-parallel-size",
        topology.pp,
    ]
    if checkpoint.modules.module:
        found.append("--no-pipeline-parallel")
    if checkpoint.modules.experts:
        found += [
            "--moe-expert-parallel-size",
            topology.ep,
            *["--enable-expert-tensor-parallelism"] * (topology.tp > 1),
        ]
    for key in ("pp_partition_method", vocabulary.DIVISOR, vocabulary.PAD_TO):
        found += [f"--{key.replace('_', '-')}", args[key]] if args.get(key) else []
    if checkpoint.zero_stage is not None:
        found += ["--zero-stage", checkpoint.zero_stage]
    if checkpoint.optimizer is None:
        found.append(
            "--finetune" if checkpoint.model and checkpoint.model.trainer == DEEPSPEEDAI else "--no-load-optim"
        )
    if any(note.startswith(UNKNOWN_GENERATOR) for note in checkpoint.notes):
        found.append("--no-load-rng")
    return [*map(str, found), "--load", str(target)]


def deepspeed_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings on which the layout depends."""
    optimizer, stage = checkpoint.optimizer, checkpoint.zero_stage
    if optimizer is None:
        return {}
    zero: dict[str, Any] = {"stage": stage}
    if optimizer.form == Form.ZERO:
        zero |= {"round_robin_gradients": optimizer.round_robin} | (
            {"parameter_alignment": True} if optimizer.aligned else {}
        )
    if optimizer.form == Form.ZERO3:
        zero["sub_group_size"] = optimizer.sub_group_size
    accumulates = optimizer.form == Form.BF16 and stage == 1
    return {"zero_optimization": zero} | ({"data_types": {"grad_accum_dtype": "fp32"}} if accumulates else {})


def advice(checkpoint: Checkpoint, target: Path) -> list[str]:
    topology, model, lines = checkpoint.topology, checkpoint.model, []
    if checkpoint.ranks:
        lines.append(f"Run on {topology.gpus} GPU{'s' * (topology.gpus > 1)} with DeepSpeed {checkpoint.release}.")
    if config := deepspeed_config(checkpoint):
        lines.append(f"DeepSpeed config: {json.dumps(config)}")
    if model and model.trainer == NEOX:
        settings: dict[str, Any] = {
            "model_parallel_size": topology.tp,
            "pipe_parallel_size": topology.pp if checkpoint.modules.layers else 0,
        }
        settings |= {key: checkpoint.args[key] for key in (vocabulary.DIVISOR,) if key in checkpoint.args}
        if head := checkpoint.parameters.get(model.naming.spell("head.weight")):
            settings["output_layer_parallelism"] = "row" if getattr(head.placement, "dim", 0) else "column"
        lines.append(f"GPT-NeoX config: {json.dumps({**settings, 'load': str(target)})}")
    elif model and model.trainer == DEEPSPEEDAI and model.qkv_layout:
        when = "from" if model.qkv_layout == "blocked" else "before"
        lines.append(
            f"The QKV layout is {model.qkv_layout}: use the fork as it is {when} commit 676a482c (December 2024)."
        )
    elif not _is_megatron(checkpoint):
        calls = {
            "Hugging Face Trainer": "trainer.train(resume_from_checkpoint=",
            "Lightning": "trainer.fit(..., ckpt_path=",
            "Accelerate": "accelerator.load_state(",
        }
        call = calls.get(side_files.wrapper(checkpoint.location) or "", "engine.load_checkpoint(")
        lines.append(f"Resume with {call}{str(target)!r}).")
    return lines


def warnings(source: Checkpoint, target: Checkpoint) -> list[str]:
    config, args, found = run_state.config_of(source.run), source.args, []
    old, dp = (c.topology.dp // sequence_parallel(c) for c in (source, target))
    batch = args.get("global_batch_size") or config.get("train_batch_size")
    micro = (
        args.get("micro_batch_size")
        or config.get("train_micro_batch_size_per_gpu")
        or args.get("train_micro_batch_size_per_gpu")
    )
    if type(batch) is int and 0 < batch < 1 << 24:
        micro = micro if type(micro) is int and micro > 0 else 1
        if batch % (micro * dp):
            sizes = [size for size in range(1, min(batch // dp, 4 * micro) + 1) if batch % (size * dp) == 0]
            remedy = f"Use a micro batch of {choices(sizes[-6:])}." if sizes else "Change the global batch, or DP."
            found.append(f"The global batch of {batch} no longer divides by micro batch {micro} x DP {dp}. {remedy}")
    elif dp != old and target.optimizer and source.format != "state_dict":
        found.append(f"DP goes from {old} to {dp}. Adjust gradient accumulation, or the global batch will change.")
    counts = [len(stage) for stage in target.groups]
    if target.optimizer and target.optimizer.form == Form.ZERO and len(set(counts)) > 1:
        found.append(
            f"The pipeline stages have {some(counts, 16)} optimizer groups. ZeRO stage 1 reduces over all stages once "
            "for each group, so any job of this PP hangs in its first step. Choose a PP that gives every stage a block."
        )
    if target.topology.tp * target.topology.pp > 100:
        found.append(
            "With over 100 model-parallel ranks, DeepSpeed sorts mp_rank_100 before mp_rank_11 and gives ranks "
            "each other's model files, as it does with its own saves. That swaps their generator states"
            + (
                ", and at this stage their optimizers: use stage 1."
                if target.optimizer and target.optimizer.form in (Form.FLAT, Form.SHAPED, Form.PLAIN)
                else "."
            )
        )
    return found


def bytes_per_gpu(checkpoint: Checkpoint) -> int:
    """Weights and optimizer state on the fullest GPU. Gradients and activations come on top."""
    topology, optimizer = checkpoint.topology, checkpoint.optimizer
    shared = optimizer is not None and optimizer.form in (Form.ZERO, Form.BF16, Form.ZERO3)

    def held(name: str) -> float:
        parameter = checkpoint.parameters[name]
        ep = topology.ep if is_expert(name) else 1
        numel = prod(parameter.placement.shard_shape(0, topology.tp)) / ep
        states = [
            s
            for s in parameter.copies
            if s != WEIGHT and not (s == MASTER and optimizer and optimizer.form == Form.PLAIN)
        ]
        weight = parameter.dtype().itemsize / (
            topology.dp if checkpoint.zero_stage == 3 and parameter.kind != Kind.BUFFER else 1
        )
        return numel * (weight + sum(parameter.dtype(s).itemsize for s in states) / (topology.dp / ep if shared else 1))

    stages = checkpoint.stages if topology.pp > 1 and checkpoint.stages else [list(checkpoint.parameters)]
    return round(max(sum(map(held, names)) for names in stages))
