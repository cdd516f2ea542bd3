"""For `inspect`: the model, the pipeline's stages, the topologies that a save can take, and what is odd about it."""

from __future__ import annotations

import re
from dataclasses import replace

from megatron_ext.containers.records import Global, walk
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import batch, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import launch, loadable, pipeline, retarget
from megatron_ext.formats.description import Description, Fit, StageSummary, finite_number
from megatron_ext.trainers.megatron.model import NEOX
from megatron_ext.transforms import tensor_parallel, vocabulary

# What the pickles of any trainer name.
_USUAL_MODULES = r"(torch|numpy|deepspeed|megatron|argparse|collections|pathlib|transformers|(pytorch_)?lightning)\b.*"
_USUAL_NAMES = ("set", "frozenset", "bytearray", "bytes", "dict", "list", "slice", "complex")


def _model(checkpoint: DeepSpeedCheckpoint) -> dict[str, object]:
    model = checkpoint.native.model
    if model is None:
        return {"family": "pipeline" if checkpoint.native.modules.layers else "plain"}
    return {
        "family": "gpt-neox" if model.trainer == NEOX else "megatron-gpt",
        "num_layers": model.naming.layers,
        "hidden_size": model.count("hidden_size"),
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "qkv_layout": model.qkv_layout,
        "tied_embeddings": model.tied,
        "vocab_size": checkpoint.vocabulary.tokens,
        "padded_vocab_size": vocabulary.padded_size(checkpoint),
    }


def _consumed_samples(checkpoint: DeepSpeedCheckpoint) -> float | None:
    """The trainer's count, or else the engine's. Unlike `progress.samples`, it need not be a whole number."""
    engine_count = checkpoint.native.run.get("global_samples")
    return finite_number(checkpoint.native.args.get("consumed_train_samples", engine_count))


def _transformer_layers(checkpoint: DeepSpeedCheckpoint, names: list[str]) -> list[int]:
    """The numbers of the blocks that these tensors belong to. Empty for an unknown model."""
    model = checkpoint.native.model
    if model is None:
        return []
    numbers = set()
    for name in names:
        canonical = model.naming.canonical(name)
        if canonical and canonical.startswith("layers."):
            numbers.add(int(canonical.split(".")[1]))
    return sorted(numbers)


def _stages(checkpoint: DeepSpeedCheckpoint) -> list[StageSummary]:
    """Empty unless the model was saved as a pipeline."""
    layers = checkpoint.native.modules.layers
    if not layers:
        return []
    summaries = []
    for names in checkpoint.native.stages:
        on_stage = set(names)
        saved = [checkpoint.parameters[name] for name in names if name in checkpoint.parameters]
        summary = StageSummary(
            layer_files=[index for index, layer in layers.items() if on_stage.intersection(layer.names)],
            transformer_layers=_transformer_layers(checkpoint, names),
            parameters=sum(parameter.numel for parameter in saved),
        )
        summaries.append(summary)
    return summaries


def _batch_divides(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    """Whether the global batch divides by the target's DP and the source's micro batch."""
    global_batch = batch.global_size(source)
    if global_batch is None:
        return True
    micro_batch = batch.micro_size(source) or 1
    return global_batch % (micro_batch * batch.replicas_of(target)) == 0


def _expert_degree(checkpoint: DeepSpeedCheckpoint, dp: int) -> int:
    """The largest EP that fits this DP and is no larger than the source's."""
    return max(ep for ep in retarget.valid_expert_degrees(checkpoint, dp) if ep <= checkpoint.topology.ep)


def _fits(source: DeepSpeedCheckpoint, gpus: int, tp_degrees: list[int], pp_degrees: list[int]) -> list[Fit]:
    """The topologies that use exactly this many GPUs, and that DeepSpeed would load rightly."""
    release = retarget.release_for(source, None)
    fits = []
    for pp in pp_degrees:
        if gpus % pp:
            continue
        staged = pipeline.restage(replace(source, groups=[]), pp, release, None, None)
        for tp in tp_degrees:
            if gpus % (pp * tp):
                continue
            dp = gpus // (pp * tp)
            ep = _expert_degree(source, dp)
            target = replace(staged, topology=Topology(tp, pp, dp, ep))
            if loadable.missorted_state(target):
                continue
            nbytes = launch.bytes_per_gpu(target)
            divides = _batch_divides(source, target)
            fits.append(Fit(tp=tp, pp=pp, dp=dp, ep=ep, bytes_per_gpu=nbytes, batch_divides=divides))
    return sorted(fits, key=lambda fit: (fit["tp"], fit["pp"]))


def _unusual_globals(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    """The classes and functions that the model files' pickles name, and that no trainer is known to need."""
    unusual = set()
    for value, _ in walk(checkpoint.native.ranks):
        if not isinstance(value, Global):
            continue
        if not re.fullmatch(_USUAL_MODULES, value.module) and value.name not in _USUAL_NAMES:
            unusual.add(str(value))
    return sorted(unusual)


def _oddities(checkpoint: DeepSpeedCheckpoint) -> list[Note]:
    notes = []
    model = checkpoint.native.model
    if model and model.qkv_layout == "blocked" and checkpoint.topology.tp > 1:
        notes.append(Note.of("inspect-blocked-qkv"))
    if unusual := _unusual_globals(checkpoint):
        notes.append(Note.of("inspect-unusual-pickles", names=unusual))
    return notes


def describe(checkpoint: DeepSpeedCheckpoint, gpus: int | None) -> Description:
    """What `inspect` shows of a DeepSpeed save. With `gpus`, also the topologies for that many."""
    tp_degrees = tensor_parallel.valid_degrees(checkpoint)
    pp_degrees = pipeline.valid_degrees(checkpoint, retarget.release_for(checkpoint, None))
    ep_degrees = retarget.valid_expert_degrees(checkpoint, checkpoint.topology.dp)
    fits = None
    if gpus is not None:
        fits = _fits(checkpoint, gpus, tp_degrees, pp_degrees)
    form = checkpoint.native.zero.form
    return Description(
        model=_model(checkpoint),
        valid_degrees={"tp": tp_degrees, "pp": pp_degrees, "ep": ep_degrees},
        bytes_per_gpu=launch.bytes_per_gpu(checkpoint),
        fits=fits,
        deepspeed_release=checkpoint.native.release.text,
        zero_stage=checkpoint.native.zero_stage,
        consumed_samples=_consumed_samples(checkpoint),
        optimizer_wrapper=form.value if form else None,
        optimizer_step=max(steps.optimizer_steps(checkpoint).values(), default=None),
        stages=_stages(checkpoint),
        oddities=_oddities(checkpoint),
    )
