"""Lays out the parameters under zero/: a folder for each, with a file for each of its states."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.containers.records import Record, instance
from megatron_ext.core.dtypes import FLOAT32, DType, is_float
from megatron_ext.core.geometry import Shape
from megatron_ext.core.output import Output
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Scalar, cast_value
from megatron_ext.core.placement import Placement, Replicated, Sliced
from megatron_ext.core.plan import Plan, blank, check_name, dtype_of
from megatron_ext.core.tensors import Chain, Value
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.universal import optimizer_groups, split_rules
from megatron_ext.trainers.torch_optimizer import saved_scalar


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint) -> None:
    """Plans a folder for each name that a rank knows. A tied name's folder has the value alone."""
    # Most files differ only in their data.
    state_file = cache(_state_file)
    step_files: dict[tuple[Scalar, str], Output] = {}

    step_counts = optimizer_groups.step_counts(checkpoint)
    ep = checkpoint.topology.ep
    experts = Experts(checkpoint.parameters)
    for name in experts.held([*checkpoint.parameters, *checkpoint.aliases], ep, 0):
        owner = checkpoint.aliases.get(name, name)
        if owner not in checkpoint.parameters:
            continue
        check_name(name)
        parameter = checkpoint.parameters[owner]
        expert = is_expert(name)
        if expert:
            names_in_folder = [experts.overall(owner, ep, ep_rank) for ep_rank in range(ep)]
            shape = _stored_expert_shape(parameter, ep)
        else:
            names_in_folder = [owner]
            shape = _stored_shape(parameter)

        values_by_ep_rank = [_values_by_state(checkpoint.parameters[peer]) for peer in names_in_folder]
        states = list(values_by_ep_rank[0]) if name == owner else [MASTER]
        for state in states:
            check_name(f"{state}.pt")
            view = _place_end_to_end(plan, [values[state] for values in values_by_ep_rank], parameter.placement, shape)
            file = state_file(state, parameter.placement, shape, view.dtype, expert)
            plan.add(f"zero/{name}/{state}.pt", file.holding(view.storage))
        if step := step_counts.get(name):
            plan.add(f"zero/{name}/step.pt", _step_file(step, step_files))


def _stored_shape(parameter: Parameter) -> Shape:
    shape = parameter.placement.shard_shape(0, 1)
    if not shape and parameter.kind == Kind.TRAINABLE and not isinstance(parameter.placement, Replicated):
        return (1,)  # the loader cannot cut a scalar, even into one piece
    return shape


def _stored_expert_shape(parameter: Parameter, ep: int) -> Shape:
    """The EP ranks' tensors lie end to end, along the first dimension."""
    shape = parameter.placement.shard_shape(0, 1)
    if not shape:
        return (ep,)
    return (ep * shape[0], *shape[1:])


def _values_by_state(parameter: Parameter) -> dict[str, Value]:
    """What the parameter's files hold. Where there is no master, the weight stands in for it."""
    master = parameter.value(parameter.best)
    if parameter.best == WEIGHT and is_float(parameter.dtype()) and parameter.dtype().itemsize < 4:
        master = cast_value(master, FLOAT32)
    values = {MASTER: master}
    for state in parameter.moments:
        values[state] = parameter.value(state)
    return values


def _place_end_to_end(plan: Plan, values: list[Value], placement: Placement, stored_shape: Shape) -> View:
    """Plans a new tensor that holds each of the values whole, one after another."""
    view = blank(stored_shape, dtype_of(values[0]))
    whole_shape = placement.shard_shape(0, 1)
    elements = Chain([view])
    for position, value in enumerate(values):
        plan.place(value, placement.blocks(0, 1), whole_shape, elements, position * prod(whole_shape))
    return view


def _step_file(step: Scalar, made: dict[tuple[Scalar, str], Output]) -> Output:
    key = (step, repr(step.value))  # 1 and 1.0 are equal, but are not saved alike
    if key not in made:
        made[key] = torch_write.archive(saved_scalar(step))
    return made[key]


def _state_file(state: str, placement: Placement, shape: Shape, dtype: DType, expert: bool) -> Output:
    """A state's file, as yet without its data."""
    fields = _cutting_hints(placement)
    if expert:
        # Each EP rank takes an equal share of the rows, so at another degree the loader stops.
        fields["is_expert_param"] = True
        fields["ep_num_experts"] = shape[0]
    fields["param"] = blank(shape, dtype)
    return torch_write.archive(fields, state)


def _cutting_hints(placement: Placement) -> dict[str, Any]:
    """How the loader is to cut the whole tensor. With no hints, it gives every rank all of it."""
    if isinstance(placement, Replicated) and not placement.shape:
        # It cannot cut a scalar, and it would cut a vector of one element among the TP ranks.
        return {"sub_param_shape": _sub_param_shape({"patterns": [], "shape": (1,), "partition_dim": 0})}
    if not isinstance(placement, Sliced):
        return {}

    hints: dict[str, Any]
    parts_are_equal = len({size for _part, size in placement.sizes}) == 1
    if not placement.depends_on_tp:
        hints = {"cat_dim": placement.dim}
    elif parts_are_equal:
        hints = {"cat_dim": placement.dim, "param_n_sub_params": len(placement.sizes)}
    else:
        hints = {"sub_param_shape": _sub_param_shape(split_rules.sub_param_fields(placement, []))}
    if placement.role == "vocabulary" and placement.dim == 0:
        # If this were true, it would fill a larger vocabulary with zero rows, whose logits can swamp the softmax.
        hints["vocab_tensor"] = False
    return hints


def _sub_param_shape(fields: dict[str, Any]) -> Record:
    return instance("deepspeed.checkpoint.universal_checkpoint", "SubparamShape", fields)
