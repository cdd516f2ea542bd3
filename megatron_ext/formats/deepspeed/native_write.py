"""Lays out a tag folder as engine.save_checkpoint would have written it.

The order of the keys in each file is DeepSpeed's own.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from megatron_ext.containers import pickler, torch_write
from megatron_ext.containers.records import Size
from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.core.dtypes import BFLOAT16
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Stripes
from megatron_ext.core.views import Storage, View
from megatron_ext.formats.deepspeed import folder, release, run_state
from megatron_ext.formats.deepspeed.autoep import metadata, shares, stack_files
from megatron_ext.formats.deepspeed.experts import is_expert, stack_of
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.zero import order, write_stage_0, write_stage_3, write_stages_1_and_2, zenflow
from megatron_ext.formats.deepspeed.zero.write import PARTITIONED_FORMS, UNPARTITIONED_FORMS, RankWriter, trained_names


class _FrozenWeights(NamedTuple):
    """The frozen parameters, as stages 2 and 3 list them in the model files of one model-parallel rank."""

    shapes: OrderedDict[str, Size] | None = None
    fragments: dict[str, list[View]] | None = None  # by name, one for each model file

    @property
    def first_fragments(self) -> OrderedDict[str, View] | None:
        """Those in the first model file."""
        if self.fragments is None:
            return None
        return OrderedDict((name, by_rank[0]) for name, by_rank in self.fragments.items())


class ModelFile(NamedTuple):
    """The content of a model file. In stage 3 all DP ranks' have the first one's tensors, and so are pickled once."""

    state: dict[str, Any]
    own_storages: dict[Storage, Storage]  # what the file has in place of the first one's


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, tag: str) -> None:
    """Plans the tag folder's rank and layer files. Replicas must have been resolved."""
    checkpoint = shares.cut(zenflow.transposed(checkpoint))
    for stage, tp_rank in checkpoint.native.ranks:
        _write_rank(RankWriter(plan, checkpoint, stage, tp_rank), tag)
    _write_layer_files(plan, checkpoint, tag)


def _write_rank(writer: RankWriter, tag: str) -> None:
    """The files of one model-parallel rank, and of all its DP ranks."""
    checkpoint = writer.checkpoint
    has_experts = checkpoint.native.modules.has_experts
    is_stage_3 = checkpoint.native.zero_stage == 3

    embedded_optimizer = None
    if writer.zero.form in PARTITIONED_FORMS:
        in_buffers = zenflow.as_in_flat_buffers(checkpoint)
        _write_optimizer_files(RankWriter(writer.plan, in_buffers, writer.stage, writer.tp_rank), tag)
    elif checkpoint.optimizer and not has_experts:
        embedded_optimizer = write_stage_0.optimizer_state(writer)

    if has_experts and not is_stage_3:
        _write_expert_files(writer, tag)
        _write_expert_optimizer_files(writer, tag)

    dumps = pickler.SimilarDumps()
    for dp_rank, (state, own_storages) in enumerate(model_files(writer, embedded_optimizer)):
        content, storages = dumps.dump(state) if is_stage_3 else pickler.dump(state)
        storages = [own_storages.get(storage, storage) for storage in storages]
        name = folder.model_file(writer.mp_rank, dp_rank if is_stage_3 else None)
        torch_write.save(writer.plan, f"{tag}/{name}", pickler.Pickled(content, storages))


def _write_optimizer_files(writer: RankWriter, tag: str) -> None:
    if writer.zero.form == Form.ZERO3:
        states = write_stage_3.optimizer_states(writer)
    else:
        states = write_stages_1_and_2.optimizer_states(writer)
    knows_bf16_prefix = writer.zero.form == Form.BF16 or writer.release.since(release.BF16_OPTIMIZER)
    has_bf16_prefix = knows_bf16_prefix and writer.checkpoint.dtype == BFLOAT16
    for dp_rank, state in enumerate(states):
        content = {
            "optimizer_state_dict": state,
            "ds_config": writer.checkpoint.native.run.get("ds_config"),
            "ds_version": writer.release.text,
        }
        name = folder.optimizer_file(writer.mp_rank, dp_rank, has_bf16_prefix)
        torch_write.save(writer.plan, f"{tag}/{name}", content)


def _write_expert_files(writer: RankWriter, tag: str) -> None:
    stack_files.write(writer.plan, writer.checkpoint, tag)
    for (layer, expert), state_dict in writer.checkpoint.native.modules.experts.items():
        weights = filled(writer.plan, writer.checkpoint, state_dict, writer.tp_rank, {})
        name = folder.expert_file(layer, expert, writer.tp_rank)
        torch_write.save(writer.plan, f"{tag}/{name}", weights)


def _write_expert_optimizer_files(writer: RankWriter, tag: str) -> None:
    """At stage 0 an MoE's optimizer lies in a file for each EP rank. Older releases write empty ones under ZeRO."""
    holds_optimizer = writer.zero.form in UNPARTITIONED_FORMS
    if not holds_optimizer and writer.release.since(release.NO_EMPTY_EXPERT_FILES):
        return
    for ep_rank in range(writer.topology.ep):
        state = write_stage_0.optimizer_state(writer, ep_rank) if holds_optimizer else None
        name = folder.expert_optimizer_file(ep_rank, writer.mp_rank)
        torch_write.save(writer.plan, f"{tag}/{name}", {"optimizer": state})


def _write_layer_files(plan: Plan, checkpoint: DeepSpeedCheckpoint, tag: str) -> None:
    modules = checkpoint.native.modules
    names_tell_tp_rank = modules.tp_in_names or checkpoint.topology.tp > 1
    for index, layer in modules.layers.items():
        for tp_rank in range(checkpoint.topology.tp):
            weights = filled(plan, checkpoint, layer, tp_rank, {})
            name = folder.layer_file(index, tp_rank if names_tell_tp_rank else folder.ABSENT)
            torch_write.save(plan, f"{tag}/{name}", weights)


def model_files(writer: RankWriter, embedded: dict[str, Any] | None) -> Iterator[ModelFile]:
    """The content of one model-parallel rank's model file, or in stage 3 that of each of its DP ranks.

    `embedded` is the optimizer's state, if it lies in the model file.
    """
    checkpoint = writer.checkpoint
    run_states = checkpoint.native.ranks[writer.stage, writer.tp_rank]
    param_shapes = _param_shapes(writer) if "param_shapes" in run_states[0] else None
    frozen = _frozen_weights(writer) if "frozen_param_shapes" in run_states[0] else _FrozenWeights()

    is_stage_3 = checkpoint.native.zero_stage == 3
    file_count = writer.topology.dp if is_stage_3 else 1
    buffers = _buffers_by_dp_rank(writer) if is_stage_3 else {}
    by_dp_rank = [*buffers.values(), *(frozen.fragments or {}).values()]
    layout = {
        "module": _module(writer, {name: views[0] for name, views in buffers.items()}),
        "optimizer": embedded,
        "param_shapes": param_shapes,
        "frozen_param_shapes": frozen.shapes,
        "frozen_param_fragments": frozen.first_fragments,
    }
    excluded = {} if _has_all_frozen_weights(checkpoint) else {run_state.EXCLUDED_FROZEN: checkpoint.missing}
    whole_shapes = shares.whole_shapes(checkpoint) if checkpoint.native.modules.stacked else {}

    for dp_rank in range(file_count):
        layout["shared_params"] = _shared_params(writer, dp_rank)
        # The run state decides which of these keys the file has, and in which order.
        saved = run_states[dp_rank % len(run_states)]
        state = {key: layout.get(key, value) for key, value in saved.items()} | excluded
        if checkpoint.native.modules.stacked:
            state = metadata.written(state, whole_shapes, writer.topology, dp_rank, is_stage_3)
        yield ModelFile(state, {views[0].storage: views[dp_rank].storage for views in by_dp_rank})


def _buffers_by_dp_rank(writer: RankWriter) -> dict[str, list[View]]:
    """The tensors that stage 3 has whole in `module`, where each DP rank has a copy of its own."""
    checkpoint = writer.checkpoint
    if checkpoint.native.modules.module is None:
        return {}
    partitioned = placeholders(checkpoint)
    buffers = {}
    for name in dict.fromkeys(checkpoint.aliases.get(name, name) for name in checkpoint.native.modules.module.names):
        if name in partitioned or name not in checkpoint.parameters:
            continue
        parameter = checkpoint.parameters[name]
        buffers[name] = [
            writer.plan.shard(parameter.weight_on(dp_rank), parameter.placement, writer.tp_rank, writer.topology.tp)
            for dp_rank in range(writer.topology.dp)
        ]
    return buffers


def _is_unpartitioned(writer: RankWriter) -> bool:
    """Whether each rank has the whole optimizer, so that the engine records nothing about ZeRO's buffers."""
    return writer.checkpoint.optimizer is not None and writer.zero.form in UNPARTITIONED_FORMS


def _param_shapes(writer: RankWriter) -> list[OrderedDict[str, Size]] | None:
    """The parameters of each flat buffer, in their order there."""
    if _is_unpartitioned(writer) or not writer.groups:
        return None
    if writer.checkpoint.native.zero_stage == 3:
        buffers = write_stage_3.names_by_buffer(writer)
    else:
        buffers = write_stages_1_and_2.names_by_buffer(writer)
    param_shapes = []
    for names in buffers:
        param_shapes.append(OrderedDict((stack_of(name), Size(writer.shapes[name])) for name in names))
    return param_shapes


def _shared_params(writer: RankWriter, dp_rank: int) -> dict[str, str] | None:
    """The tied names. DeepSpeed lists them in the first rank's file only."""
    if _is_unpartitioned(writer):
        return None
    if dp_rank == 0 and writer.tp_rank == 0:
        return dict(writer.checkpoint.aliases)
    return {}


def _module(writer: RankWriter, buffers: dict[str, View]) -> Any:
    """The state_dict inside the model file. A pipeline has none: its weights lie in the layer files."""
    checkpoint = writer.checkpoint
    modules = checkpoint.native.modules
    if modules.module is None:
        return None
    if checkpoint.native.zero_stage == 3:
        given = placeholders(checkpoint) | buffers
    elif checkpoint.optimizer and writer.zero.form == Form.FLAT and not modules.has_experts:
        given = _flat_weights(writer)
    else:
        given = {}
    return filled(writer.plan, checkpoint, modules.module, writer.tp_rank, given)


def filled(
    plan: Plan,
    checkpoint: DeepSpeedCheckpoint,
    state_dict: StateDict,
    tp_rank: int,
    given: dict[str, View],
) -> Any:
    """The state_dict with this rank's weights, but for those already `given`. Tied names share a storage."""
    views = dict(given)

    def view_of(name: str) -> View | None:
        owner = checkpoint.aliases.get(name, name)
        if owner not in views and owner in checkpoint.parameters:
            parameter = checkpoint.parameters[owner]
            weight = parameter.weight_on(0)
            views[owner] = plan.shard(weight, parameter.placement, tp_rank, checkpoint.topology.tp)
        return views.get(owner)

    return state_dict.filled(view_of)


def placeholders(checkpoint: DeepSpeedCheckpoint) -> dict[str, View]:
    """The empty tensors that stage 3 has in `module` in place of the parameters."""
    dtypes = {}
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind in (Kind.TRAINABLE, Kind.FROZEN):
            dtypes[name] = parameter.dtype()
    dtypes.update(checkpoint.placeholders)
    return {name: blank((0,), dtype) for name, dtype in dtypes.items()}


def _flat_weights(writer: RankWriter) -> dict[str, View]:
    """Weights as views into one buffer per group. In stage 0 nothing else records the groups."""
    parameters = writer.checkpoint.parameters
    views = {}
    for group in writer.groups:
        names = trained_names(writer.checkpoint, group)
        dtypes = {parameters[name].dtype() for name in names}
        if len(dtypes) != 1:
            continue
        starts = order.offsets(names, writer.shapes)
        buffer = blank((starts[-1],), dtypes.pop())
        for name, start in zip(names, starts):
            parameter = parameters[name]
            shape = writer.shapes[name]
            writer.plan.place(parameter.value(WEIGHT), writer.blocks_of(parameter), shape, Chain([buffer]), start)
            views[name] = View.of(buffer.storage, shape, start)
    return views


def _has_all_frozen_weights(checkpoint: DeepSpeedCheckpoint) -> bool:
    return not checkpoint.missing and checkpoint.excluded is None


def _frozen_weights(writer: RankWriter) -> _FrozenWeights:
    checkpoint = writer.checkpoint
    zero_stage = checkpoint.native.zero_stage or 0
    if zero_stage < 2:
        return _FrozenWeights()
    kinds = (Kind.FROZEN,) if zero_stage == 3 else (Kind.FROZEN, Kind.UNTRAINED)
    frozen = {name: parameter for name, parameter in checkpoint.parameters.items() if parameter.kind in kinds}

    # The loader wants a fragment for every frozen parameter, or None; and None says that some were left out.
    have_no_other_place = zero_stage == 3 and bool(frozen)
    if not _has_all_frozen_weights(checkpoint) and not have_no_other_place:
        return _FrozenWeights()
    shapes = OrderedDict((stack_of(name), Size(writer.shape_of(parameter))) for name, parameter in frozen.items())

    # It finds fragments by local names, so every EP rank would get the first one's experts.
    if writer.topology.ep > 1 and any(is_expert(name) for name in frozen):
        return _FrozenWeights(shapes)
    fragments = {stack_of(name): _fragments(writer, parameter) for name, parameter in frozen.items()}
    return _FrozenWeights(shapes, fragments)


def _fragments(writer: RankWriter, parameter: Parameter) -> list[View]:
    """A frozen parameter's fragments: one per DP rank in stage 3, else the whole."""
    weight = parameter.value(WEIGHT)
    if writer.checkpoint.native.zero_stage != 3:
        return [writer.plan.shard(weight, parameter.placement, writer.tp_rank, writer.topology.tp)]
    dp = writer.topology.dp
    shape = writer.shape_of(parameter)
    dtype = parameter.dtype()
    piece_numel = write_stage_3.piece_numel(shape, dp)
    fragments = [blank((piece_numel,), dtype) for _ in range(dp)]
    line = Stripes(fragments, 0, piece_numel)
    writer.plan.place(weight, writer.blocks_of(parameter), shape, line)
    writer.plan.pad(dtype, line, prod(shape), piece_numel * dp)
    return fragments
