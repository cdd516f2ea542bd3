"""The run state of each rank of the target: arguments, sizes, generators and metadata."""

from __future__ import annotations

from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.batch import replicas_of, sequence_parallel
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form, RankStates
from megatron_ext.formats.deepspeed.run_state import DIMENSIONS, UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.target import continuation, padding
from megatron_ext.formats.deepspeed.universal import universal_info
from megatron_ext.models.module_state import is_module_state
from megatron_ext.trainers.megatron.model import FPDT
from megatron_ext.trainers.wrappers import rng
from megatron_ext.transforms import vocabulary

TRACKER = "rng_tracker_states"
_PER_STAGE = ("torch_rng_state", "cuda_rng_state")
_FOLLOWING = (
    padding.PADDED,
    padding.PAD_TO,
    padding.DIVISOR,
    "pp_partition_method",
    "no_pipeline_parallel",
    "ds_pipeline_enabled",
)
LAYOUT_ARGS = (
    *_FOLLOWING,
    *(
        "tensor_model_parallel_size",
        "model_parallel_size",
        "pipeline_model_parallel_size",
        "data_parallel_size",
    ),
    *("transformer_pipeline_model_parallel_size", "world_size", "rank", "local_rank", "zero_stage", "qkv_layout"),
    *(
        "moe_expert_parallel_size",
        "enable_expert_tensor_parallelism",
        "deepspeed_configuration",
        "deepspeed_config_dict",
    ),
)


def _batch_settings(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, int]:
    """What keeps the global batch, by DeepSpeed's names. Nothing, if nothing does."""
    batch = continuation.target_batch(source, replicas_of(target))
    if batch is None:
        return {}
    return {"train_micro_batch_size_per_gpu": batch.micro, "gradient_accumulation_steps": batch.accumulation}


def _config(config: Any, source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> Any:
    if not isinstance(config, dict):
        return config
    config, zero = dict(config), dict(section(config, "zero_optimization"))
    if target.native.zero_stage is not None and target.native.zero_stage != source.native.zero_stage:
        zero["stage"] = target.native.zero_stage
        if target.native.zero.form == Form.BF16:
            config["data_types"] = {**section(config, "data_types"), "grad_accum_dtype": "fp32"}
    if target.optimizer and source.optimizer and target.native.zero.sub_group_size != source.native.zero.sub_group_size:
        zero["sub_group_size"] = target.native.zero.sub_group_size
    if target.optimizer and not target.native.zero.aligned:
        zero.pop("parameter_alignment", None)
    zero.pop("mics_shard_size", None)
    if target.topology.tp == 1 < source.topology.tp:
        config.pop("tensor_parallel", None)
    if replicas_of(target) != replicas_of(source):
        config |= {key: value for key, value in _batch_settings(source, target).items() if type(config.get(key)) is int}
    return config | ({"zero_optimization": zero} if zero else {})


def _args(
    state: dict[str, Any], source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, stage: int, tp_rank: int
) -> dict[str, Any]:
    """GPT-NeoX's dict gets no new keys, since it compares every one on loading."""
    args, topology = run_state.args_of(state), target.topology
    rank = stage * topology.dp * topology.tp + tp_rank
    changes = {
        "tensor_model_parallel_size": topology.tp,
        "model_parallel_size": topology.tp,
        "pipeline_model_parallel_size": topology.pp,
        "transformer_pipeline_model_parallel_size": topology.pp,
        "data_parallel_size": topology.dp // sequence_parallel(target),
        "world_size": topology.gpus,
        "rank": rank,
        **{
            key: target.native.args[key]
            for key in _FOLLOWING
            if target.native.args.get(key) != source.native.args.get(key)
        },
    }
    if args.get("local_rank") is not None:
        seen = [run_state.args_of(files[0]) for files in source.native.ranks.values()]
        one_node = all(own.get("rank") == own.get("local_rank") for own in seen)
        changes["local_rank"] = rank if one_node else rank % (1 + max(own["local_rank"] for own in seen))
    if target.native.zero_stage != source.native.zero_stage:
        changes["zero_stage"] = target.native.zero_stage
    if target.native.modules.experts:
        changes["moe_expert_parallel_size"] = topology.ep
        changes |= {"enable_expert_tensor_parallelism": True} if topology.tp > 1 else {}
    for key in ("deepspeed_configuration", "deepspeed_config_dict"):
        changes[key] = _config(args.get(key), source, target)
    qkv = (FPDT, "qkv_layout") if isinstance(state.get("args"), Record) else FPDT  # also as the user gave it
    args = {key: changes.get(key, value) for key, value in args.items() if not key.startswith(qkv)}
    return args | {key: value for key, value in target.native.args.items() if key.startswith(qkv)}


def described(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    """Its universal_checkpoint_info. A true vocabulary size that is unknown is given as the padded one."""
    padded, true = vocabulary.padded_size(checkpoint), checkpoint.vocabulary.tokens
    info = universal_info.describe(checkpoint, (true or padded, padded) if padded else None)
    return info if true or not padded else {**info, universal_info.TRUE_SIZE_UNKNOWN: True}


def _universal_info(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any] | None:
    old = section(source.native.run, UNIVERSAL_INFO)
    padded = vocabulary.padded_size(target)
    if universal_info.is_autotp(old, run_state.config_of(source.native.run)):
        return old if target.topology.tp > 1 else {universal_info.VERSION_KEY: old.get(universal_info.VERSION_KEY, 0.4)}
    if (
        target.vocabulary.tokens
        != padding.recorded_vocabulary(run_state.args_of(source.native.run), source.native.run).tokens
    ):
        return described(target)  # so that --vocab-size need not be given again
    layouts = [
        (c.topology.tp, c.native.model and c.native.model.qkv_layout, list(c.parameters)) for c in (source, target)
    ]
    unsharded = target.native.model is None and target.topology.tp == 1
    if old and ((layouts[0] == layouts[1] and source.is_run) or (unsharded and len(old) == 1)):
        return old | ({padding.PADDED: padded} if padding.PADDED in old and padded else {})
    if old or (
        target.native.model
        and target.native.release != source.native.release
        and target.native.release.since(release.SLICE_MAPPINGS)
    ):
        return described(target)
    if (
        unsharded
        and target.topology.pp == 1
        and target.native.zero_stage
        and target.native.release.since(release.ALIGNMENT_PADDINGS)
    ):
        return {universal_info.VERSION_KEY: 0.4}
    return None


def _drops_out(checkpoint: DeepSpeedCheckpoint) -> bool:
    """False only if the trainer's arguments show that no dropout draws from the generators."""
    return any(checkpoint.native.args.get(key) != 0 for key in ("attention_dropout", "hidden_dropout"))


class _Generators:
    """Ranks that existed keep their streams. A stage's ranks share the default ones, and never the tracker's."""

    def __init__(self, source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> None:
        self.source, self.target = source, target
        self.seen: set[tuple[int, bytes]] = set()
        self.unknown = False

    def _one(
        self,
        state: dict[str, Any],
        default: dict[str, Any],
        stage: int,
        tp_rank: int,
        dp_rank: int,
        new_dp: bool,
    ) -> dict[str, Any]:
        old = self.source.topology
        if stage >= old.pp or new_dp:
            state = state | {key: rng.reseeded(default[key], (stage, dp_rank)) for key in _PER_STAGE if key in default}
        tracker = section(state, TRACKER)
        streams = {(dp_rank, rng.content(value) or b"") for value in tracker.values()}
        shared = self.target.topology.tp != old.tp and not self.seen.isdisjoint(streams)
        self.seen |= streams
        if tracker and (stage >= old.pp or tp_rank >= old.tp or new_dp or shared):
            self.unknown |= tp_rank >= old.tp and (dp_rank, b"") in streams
            state = {**state, TRACKER: rng.reseeded(tracker, (stage, tp_rank, dp_rank))}
        return state

    def apply(self, state: dict[str, Any], stage: int, tp_rank: int) -> dict[str, Any]:
        first = self.source.native.ranks[min(stage, self.source.topology.pp - 1), 0][0]
        states = state.get("rng_state")
        if not (isinstance(states, list) and states and all(isinstance(own, dict) for own in states)):
            return self._one(state, first, stage, tp_rank, 0, False)
        per_rank = self.target.native.args.get("data_parallel_random_init")
        count = self.target.topology.dp // sequence_parallel(self.target) if per_rank else len(states)
        pairs = [(states[d % len(states)], first["rng_state"][d % len(states)]) for d in range(count)]
        return {
            **state,
            "rng_state": [self._one(*pair, stage, tp_rank, d, d >= len(states)) for d, pair in enumerate(pairs)],
        }


def without_validation_logits(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """GPT-NeoX stops unless a rank's first logits equal the saved ones. Without them it only warns."""
    if not any(state.get(run_state.VALIDATION_LOGITS) is not None for state, *_ in checkpoint.native.ranks.values()):
        return checkpoint
    ranks = {
        rank: [{key: value for key, value in state.items() if key != run_state.VALIDATION_LOGITS} for state in states]
        for rank, states in checkpoint.native.ranks.items()
    }
    note = f"{run_state.VALIDATION_LOGITS} are left out: they were the source's, so GPT-NeoX will skip that check."
    return checkpoint.with_native(ranks=ranks).noting(note)


def restate(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """`target` has its topology, release and tensors already, and still the source's run state."""
    if not source.native.ranks:
        return target
    old, new = source.topology, target.topology
    if new.dp % sequence_parallel(target):
        raise CheckpointError(f"DP counts the {sequence_parallel(target)} sequence-parallel ranks. Give a multiple.")
    generators, info = _Generators(source, target), _universal_info(source, target)
    buffers = {name for name, p in target.parameters.items() if p.kind in (Kind.BUFFER, Kind.UNTRAINED)}
    buffers |= {alias for alias, name in target.aliases.items() if name in buffers}
    ranks: RankStates = {}
    for stage in range(new.pp):
        held = (
            target.native.stages[stage]
            if new.pp > 1 and target.native.stages
            else [*target.parameters, *target.aliases]
        )
        for tp_rank in range(new.tp):
            ranks[stage, tp_rank] = []
            files = target.native.ranks[min(stage, old.pp - 1), min(tp_rank, old.tp - 1)]
            for state in files[: new.dp if target.native.zero_stage == 3 else 1]:
                if target.native.release != source.native.release or (
                    target.native.zero_stage == 3 and "param_shapes" not in state
                ):
                    state = run_state.for_release(state, target.native.release)
                changes = {
                    "dp_world_size": new.dp,
                    "mp_world_size": new.tp * new.pp,
                    DIMENSIONS: {"pp_degree": new.pp, "tp_degree": new.tp},
                    "buffer_names": [name for name in held if name in buffers and not is_module_state(name)],
                    "ds_config": _config(state.get("ds_config"), source, target),
                }
                if (padded := vocabulary.padded_size(target)) and padding.PADDED in section(state, "checkpoint_info"):
                    changes["checkpoint_info"] = {**state["checkpoint_info"], padding.PADDED: padded}
                state = {key: changes.get(key, value) for key, value in state.items()}
                state = run_state.with_args(state, _args(state, source, target, stage, tp_rank))
                state |= {UNIVERSAL_INFO: info} if info else {}
                ranks[stage, tp_rank].append(generators.apply(state, stage, tp_rank))
    target = target.with_native(ranks=ranks)
    if generators.unknown and _drops_out(target):
        what = "The saved generator state is of an unknown kind, so new TP ranks would share one dropout stream."
        remedy = "Keep the TP degree. If you go on, launch with --no-load-rng, which gives each rank a new stream."
        target = target.losing(Loss(LossName.RANDOM_STREAMS, what, remedy))
    return target
