"""inspect: what a checkpoint is, what it can become, and what is odd about it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from megatron_ext.commands import reading
from megatron_ext.containers.records import Global, walk
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError, some, well_formed
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed import batch, neutral, run_state, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import launch, loadable, pipeline, retarget
from megatron_ext.options import PathLike, ReadOptions, check
from megatron_ext.trainers.megatron.model import TRAINERS
from megatron_ext.transforms import masters, replicas, tensor_parallel, vocabulary, whole_model
from megatron_ext.wording import sentences

if TYPE_CHECKING:
    from typing_extensions import Unpack

_USUAL_MODULES = r"(torch|numpy|deepspeed|megatron|argparse|collections|pathlib|transformers|(pytorch_)?lightning)\b.*"
_USUAL_NAMES = ("set", "frozenset", "bytearray", "bytes", "dict", "list", "slice", "complex")


@dataclass(frozen=True)
class Report:
    """Plain data: dataclasses.asdict gives what --json prints."""

    path: str
    format: str
    writer: dict[str, Any]
    topology: dict[str, int]
    zero_stage: int | None
    precision: str
    model: dict[str, Any]
    step: int | None
    consumed_samples: int | None
    optimizer: dict[str, Any] | None
    sizes: dict[str, int]
    stages: list[dict[str, Any]]
    valid: dict[str, list[int]]
    warnings: list[str]
    fits: list[dict[str, Any]] | None = None
    version: int = 1
    global_batch: int | None = None


def _number(value: Any) -> Any:
    return value if isinstance(value, (int, float)) and abs(value) < float("inf") else None


def _model(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    model = checkpoint.native.model
    if model is None:
        return {"family": "pipeline" if checkpoint.native.modules.layers else "plain"}
    return {
        "family": "gpt-neox" if model.trainer == "neox" else "megatron-gpt",
        "num_layers": model.naming.layers,
        "hidden_size": model.count("hidden_size"),
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "qkv_layout": model.qkv_layout,
        "tied_embeddings": model.tied,
        "vocab_size": checkpoint.vocabulary.tokens,
        "padded_vocab_size": vocabulary.padded_size(checkpoint),
    }


def _optimizer(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any] | None:
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return None
    groups = max(checkpoint.groups, key=len, default=[])
    return {
        "wrapper": checkpoint.native.zero.form and checkpoint.native.zero.form.value,
        "states": sorted({state for p in checkpoint.parameters.values() for state in p.moments}),
        "step": max(steps.optimizer_steps(checkpoint).values(), default=None),
        "loss_scale": _number(optimizer.loss_scale.value) if optimizer.loss_scale else None,
        "groups": [{key: _number((g.settings or {}).get(key)) for key in ("lr", "weight_decay")} for g in groups],
    }


def _stages(checkpoint: DeepSpeedCheckpoint) -> list[dict[str, Any]]:
    found, model = [], checkpoint.native.model
    for names in checkpoint.native.stages:
        held = set(names)
        canonical = [model.naming.canonical(name) or "" for name in names] if model else []
        found.append(
            {
                "layer_files": [
                    i for i, layer in checkpoint.native.modules.layers.items() if held.intersection(layer.names)
                ],
                "transformer_layers": sorted({int(n.split(".")[1]) for n in canonical if n.startswith("layers.")}),
                "parameters": sum(checkpoint.parameters[name].numel for name in names if name in checkpoint.parameters),
            }
        )
    return found


def _oddities(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    found = [*map(sentences.sentence, checkpoint.notes), *whole_model.missing_note(checkpoint)]
    if checkpoint.mismatched:
        found.append(masters.mismatch_text(checkpoint))
    if disagreement := steps.disagreement(checkpoint):
        found.append(disagreement)
    if checkpoint.other_engines:
        found.append(f"The save holds other models too: {some(checkpoint.other_engines)}. --tag shows each.")
    found += reading.loss_notes(checkpoint)
    if drifts := replicas.drifts(checkpoint):
        found.append(replicas.summary(drifts))
    unknown = tensor_parallel.without_rule(checkpoint)
    if unknown and (checkpoint.native.model or checkpoint.topology.tp > 1):
        found.append(f"TP cannot change without --rules for {some(unknown)}: {next(iter(unknown.values()))}.")
    if checkpoint.optimizer is None:
        found.append("There is no optimizer state, only the weights.")
    elif checkpoint.optimizer.obstacle:
        found.append(sentences.sentence(checkpoint.optimizer.obstacle))
    elif any(group.settings is None for stage in checkpoint.groups for group in stage):
        found.append("The optimizer's settings (learning rate, weight decay) were not saved.")
    if checkpoint.native.model and checkpoint.native.model.qkv_layout == "blocked" and checkpoint.topology.tp > 1:
        found.append("The QKV layout is blocked, which DeepSpeed's own ds_to_universal may scramble.")
    names = (value for value, _ in walk(checkpoint.native.ranks) if isinstance(value, Global))
    if odd := sorted(
        {str(n) for n in names if not re.fullmatch(_USUAL_MODULES, n.module) and n.name not in _USUAL_NAMES}
    ):
        found.append(f"Its pickles name {some(odd)}. We never run them, but a trainer that loads it will.")
    return found


def _batch_divides(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    """Whether the global batch divides by the target's DP and the source's micro batch."""
    samples = batch.global_size(source)
    return samples is None or samples % ((batch.micro_size(source) or 1) * batch.replicas_of(target)) == 0


def _fits(checkpoint: DeepSpeedCheckpoint, gpus: int, valid: dict[str, list[int]]) -> list[dict[str, Any]]:
    found, writer = [], retarget.writer_for(checkpoint, None)
    for pp in (pp for pp in valid["pp"] if gpus % pp == 0):
        staged = pipeline.restage(replace(checkpoint, groups=[]), pp, writer, None, None)
        for tp in (tp for tp in valid["tp"] if gpus // pp % tp == 0):
            dp = gpus // pp // tp
            ep = max(ep for ep in retarget.valid_expert_degrees(checkpoint, dp) if ep <= checkpoint.topology.ep)
            target = replace(staged, topology=Topology(tp, pp, dp, ep))
            if loadable.missorted_state(target):
                continue
            sizes = {"bytes_per_gpu": launch.bytes_per_gpu(target), "batch_divides": _batch_divides(checkpoint, target)}
            found.append({"tp": tp, "pp": pp, "dp": dp, "ep": ep, **sizes})
    return sorted(found, key=lambda fit: (fit["tp"], fit["pp"]))


def inspect(checkpoint: PathLike, *, gpus: int | None = None, **options: Unpack[ReadOptions]) -> Report:
    """Reads the index and samples of the data. With `gpus`, also lists the topologies for that many."""
    check(options, ReadOptions)
    if gpus is not None and gpus < 1:
        raise CheckpointError(f"--gpus must be 1 or more, not {gpus}.")
    source = neutral.as_deepspeed(reading.read(checkpoint, options))
    with well_formed(source.location.folder):
        topology, parameters = source.topology, source.parameters.values()
        valid = {
            "tp": tensor_parallel.valid_degrees(source),
            "pp": pipeline.valid_degrees(source, retarget.writer_for(source, None)),
            "ep": retarget.valid_expert_degrees(source, topology.dp),
        }
        return Report(
            path=str(source.location.folder),
            format=source.format if source.is_run else "state_dict",
            writer={
                "deepspeed": source.native.release.text,
                "trainer": TRAINERS[source.native.model.trainer]
                if source.native.model
                else source.wrapper and source.wrapper.value,
            },
            topology={"tp": topology.tp, "pp": topology.pp, "dp": topology.dp, "ep": topology.ep},
            zero_stage=source.native.zero_stage,
            precision=source.dtype.name,
            model=_model(source),
            step=run_state.step_of(source.native.run),
            consumed_samples=_number(
                source.native.args.get("consumed_train_samples", source.native.run.get("global_samples"))
            ),
            optimizer=_optimizer(source),
            sizes={
                "tensors": len(parameters),
                "parameters": sum(p.numel for p in parameters if p.kind != Kind.BUFFER),
                "trainable_parameters": sum(p.numel for p in parameters if p.kind == Kind.TRAINABLE),
                "files": len(source.files),
                "bytes": sum(path.stat().st_size for path in source.files),
                "bytes_per_gpu": launch.bytes_per_gpu(source),
            },
            stages=_stages(source) if source.native.modules.layers else [],
            valid=valid,
            warnings=_oddities(source),
            fits=None if gpus is None else _fits(source, gpus, valid),
            global_batch=batch.global_size(source),
        )
