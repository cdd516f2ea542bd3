"""The job that is to load a result: its degrees, its vocabulary, its arguments and its flags.

The files fit any job. Its degrees go into `args`, and are checked so that it can be launched as it is advised.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any

from megatron_ext.containers.records import Global
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.placement import Sliced
from megatron_ext.formats.megatron_core import keys, layout
from megatron_ext.formats.megatron_core.layout import CoreCheckpoint, Sharding, count
from megatron_ext.formats.megatron_core.placements import Heads
from megatron_ext.trainers import batch
from megatron_ext.trainers.megatron import core_names
from megatron_ext.trainers.megatron.arguments import Arguments
from megatron_ext.transforms import vocabulary

_DIVISOR = "make_vocab_size_divisible_by"  # the job pads its tokenizer's size to a multiple of this times TP
_USUAL_DIVISOR = 128
# What describes a pipeline whose stages differ.
_UNEVEN = {
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}


@dataclass(frozen=True)
class Job:
    """Its degrees."""

    topology: Topology
    vpp: int  # model chunks on each stage
    expert_tp: int
    context: int  # how many of the DP ranks share each sample
    keeps_pipeline: bool

    @property
    def replicas(self) -> int:
        """How many ranks take samples of their own."""
        return self.topology.dp // self.context

    @property
    def has_expert_optimizer(self) -> bool:
        """Whether the experts have an optimizer to themselves."""
        return self.topology.ep > 1 or self.expert_tp != self.topology.tp


def valid_tp(checkpoint: CoreCheckpoint) -> list[int]:
    """Recent releases share a key/value head out among several ranks too."""
    heads = Heads.of(checkpoint.native.args)
    has_expert_tp = _own_expert_tp(checkpoint) is not None
    common_divisor = heads.queries
    for name, parameter in checkpoint.parameters.items():
        placement = parameter.placement
        follows_tp = not vocabulary.is_vocabulary(parameter) and not (has_expert_tp and keys.is_expert(name))
        if isinstance(placement, Sliced) and follows_tp:
            sizes = [placement.shape[0]] if placement.groups else [size for _, size in placement.sizes]
            common_divisor = gcd(common_divisor, *sizes)
    return [tp for tp in batch.divisors(common_divisor) if heads.groups % tp == 0 or tp % heads.groups == 0]


def valid_pp(checkpoint: CoreCheckpoint) -> list[int]:
    """Those that give every stage as many layers, and the source's own."""
    return sorted({*batch.divisors(count(checkpoint.native.args, "num_layers")), checkpoint.topology.pp})


def _own_expert_tp(checkpoint: CoreCheckpoint) -> int | None:
    """The experts' TP, unless it just follows the model's."""
    args = checkpoint.native.args
    is_own = args.get("num_experts") and layout.expert_tp(args) != count(args, "tensor_model_parallel_size")
    return layout.expert_tp(args) if is_own else None


def valid_ep(checkpoint: CoreCheckpoint, topology: Topology) -> list[int]:
    """Those that share out both the experts and one stage's GPUs."""
    gpus_per_expert = _own_expert_tp(checkpoint) or topology.tp
    experts = count(checkpoint.native.args, "num_experts")
    return [ep for ep in batch.divisors(experts) if topology.tp * topology.dp % (ep * gpus_per_expert) == 0]


def _vpp(checkpoint: CoreCheckpoint, pp: int, given: int | None) -> int:
    own = count(checkpoint.native.args, "virtual_pipeline_model_parallel_size")
    if given is None:
        return own if pp == checkpoint.topology.pp else 1
    if type(given) is not int or given < 1:
        raise CheckpointError(f"--vpp must be a whole number of 1 or more, not {given}.")
    if given > 1 and pp == 1:
        raise CheckpointError("Virtual stages need a pipeline. Give --pp 2 or more, or leave --vpp out.")
    return given


def described_by(checkpoint: CoreCheckpoint, options: Mapping[str, Any]) -> Job:
    """The source's degrees with the user's on top. Refuses those that Megatron would."""
    args = checkpoint.native.args
    topology = checkpoint.topology.with_degrees(options)
    if topology.tp != count(args, "tensor_model_parallel_size") and topology.tp not in valid_tp(checkpoint):
        raise CheckpointError(
            f"Cannot use TP={topology.tp}: it must divide the {Heads.of(args).queries} heads and the MLP's width. "
            f"Choose {choices(valid_tp(checkpoint))}."
        )

    vpp = _vpp(checkpoint, topology.pp, options.get("vpp"))
    own_pipeline = (count(args, "pipeline_model_parallel_size"), count(args, "virtual_pipeline_model_parallel_size"))
    keeps_pipeline = (topology.pp, vpp) == own_pipeline
    layers = count(args, "num_layers")
    if not keeps_pipeline and layers % (topology.pp * vpp):
        raise CheckpointError(
            f"Cannot use PP={topology.pp}{f' with --vpp {vpp}' * (vpp > 1)}: the model has {layers} layers. Choose "
            f"stages and chunks that make {choices(batch.divisors(layers))} in all. The result also loads in an "
            "uneven pipeline, which the job's own flags describe."
        )

    valid = valid_ep(checkpoint, topology)
    if topology.ep not in valid:
        reason = (
            f"it must divide DP={topology.dp} and the experts" if args.get("num_experts") else "there are no experts"
        )
        remedy = f"Choose --ep {choices(valid)}." if valid else "Choose more GPUs for each stage."
        raise CheckpointError(f"Cannot use EP={topology.ep}: {reason}. {remedy}")
    context = gcd(count(args, "context_parallel_size"), topology.dp)
    return Job(topology, vpp, _own_expert_tp(checkpoint) or topology.tp, context, keeps_pipeline)


def _rows(checkpoint: CoreCheckpoint, old_rows: int, tp: int, wanted: int | str | None) -> int:
    """Padding rows take part in the loss, so by default they stay as they are wherever TP allows."""
    if wanted is None and old_rows % tp:
        multiple = tp * gcd(count(checkpoint.native.args, _DIVISOR, default=_USUAL_DIVISOR), _USUAL_DIVISOR)
        return old_rows + -old_rows % multiple
    rows = old_rows if wanted in (None, "keep") else wanted
    return vocabulary.checked_rows(rows, old_rows, checkpoint.vocabulary.tokens, tp)


def with_vocabulary_for(checkpoint: CoreCheckpoint, tp: int, options: Mapping[str, Any]) -> CoreCheckpoint:
    """With rows that divide by `tp`."""
    old_rows = vocabulary.padded_size(checkpoint)
    if old_rows is None:
        return checkpoint
    rows = _rows(checkpoint, old_rows, tp, options.get("padded_vocab_size"))
    if rows == old_rows:
        return checkpoint
    resized = vocabulary.with_size(checkpoint, rows, mean=vocabulary.starts_as_mean(options.get("new_rows")))
    return resized.noting(vocabulary.resize_note(old_rows, rows, options.get("new_rows"), could_keep=False))


def _add_vocabulary(arguments: Arguments, checkpoint: CoreCheckpoint, tp: int) -> None:
    """With a divisor at which the job pads to exactly the saved rows. Its loader would cut or pad them unasked."""
    args = checkpoint.native.args
    rows = vocabulary.padded_size(checkpoint)
    if rows is None:
        return
    tokens = checkpoint.vocabulary.tokens
    divisor = count(args, _DIVISOR, default=_USUAL_DIVISOR)
    is_unchanged = (rows, tp) == (args.get("padded_vocab_size"), args.get("tensor_model_parallel_size"))
    # A config's vocab_size, which we record as the tokens, may be more than its tokenizer has. Qwen's is.
    is_tokenizers_size = args.get("tokenizer_type") == "NullTokenizer"
    pads_so_anyway = is_tokenizers_size and tokens is not None and tokens + -tokens % (divisor * tp) == rows
    arguments.add_value(_DIVISOR, divisor if is_unchanged or pads_so_anyway else rows // tp)
    arguments.saved |= {"padded_vocab_size": rows, layout.TRUE_VOCABULARY: tokens}
    if checkpoint.vocabulary.added_tokens and args.get("vocab_size"):
        arguments.add_value("vocab_size", args["vocab_size"] + checkpoint.vocabulary.added_tokens)


def _add_degrees(arguments: Arguments, checkpoint: CoreCheckpoint, job: Job) -> None:
    topology = job.topology
    arguments.add_value("tensor_model_parallel_size", topology.tp)
    arguments.add_value("pipeline_model_parallel_size", topology.pp)
    arguments.saved |= {"world_size": topology.gpus, "data_parallel_size": job.replicas, "context_parallel_size": 1}
    arguments.saved |= {
        "transformer_pipeline_model_parallel_size": topology.pp,
        "expert_tensor_parallel_size": job.expert_tp,
    }
    if job.context > 1:
        arguments.add_value("context_parallel_size", job.context)
    if checkpoint.native.args.get("num_experts"):
        arguments.add_value("expert_model_parallel_size", topology.ep)
    if job.expert_tp != topology.tp:
        arguments.add_value("expert_tensor_parallel_size", job.expert_tp)

    is_uneven = job.keeps_pipeline and any(map(checkpoint.native.args.get, _UNEVEN))
    if not is_uneven:
        arguments.saved |= {**_UNEVEN, "num_layers_per_virtual_pipeline_stage": None}
        arguments.saved["virtual_pipeline_model_parallel_size"] = job.vpp if job.vpp > 1 else None
        arguments.saved["num_virtual_stages_per_pipeline_rank"] = None
        if job.vpp > 1:
            arguments.add_value("num_virtual_stages_per_pipeline_rank", job.vpp)


def micro_batch(checkpoint: CoreCheckpoint, job: Job) -> int | Note | None:
    """The largest, up to the run's own, with which the job keeps the global batch. A note if there is none."""
    samples = checkpoint.progress.global_batch
    if samples is None:
        return None
    if samples % job.replicas:
        return Note.of("batch-does-not-divide", samples=samples, dp=job.replicas)
    return batch.shared_out(samples, job.replicas, largest_micro=checkpoint.progress.micro_batch or 1).micro


def arguments_for(checkpoint: CoreCheckpoint, job: Job, keeps_generators: bool) -> Arguments:
    """Those of the saved arguments that the job changes, and the flags that it needs for them."""
    args = checkpoint.native.args
    arguments = Arguments()
    _add_degrees(arguments, checkpoint, job)
    _add_vocabulary(arguments, checkpoint, job.topology.tp)
    micro = micro_batch(checkpoint, job)
    if isinstance(micro, int) and micro != checkpoint.progress.micro_batch:
        arguments.add_value("micro_batch_size", micro)

    for key, dtype in (("fp16", FLOAT16), ("bf16", BFLOAT16)):
        if args.get(key) != (checkpoint.dtype == dtype):
            arguments.add_switch(key, checkpoint.dtype == dtype)
    arguments.saved["params_dtype"] = Global("torch", checkpoint.dtype.name)
    if args.get("ckpt_format") != "torch_dist":
        arguments.add_value("ckpt_format", "torch_dist")
    if checkpoint.optimizer is None and not checkpoint.native.is_release:
        arguments.flags.append("--no-load-optim")
    arguments.saved |= {"use_dist_ckpt": True, "no_save_optim": checkpoint.optimizer is None}
    arguments.saved |= {"no_save_rng": not keeps_generators, "consumed_train_samples": checkpoint.progress.samples or 0}
    if checkpoint.progress.restarted:
        arguments.saved |= {"consumed_valid_samples": 0, "skipped_train_samples": 0}
    return arguments


def bytes_per_gpu(checkpoint: CoreCheckpoint, job: Job) -> int:
    """Weights and optimizer state on the fullest GPU, if all stages have as many layers."""
    topology = job.topology
    is_distributed = checkpoint.native.sharding != Sharding.PLAIN
    in_layers = first = last = 0.0
    for name, parameter in checkpoint.parameters.items():
        sharers = topology.tp if isinstance(parameter.placement, Sliced) else 1
        if keys.is_expert(name):
            sharers = topology.ep * job.expert_tp
        state_bytes = sum(
            parameter.dtype(state).itemsize for state in (MASTER, *parameter.moments) if state in parameter.states
        )
        state_sharers = sharers
        if is_distributed:
            state_sharers = topology.dp * (topology.tp if keys.is_expert(name) else sharers)
        nbytes = parameter.numel * (parameter.dtype().itemsize / sharers + state_bytes / state_sharers)
        if core_names.parsed(name).numbers:
            in_layers += nbytes
        elif name.startswith("embedding."):
            first += nbytes
        else:
            last += nbytes
    return round(in_layers / topology.pp + (first + last if topology.pp == 1 else max(first, last)))
