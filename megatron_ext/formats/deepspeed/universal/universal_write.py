"""Lays out a universal checkpoint that DeepSpeed loads under stage 1, 2 and 3."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.containers.records import Record, instance
from megatron_ext.core.dtypes import FLOAT32, DType, is_float
from megatron_ext.core.geometry import Shape
from megatron_ext.core.optimizer import Group
from megatron_ext.core.output import Output
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Scalar, cast_value
from megatron_ext.core.placement import Placement, Replicated, Sliced
from megatron_ext.core.plan import Plan, blank, check_name, dtype_of
from megatron_ext.core.tensors import Chain, Value
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import folder, native_write, release, result_kinds, run_state, side_files
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.universal import universal_groups, universal_info, universal_wrapper
from megatron_ext.formats.deepspeed.universal.universal_groups import STAGE_SETTINGS, shared_settings
from megatron_ext.formats.deepspeed.zero import loss_scale
from megatron_ext.formats.deepspeed.zero.read import INNER
from megatron_ext.formats.deepspeed.zero.write import RankWriter, saved_scalar, saved_settings

MANIFEST_VERSION = 1


def _sub_param_shape(fields: dict[str, Any]) -> Record:
    return instance("deepspeed.checkpoint.universal_checkpoint", "SubparamShape", fields)


def _hints(placement: Placement) -> dict[str, Any]:
    """How the loader is to cut the whole tensor. With none, it gives every rank all of it."""
    if isinstance(placement, Replicated) and not placement.shape:
        # It cannot cut a scalar, and it would cut a vector of one element among the TP ranks.
        return {"sub_param_shape": _sub_param_shape({"patterns": [], "shape": (1,), "partition_dim": 0})}
    if not isinstance(placement, Sliced):
        return {}
    hints: dict[str, Any] = {"cat_dim": placement.dim}
    if placement.depends_on_tp and len({size for _, size in placement.sizes}) == 1:
        hints["param_n_sub_params"] = len(placement.sizes)
    elif placement.depends_on_tp:
        hints = {"sub_param_shape": _sub_param_shape(universal_info.sub_param_shape(placement, []))}
    if placement.role == "vocabulary" and placement.dim == 0:
        # If this were true, it would fill a larger vocabulary with zero rows, whose logits can swamp the softmax.
        hints["vocab_tensor"] = False
    return hints


def _stored_shape(parameter: Parameter, ep: int | None) -> Shape:
    """`ep` is set for an expert. The EP ranks' tensors then lie end to end, along the first dimension."""
    shape = parameter.placement.shard_shape(0, 1)
    if ep is not None:
        rows, *rest = shape or (1,)
        return (ep * rows, *rest)
    if not shape and parameter.kind == Kind.TRAINABLE and not isinstance(parameter.placement, Replicated):
        return (1,)  # the loader cannot cut a scalar, even into one piece
    return shape


def _tensor_file(state: str, placement: Placement, shape: Shape, dtype: DType, expert: bool) -> Output:
    hints = _hints(placement)
    if expert:  # each EP rank takes an equal share of the rows, so at another degree the loader stops
        hints |= {"is_expert_param": True, "ep_num_experts": shape[0]}
    return torch_write.archive({**hints, "param": blank(shape, dtype)}, state)


def _states(parameter: Parameter) -> dict[str, Value]:
    master = parameter.value(parameter.best)
    if parameter.best == WEIGHT and is_float(parameter.dtype()) and parameter.dtype().itemsize < 4:
        master = cast_value(master, FLOAT32)
    return {MASTER: master} | {state: parameter.value(state) for state in parameter.moments}


def _end_to_end(plan: Plan, values: list[Value], placement: Placement, stored: Shape) -> View:
    view, shape = blank(stored, dtype_of(values[0])), placement.shard_shape(0, 1)
    line = Chain([view])
    for index, value in enumerate(values):
        plan.place(value, placement.blocks(0, 1), shape, line, index * prod(shape))
    return view


def _tensors(plan: Plan, checkpoint: DeepSpeedCheckpoint) -> None:
    """A folder for each name that a rank knows. A tied name's has the value alone."""
    tensor_file = cache(_tensor_file)  # most differ only in their data
    step_files: dict[tuple[Scalar, str], Output] = {}
    counts, ep = universal_groups.step_counts(checkpoint), checkpoint.topology.ep
    experts = Experts(checkpoint.parameters)
    for name in experts.held([*checkpoint.parameters, *checkpoint.aliases], ep, 0):
        own = checkpoint.aliases.get(name, name)
        if own not in checkpoint.parameters:
            continue
        check_name(name)
        parameter, expert = checkpoint.parameters[own], is_expert(name)
        shape = _stored_shape(parameter, ep if expert else None)
        peers = [experts.overall(own, ep, rank) for rank in range(ep)] if expert else [own]
        states = [_states(checkpoint.parameters[peer]) for peer in peers]
        for state in states[0] if name == own else [MASTER]:
            check_name(f"{state}.pt")
            view = _end_to_end(plan, [values[state] for values in states], parameter.placement, shape)
            file = tensor_file(state, parameter.placement, shape, view.dtype, expert)
            plan.add(f"zero/{name}/{state}.pt", file.holding(view.storage))
        if step := counts.get(name):
            key = step, repr(step.value)  # 1 and 1.0 are equal, but are not saved alike
            if key not in step_files:
                step_files[key] = torch_write.archive(saved_scalar(step))
            plan.add(f"zero/{name}/step.pt", step_files[key])


def _param_groups(settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{**saved_settings(own), "params": [index]} for index, own in enumerate(settings)]


def _optimizer_state(checkpoint: DeepSpeedCheckpoint, positions: list[list[Group]]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    if optimizer := checkpoint.optimizer:
        if optimizer.loss_scale:
            config = run_state.config_of(checkpoint.native.run)
            state |= loss_scale.as_object(optimizer.loss_scale, config, Release.recorded(release.CURRENT))
        state |= checkpoint.native.zero.extras
    state["ds_version"] = checkpoint.native.release.text
    settings = [shared_settings(groups) for groups in positions]
    # The loader passes over the weights of a job's groups beyond this list. None has more groups than parameters.
    state["param_groups"] = _param_groups(settings or [{}] * len(checkpoint.parameters))
    by_stage = [[group.settings or {} for group in stage] for stage in checkpoint.groups]
    if any(own != settings for own in by_stage):
        state[STAGE_SETTINGS] = [_param_groups(own) for own in by_stage]
    # Stage 3 gives group 0's settings to every group. It is shown only those that all groups share.
    common = shared_settings([group for groups in positions for group in groups])
    state[INNER] = {
        "state": {0: {"step": saved_scalar(universal_groups.stage3_step(checkpoint))}},
        "param_groups": _param_groups([common] * max(1, len(positions))),
    }
    return state


def _manifest(checkpoint: DeepSpeedCheckpoint) -> str:
    """What the universal format has no place for. With it, converting back loses nothing."""
    tp, modules, _optimizer = checkpoint.topology.tp, checkpoint.native.modules, checkpoint.optimizer
    tensors = {
        name: {
            "kind": parameter.kind.value,
            "dtype": parameter.dtype().name,
            "shapes": [parameter.placement.shard_shape(rank, tp) for rank in range(tp)],
            "states": [state for state in parameter.states if state != WEIGHT],
        }
        for name, parameter in checkpoint.parameters.items()
    }
    manifest = {
        "version": MANIFEST_VERSION,
        "optimizer": checkpoint.native.zero.form and checkpoint.native.zero.form.value,
        "zero_stage": checkpoint.native.zero_stage,
        "layers": [[index, layer.prefix, layer.names] for index, layer in modules.layers.items()],
        "tp_in_layer_names": modules.tp_in_names,
        "experts": [[*key, expert.names] for key, expert in modules.experts.items()],
        "aliases": checkpoint.aliases,
        "unsaved": {name: dtype.name for name, dtype in checkpoint.placeholders.items()},
        "excluded": checkpoint.excluded,
        "tensors": tensors,
        "ep": checkpoint.topology.ep,  # an expert's folder holds a tensor of each EP rank
        "addends": tp,  # a bias that TP ranks add up is stored as one rank's share
    }
    return json.dumps(manifest, separators=(",", ":")) + "\n"


def _model_files(plan: Plan, checkpoint: DeepSpeedCheckpoint, stage3: bool) -> None:
    """Always with param_shapes, and never with an optimizer inside."""
    zero = checkpoint.native.zero
    if zero.form not in (None, Form.BF16):
        zero = replace(zero, form=Form.ZERO)
    ranks = {rank: [{**states[0], "param_shapes": None}] for rank, states in checkpoint.native.ranks.items()}
    plain = checkpoint.with_native(zero=zero, zero_stage=1, ranks=ranks)
    for stage, tp_rank in ranks:
        state = native_write.model_files(RankWriter(plan, plain, stage, tp_rank), None)[0]
        torch_write.save(plan, folder.model_file(stage * checkpoint.topology.tp + tp_rank), state)
        if stage3 and (
            module := checkpoint.native.modules.module
        ):  # it looks for another name, and reads only the buffers
            hollow = native_write.placeholders(checkpoint)
            module = native_write.filled(plan, checkpoint, module, tp_rank, hollow)
            torch_write.save(plan, folder.model_file(tp_rank, 0), {**state, "module": module})


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, positions: list[list[Group]], tag: str, stage3: bool) -> None:
    """`positions` has the groups that get each entry of param_groups. Without `stage3`, that stage cannot load it."""
    _tensors(plan, checkpoint)
    torch_write.save(plan, "zero/optimizer_state.pt", _optimizer_state(checkpoint, positions))
    _model_files(plan, checkpoint, stage3)
    plan.write(side_files.MANIFEST, _manifest(checkpoint))
    side_files.copy_tag_folder(plan, checkpoint, "")
    universal_wrapper.write(plan, checkpoint.location)
    plan.beside["latest_universal"] = tag.encode()
    plan.replaces = result_kinds.universal_checkpoint
