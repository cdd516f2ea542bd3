"""Makes a checkpoint of what an iteration's files hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from megatron_ext.containers import torch_read
from megatron_ext.core.checkpoint import Checkpoint, Location, Progress, Topology, Vocabulary
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import OptimizerState
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import Placement
from megatron_ext.core.tensors import cast, merge
from megatron_ext.engine import piecewise, scan
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.megatron_core import (
    bucket_order,
    finding,
    layout,
    optimizer,
    placements,
    read_distributed,
    read_ranks,
)
from megatron_ext.formats.megatron_core.layout import Args, CoreCheckpoint, CoreLayout, Sharding
from megatron_ext.formats.megatron_core.saved import Copies, Saved
from megatron_ext.formats.protocol import Hints
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.megatron import core_names
from megatron_ext.trainers.megatron.model import MEGATRON_CORE, TRAINERS

_MADE_ANEW = ("args", "iteration", "optimizer", "opt_param_scheduler", "content_metadata", "checkpoint_version")
_OF_THIS_JOB = ("rerun_state_machine",)
_SAMPLE_COUNTS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")


def _place_in_model(name: str) -> tuple[int, tuple[int, ...], int, bool]:
    parsed = core_names.parsed(name)
    section = 1 if parsed.numbers else 0 if name.startswith("embedding.") else 2
    position = core_names.ROLES.index(parsed.role) if parsed.role else len(core_names.ROLES)
    return section, parsed.numbers, position, parsed.leaf == "bias"


def _replicas(copies: Copies, placement: Placement) -> Replicas:
    return Replicas([[merge(placement, [copy]) for copy in on_stage] for on_stage in copies])


def _parameter(name: str, weights: Copies, states: Mapping[str, Copies], placement: Placement) -> Parameter:
    if not states:
        kind = Kind.FROZEN if core_names.parsed(name).leaf else Kind.BUFFER
        return Parameter(kind, placement, {WEIGHT: _replicas(weights, placement)})

    masters = states.get("param", weights)
    if len(masters[0]) > len(weights[0]):  # every TP rank has saved its master, and only the first its weight
        weights = [[weights[0][0], *(cast(master, weights[0][0].dtype) for master in masters[0][1:])]]
    saved_states = {WEIGHT: weights, MASTER: masters} | {state: states[state] for state in states if state != "param"}
    replicas = {state: _replicas(copies, placement) for state, copies in saved_states.items()}
    return Parameter(Kind.TRAINABLE, placement, replicas)


def _why_unusable(saved: Saved) -> Note | None:
    """Optimizers whose tensors are not an fp32 master and Adam's moments in the weight's own order."""
    args = saved.args
    if saved.unusable or saved.sharding is None:
        return saved.unusable
    settings = []
    if args.get("optimizer", "adam") != "adam":
        settings.append(f"optimizer = {args['optimizer']}")
    if args.get("moe_mlp_glu_interleave_size"):
        settings.append("moe_mlp_glu_interleave_size")
    examples = [states["param"][0][0].dtype for states in saved.states.values() if "param" in states]
    examples += [buffer.master_dtype for buffer in saved.buffers.values()]
    if any(dtype != FLOAT32 for dtype in examples):
        settings.append("masters that are not fp32 (use_precision_aware_optimizer)")
    if not optimizer.saved_groups(saved.optimizers):
        settings.append("no param_groups")
    return Note.of("core-optimizer-unread", settings=settings) if settings else None


def _mismatched(saved: Saved) -> list[str]:
    def disagreeing(name: str, reader: Reader) -> str | None:
        fits = bucket_order.rounds_to(saved.states[name]["param"][0][0], saved.weights[name][0][0], reader)
        return None if fits else name

    return scan.find_in_samples(disagreeing, [name for name, states in saved.states.items() if "param" in states])


def _with_optimizer(checkpoint: CoreCheckpoint, saved: Saved) -> CoreCheckpoint:
    counts = optimizer.step_counts(saved.optimizers)
    if len(counts) > 1:
        raise DamagedError(f"The optimizers in {checkpoint.location.folder} are at the steps {counts}. {RESTORE}")
    step = counts[0] if counts else checkpoint.progress.step or 0
    names = [name for name in checkpoint.parameters if name in saved.states]
    trained = {name: torch_optimizer.with_count(checkpoint.parameters[name], step) for name in names}
    parameters = checkpoint.parameters | trained
    grouping = optimizer.grouping(saved.optimizers, trained, saved.args)

    has_masters = any("param" in states for states in saved.states.values())
    state = OptimizerState(optimizer.loss_scale(saved.optimizers, saved.args), has_masters=has_masters)
    if grouping.unsure:
        why = Note.of("core-groups-ambiguous", names=grouping.unsure)
        state = replace(state, assumed_order=Loss(LossName.OPTIMIZER_STATE, why))

    mismatched = [] if saved.buffers else _mismatched(saved)
    is_by_older_release = saved.common.get("checkpoint_version", 3.0) < 3.1 and layout.TRUE_VOCABULARY not in saved.args
    if mismatched and saved.sharding == Sharding.FULL and is_by_older_release:
        state = replace(state, damage=Note.of("core-state-shifted", count=len(mismatched), total=len(trained)))
    return replace(
        checkpoint, parameters=parameters, groups=[grouping.groups], optimizer=state, mismatched=tuple(mismatched)
    )


def _with_train_state(saved: Saved, location: Location, check_crc: bool) -> Args:
    """From release 0.21 on, the counts of samples are in a file of their own."""
    path = location.folder / layout.TRAIN_STATE
    if not folders.exists(path):
        return saved.args
    saved.files.append(path)
    state = torch_read.load(path, check_crc)
    return {
        **saved.args,
        **{key: int(piecewise.read_checked(state[key]).item()) for key in _SAMPLE_COUNTS if key in state},
    }


def _topology(args: Args) -> Topology:
    """Context parallelism counts as DP, as it does for the optimizer."""
    degrees = {
        "tp": layout.count(args, "tensor_model_parallel_size"),
        "pp": layout.count(args, "pipeline_model_parallel_size"),
        "ep": layout.count(args, "expert_model_parallel_size"),
    }
    dp = max(1, layout.count(args, "world_size") // (degrees["tp"] * degrees["pp"]))
    return Topology().with_degrees(degrees | {"dp": dp})


def _tokens(saved: Saved, location: Location) -> int | None:
    """Only a tokenizer without files leaves its size in the arguments. Older releases add a token to that."""
    args = saved.args
    if layout.TRUE_VOCABULARY in args:
        return layout.count(args, layout.TRUE_VOCABULARY, default=0) or None
    if args.get("tokenizer_type") != "NullTokenizer" or not args.get("vocab_size"):
        return None
    is_older = folders.exists(location.folder / layout.COMMON) or "layernorm_epsilon" not in args
    tokens = layout.count(args, "vocab_size") + is_older
    return min(tokens, layout.count(args, "padded_vocab_size", default=tokens))


def _progress(saved: Saved) -> Progress:
    step = saved.common.get("iteration")
    samples = saved.args.get("consumed_train_samples")
    return Progress(
        step=step if type(step) is int else None,
        samples=samples if type(samples) is int else None,
        global_batch=layout.count(saved.args, "global_batch_size", default=0) or None,
        micro_batch=layout.count(saved.args, "micro_batch_size", default=0) or None,
        scheduler=saved.common.get("opt_param_scheduler"),
    )


def read(location: Location, hints: Hints) -> CoreCheckpoint:
    """The checkpoint at a location that `finding.locate` gave."""
    container = read_ranks if finding.rank_folders(location.folder) else read_distributed
    saved = container.read(location.folder, hints.custom.args, hints.check_crc)
    saved.args = _with_train_state(saved, location, hints.check_crc)

    unusable = _why_unusable(saved)
    disagreement = None
    if saved.buffers and not unusable:
        saved.states, unusable, disagreement = bucket_order.proof(saved)
    if unusable:
        saved.states = {}

    shapes = {name: copies[0][0].shape for name, copies in saved.weights.items()}
    heads = placements.Heads.of(saved.args)
    parameters = {}
    for name in sorted(shapes, key=_place_in_model):
        placement = placements.placement(name, shapes, heads)
        parameters[name] = _parameter(name, saved.weights[name], saved.states.get(name, {}), placement)

    native = CoreLayout(
        saved.args,
        saved.sharding,
        common={key: value for key, value in saved.common.items() if key not in (*_MADE_ANEW, *_OF_THIS_JOB)},
        stacks_layers=saved.stacks_layers,
        objects=saved.objects,
        generators=saved.generators,
        is_release=location.folder.name == layout.RELEASE,
        disagreement=disagreement,
    )
    checkpoint = Checkpoint(
        layout.NAME,
        location,
        native,
        files=tuple(saved.files),
        topology=_topology(saved.args),
        trainer=TRAINERS[MEGATRON_CORE],
        parameters=parameters,
        vocabulary=Vocabulary(_tokens(saved, location), is_padded=True),
        unusable_optimizer=Loss(LossName.OPTIMIZER_STATE, unusable) if unusable else None,
        progress=_progress(saved),
        side_files=finding.side_files(location.folder),
    )
    return _with_optimizer(checkpoint, saved) if saved.states else checkpoint
