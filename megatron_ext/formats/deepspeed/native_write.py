"""Lays out a checkpoint as engine.save_checkpoint would have written it."""

from __future__ import annotations

from collections import OrderedDict
from math import prod
from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.containers.records import Size
from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.core.parameter import WEIGHT, Kind
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Stripes
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import folder, release, run_state
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.folder import ABSENT
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.zero import order, zenflow
from megatron_ext.formats.deepspeed.zero.write import RankWriter, trained


def filled(
    plan: Plan,
    checkpoint: DeepSpeedCheckpoint,
    state_dict: StateDict,
    tp_rank: int,
    given: dict[str, View],
    dp_rank: int = 0,
) -> Any:
    """With this rank's weights, but for those already `given`. Tied names share a storage."""
    views = dict(given)

    def view(name: str) -> View | None:
        name = checkpoint.aliases.get(name, name)
        if name not in views and (parameter := checkpoint.parameters.get(name)):
            views[name] = plan.shard(parameter.weight_on(dp_rank), parameter.placement, tp_rank, checkpoint.topology.tp)
        return views.get(name)

    return state_dict.filled(view)


def placeholders(checkpoint: DeepSpeedCheckpoint) -> dict[str, View]:
    """What stage 3 has in `module` for a parameter."""
    hollow = (Kind.TRAINABLE, Kind.FROZEN)
    dtypes = {name: p.dtype() for name, p in checkpoint.parameters.items() if p.kind in hollow}
    return {name: blank((0,), dtype) for name, dtype in (dtypes | checkpoint.placeholders).items()}


def _flat_weights(writer: RankWriter) -> dict[str, View]:
    """Weights as views into one buffer per group. In stage 0 nothing else records the groups."""
    checkpoint, views = writer.checkpoint, {}
    for group in writer.groups:
        names = trained(checkpoint, group)
        if len({checkpoint.parameters[name].dtype() for name in names}) == 1:
            starts = order.offsets(names, writer.shapes)
            buffer = blank((starts[-1],), checkpoint.parameters[names[0]].dtype())
            for name, start in zip(names, starts):
                parameter, shape = checkpoint.parameters[name], writer.shapes[name]
                blocks = parameter.placement.blocks(writer.tp_rank, checkpoint.topology.tp)
                writer.plan.place(parameter.value(WEIGHT), blocks, shape, Chain([buffer]), start)
                views[name] = View.of(buffer.storage, shape, start)
    return views


def _frozen_shapes(checkpoint: DeepSpeedCheckpoint, tp_rank: int) -> OrderedDict[str, Size]:
    kinds = (Kind.FROZEN,) if checkpoint.native.zero_stage == 3 else (Kind.FROZEN, Kind.UNTRAINED)
    frozen = {name: parameter for name, parameter in checkpoint.parameters.items() if parameter.kind in kinds}
    tp = checkpoint.topology.tp
    return OrderedDict((name, Size(p.placement.shard_shape(tp_rank, tp))) for name, p in frozen.items())


def _fragments(plan: Plan, checkpoint: DeepSpeedCheckpoint, name: str, tp_rank: int) -> list[View]:
    """A frozen parameter's fragments: one per DP rank in stage 3, else the whole."""
    parameter, topology = checkpoint.parameters[name], checkpoint.topology
    if checkpoint.native.zero_stage != 3:
        return [plan.shard(parameter.value(WEIGHT), parameter.placement, tp_rank, topology.tp)]
    shape, dtype = parameter.placement.shard_shape(tp_rank, topology.tp), parameter.dtype()
    width = -(-prod(shape) // topology.dp)
    fragments = [blank((width,), dtype) for _ in range(topology.dp)]
    line = Stripes(fragments, 0, width)
    plan.place(parameter.value(WEIGHT), parameter.placement.blocks(tp_rank, topology.tp), shape, line)
    plan.pad(dtype, line, prod(shape), width * topology.dp)
    return fragments


def model_files(writer: RankWriter, embedded: dict[str, Any] | None) -> list[dict[str, Any]]:
    """One model-parallel rank's model file, or in stage 3 that of each of its DP ranks."""
    plan, checkpoint, tp_rank = writer.plan, writer.checkpoint, writer.tp_rank
    states, module = checkpoint.native.ranks[writer.stage, tp_rank], checkpoint.native.modules.module
    form = checkpoint.native.zero.form if checkpoint.optimizer else None
    stage3, partitioned = checkpoint.native.zero_stage == 3, form in (Form.ZERO, Form.BF16, Form.ZERO3, None)
    shapes = writer.param_shapes(stage3) if partitioned and writer.groups and "param_shapes" in states[0] else None
    # The loader wants a fragment for every frozen parameter, or None; and None says that some were left out.
    complete = not checkpoint.missing and checkpoint.excluded is None
    needed = stage3 and any(parameter.kind == Kind.FROZEN for parameter in checkpoint.parameters.values())
    frozen = fragments = None
    if (checkpoint.native.zero_stage or 0) >= 2 and "frozen_param_shapes" in states[0] and (complete or needed):
        frozen = _frozen_shapes(checkpoint, tp_rank)
        # It finds fragments by local names, so every EP rank would get the first one's experts.
        if checkpoint.topology.ep == 1 or not any(map(is_expert, frozen)):
            fragments = {name: _fragments(plan, checkpoint, name, tp_rank) for name in frozen}
    given = _flat_weights(writer) if module and form == Form.FLAT and not checkpoint.native.modules.experts else {}
    files = []
    for dp_rank in range(checkpoint.topology.dp if stage3 else 1):
        layout = {
            "module": module
            and filled(plan, checkpoint, module, tp_rank, placeholders(checkpoint) if stage3 else given, dp_rank),
            "optimizer": embedded,
            "param_shapes": shapes,
            "shared_params": dict(checkpoint.aliases if dp_rank == tp_rank == 0 else {}) if partitioned else None,
            "frozen_param_shapes": frozen,
            "frozen_param_fragments": None,
        }
        if fragments is not None:
            layout["frozen_param_fragments"] = OrderedDict((name, own[dp_rank]) for name, own in fragments.items())
        files.append({key: layout.get(key, value) for key, value in states[dp_rank % len(states)].items()})
        if not complete:
            files[-1][run_state.EXCLUDED_FROZEN] = checkpoint.missing
    return files


def _write_rank(plan: Plan, checkpoint: DeepSpeedCheckpoint, stage: int, tp_rank: int, prefix: str) -> None:
    writer, optimizer, topology = (
        RankWriter(plan, checkpoint, stage, tp_rank),
        checkpoint.optimizer,
        checkpoint.topology,
    )
    mp_rank, embedded = stage * topology.tp + tp_rank, None
    if checkpoint.native.zero.form in (Form.ZERO, Form.BF16, Form.ZERO3):
        bf16 = checkpoint.dtype.name == "bfloat16" and (
            checkpoint.native.zero.form == Form.BF16 or checkpoint.native.release.since(release.BF16_OPTIMIZER)
        )
        about = {"ds_config": checkpoint.native.run.get("ds_config"), "ds_version": checkpoint.native.release.text}
        for dp_rank, state in enumerate(
            writer.stage_3() if checkpoint.native.zero.form == Form.ZERO3 else writer.stages_1_and_2()
        ):
            torch_write.save(
                plan, prefix + folder.optimizer_file(mp_rank, dp_rank, bf16), {"optimizer_state_dict": state, **about}
            )
    elif optimizer and not checkpoint.native.modules.experts:
        embedded = writer.stage_0()
    if checkpoint.native.modules.experts:
        for key, expert in checkpoint.native.modules.experts.items():
            torch_write.save(
                plan, prefix + folder.expert_file(*key, tp_rank), filled(plan, checkpoint, expert, tp_rank, {})
            )
        inside = checkpoint.native.zero.form in (Form.FLAT, Form.SHAPED, Form.PLAIN)
        for ep_rank in range(
            topology.ep if inside or not checkpoint.native.release.since(release.NO_EMPTY_EXPERT_FILES) else 0
        ):
            state = {"optimizer": writer.stage_0(ep_rank) if inside else None}
            torch_write.save(plan, prefix + folder.expert_optimizer_file(ep_rank, mp_rank), state)
    for dp_rank, state in enumerate(model_files(writer, embedded)):
        torch_write.save(
            plan, prefix + folder.model_file(mp_rank, dp_rank if checkpoint.native.zero_stage == 3 else None), state
        )


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, tag: str) -> None:
    """The tag folder's rank and layer files. Replicas must have been resolved."""
    checkpoint = zenflow.transposed(checkpoint)
    for stage, tp_rank in checkpoint.native.ranks:
        _write_rank(plan, checkpoint, stage, tp_rank, f"{tag}/")
    named = checkpoint.native.modules.tp_in_names or checkpoint.topology.tp > 1
    for index, layer in checkpoint.native.modules.layers.items():
        for tp_rank in range(checkpoint.topology.tp):
            name = folder.layer_file(index, tp_rank if named else ABSENT)
            torch_write.save(plan, f"{tag}/{name}", filled(plan, checkpoint, layer, tp_rank, {}))
