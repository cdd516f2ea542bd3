"""The run state of each rank of the target: sizes, arguments, metadata and generators."""

from __future__ import annotations

from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.batch import sequence_parallel
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, RankStates
from megatron_ext.formats.deepspeed.run_state import DIMENSIONS, UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.target import deepspeed_config, padding, trainer_args
from megatron_ext.formats.deepspeed.target.generators import Generators
from megatron_ext.formats.deepspeed.universal import split_rules
from megatron_ext.models.module_state import is_module_state
from megatron_ext.transforms import vocabulary

# What may differ between two layouts of one run: a key of the model file, and the trainer's arguments.
_UNIVERSAL_VERSION = 0.4  # what DeepSpeed 0.20 records


def with_run_state(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Gives each rank of the target the run state for its model files.

    `target` has its topology, release and tensors already, and still the run state of the source's ranks.
    """
    if not source.native.ranks:
        return target
    if target.topology.dp % sequence_parallel(target):
        raise CheckpointError(f"DP counts the {sequence_parallel(target)} sequence-parallel ranks. Give a multiple.")
    target = trainer_args.for_job(source, target)
    arguments = trainer_args.RankCopies(source, target)
    generators = Generators(source, target)
    info = _universal_info(source, target)

    ranks: RankStates = {}
    for stage, buffer_names in enumerate(_buffer_names_by_stage(target)):
        for tp_rank in range(target.topology.tp):
            ranks[stage, tp_rank] = []
            for state in _inherited_states(source, target, stage, tp_rank):
                state = _with_engine_keys(state, source, target, buffer_names)
                state = arguments.for_rank(state, stage, tp_rank)
                if info:
                    state = {**state, UNIVERSAL_INFO: info}
                state = generators.for_rank(state, stage, tp_rank)
                ranks[stage, tp_rank].append(state)
    return target.with_native(ranks=ranks).losing(*generators.losses())


def _inherited_states(
    source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, stage: int, tp_rank: int
) -> list[dict[str, Any]]:
    """The model files that a rank starts from. A new rank takes those of the source's last."""
    source_stage = min(stage, source.topology.pp - 1)
    source_tp_rank = min(tp_rank, source.topology.tp - 1)
    file_count = target.topology.dp if target.native.zero_stage == 3 else 1
    return target.native.ranks[source_stage, source_tp_rank][:file_count]


def _buffer_names_by_stage(target: DeepSpeedCheckpoint) -> list[list[str]]:
    buffers = set()
    for name, parameter in target.parameters.items():
        if parameter.kind in (Kind.BUFFER, Kind.UNTRAINED):
            buffers.add(name)
    buffers |= {alias for alias, owner in target.aliases.items() if owner in buffers}

    names_by_stage = []
    for stage in range(target.topology.pp):
        if target.topology.pp > 1 and target.native.stages:
            names = target.native.stages[stage]
        else:
            names = [*target.parameters, *target.aliases]
        names_by_stage.append([name for name in names if name in buffers and not is_module_state(name)])
    return names_by_stage


def _with_engine_keys(
    state: dict[str, Any], source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, buffer_names: list[str]
) -> dict[str, Any]:
    """With the keys that the target's release writes, and with the target's sizes under them."""
    lacks_shapes = target.native.zero_stage == 3 and "param_shapes" not in state
    if target.native.release != source.native.release or lacks_shapes:
        state = run_state.for_release(state, target.native.release)

    topology = target.topology
    changes = {
        "dp_world_size": topology.dp,
        "mp_world_size": topology.tp * topology.pp,
        DIMENSIONS: {"pp_degree": topology.pp, "tp_degree": topology.tp},
        "buffer_names": buffer_names,
        "ds_config": deepspeed_config.for_target(state.get("ds_config"), source, target),
    }
    if checkpoint_info := section(state, "checkpoint_info"):
        sizes = {padding.PADDED: vocabulary.padded_size(target)}
        if target.vocabulary.added_tokens:
            sizes[padding.TRUE_SIZE] = target.vocabulary.tokens
        changes["checkpoint_info"] = {key: sizes.get(key) or value for key, value in checkpoint_info.items()}
    return {key: changes.get(key, value) for key, value in state.items()}


def described(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    """A checkpoint's universal_checkpoint_info. A true vocabulary size that is unknown is given as the padded one."""
    padded_size = vocabulary.padded_size(checkpoint)
    if not padded_size:
        return split_rules.describe(checkpoint, None)
    if true_size := checkpoint.vocabulary.tokens:
        return split_rules.describe(checkpoint, (true_size, padded_size))
    info = split_rules.describe(checkpoint, (padded_size, padded_size))
    return {**info, split_rules.TRUE_SIZE_UNKNOWN: True}


def _universal_info(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any] | None:
    """The target's universal_checkpoint_info, if its job would save one."""
    saved = section(source.native.run, UNIVERSAL_INFO)
    if split_rules.is_autotp(saved, run_state.config_of(source.native.run)):
        if target.topology.tp > 1:
            return saved
        return {split_rules.VERSION_KEY: saved.get(split_rules.VERSION_KEY, _UNIVERSAL_VERSION)}

    saved_vocabulary = padding.recorded_vocabulary(run_state.args_of(source.native.run), source.native.run)
    if target.vocabulary.tokens != saved_vocabulary.tokens:
        return described(target)  # so that --vocab-size need not be given again
    if saved:
        return _updated_info(saved, source, target)
    return _first_info(source, target)


def _updated_info(saved: dict[str, Any], source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any]:
    """The source's own, as long as it still describes the target."""
    has_same_shards = source.is_run and _shards_alike(source, target)
    is_only_a_version = len(saved) == 1 and _is_unsharded(target)
    if not has_same_shards and not is_only_a_version:
        return described(target)
    info = dict(saved)
    padded_size = vocabulary.padded_size(target)
    if padded_size and padding.PADDED in info:
        info[padding.PADDED] = padded_size
    return info


def _first_info(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any] | None:
    """For a source that has none. A Megatron trainer saves one under later releases, and from 0.20 ZeRO itself."""
    target_release = target.native.release
    changes_release = target_release != source.native.release
    if target.native.model and changes_release and target_release.since(release.SLICE_MAPPINGS):
        return described(target)
    is_plain_zero = _is_unsharded(target) and target.topology.pp == 1 and bool(target.native.zero_stage)
    if is_plain_zero and target_release.since(release.ALIGNMENT_PADDINGS):
        return {split_rules.VERSION_KEY: _UNIVERSAL_VERSION}
    return None


def _is_unsharded(checkpoint: DeepSpeedCheckpoint) -> bool:
    return checkpoint.native.model is None and checkpoint.topology.tp == 1


def _shards_alike(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    return (
        source.topology.tp == target.topology.tp
        and _qkv_layout(source) == _qkv_layout(target)
        and list(source.parameters) == list(target.parameters)
    )


def _qkv_layout(checkpoint: DeepSpeedCheckpoint) -> str | None:
    model = checkpoint.native.model
    return model.qkv_layout if model else None
