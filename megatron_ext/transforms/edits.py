"""Changes to a checkpoint's values, moments and step. Masters and 16-bit copies always change together."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import DType, is_float
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas, Scalar, cast_value
from megatron_ext.core.placement import WHOLE, Opaque, Sliced, with_shape
from megatron_ext.core.tensors import Same, Tensor, Value, Zeros, merge, with_rows
from megatron_ext.transforms import tensor_parallel, vocabulary
from megatron_ext.transforms.optimizer_state import WEIGHT_LIKE_STATES


def _with_weight_like_states_restarted(parameter: Parameter) -> Parameter:
    values = {}
    for state in parameter.moments:
        if state in WEIGHT_LIKE_STATES:
            values[state] = cast_value(parameter.value(parameter.best), parameter.dtype(state))
    return parameter.with_values(values)


def _for_placeholder(name: str, tensor: Tensor, dtype: DType) -> Parameter:
    """A frozen weight that was never saved, with the values that it now gets."""
    value = cast_value({WHOLE: tensor}, dtype, name)
    return Parameter(Kind.FROZEN, Opaque((tensor.shape,)), {WEIGHT: Replicas.of(value)})


def _with_old_padding(tensor: Tensor, parameter: Parameter) -> Tensor:
    """New rows for the true tokens, followed by the parameter's own padding rows."""
    old = parameter.whole(parameter.best)
    token_rows = cast_value({WHOLE: tensor}, old.dtype)[WHOLE]
    return with_rows(token_rows, old.shape[0], old)


def _check_fits(name: str, tensor: Tensor, parameter: Parameter) -> None:
    if parameter.packed:
        dtype_fits = tensor.dtype == parameter.dtype()
    else:
        dtype_fits = is_float(tensor.dtype) == is_float(parameter.dtype())
    shape = parameter.placement.shard_shape(0, 1)
    if tensor.shape != shape or not dtype_fits:
        remedy = "Give it whole, as 'export' writes it."
        if dtype_fits:
            remedy += f" If it is meant to have another shape, take it from --replace and pass --resize {name}."
        raise CheckpointError(
            f"The new {name} is {tensor.dtype.name} {list(tensor.shape)}, and the checkpoint's is "
            f"{parameter.dtype().name} {list(shape)}. {remedy}"
        )


def _resizing_obstacle(checkpoint: Checkpoint, parameter: Parameter, shape: Shape) -> str | None:
    """Why a parameter cannot take this shape, and the way on."""
    placement = parameter.placement
    if parameter.packed:
        return "it is quantised, and other tensors describe its shape. Export the model and start a new run"
    if len(shape) != parameter.ndim or 0 in shape:
        return f"it must have {parameter.ndim} dimensions, and none of them empty"
    if vocabulary.is_vocabulary(parameter):
        return "the trainer works its rows out from the tokenizer. Use --add-tokens, and --replace on the result"
    if checkpoint.trainer and not isinstance(placement, Opaque):
        return f"its shape follows from the arguments of {checkpoint.trainer}. Export the model, and import it anew"
    if isinstance(placement, Sliced) and len(placement.sizes) > 1:
        return "it is fused, and its parts' new sizes are not known. Reshape to --tp 1, and edit without --rules"
    if tensor_parallel.has_recorded_shares(checkpoint):
        return "the save records each rank's share of it. Reshape to --tp 1 first"
    if reason := with_shape(placement, shape).obstacle(checkpoint.topology.tp):
        return f"{reason}. Reshape to another --tp first"
    return None


def _resized(checkpoint: Checkpoint, name: str, shape: Shape) -> Parameter:
    """The parameter in another shape, with zeros for all its states. Its step count stays."""
    parameter = checkpoint.parameters[name]
    if obstacle := _resizing_obstacle(checkpoint, parameter, shape):
        raise CheckpointError(f"Cannot resize {name} to {list(shape)}: {obstacle}.")
    zeros = {state: {WHOLE: Zeros(shape, parameter.dtype(state))} for state in parameter.states}
    return replace(parameter.with_values(zeros), placement=with_shape(parameter.placement, shape))


def _replaced(checkpoint: Checkpoint, name: str, tensor: Tensor, may_resize: bool) -> Parameter:
    """The parameter `name`, with this tensor as its master and its weight."""
    if name in checkpoint.placeholders:
        return _for_placeholder(name, tensor, checkpoint.placeholders[name])

    parameter = checkpoint.parameters[name]
    if reason := parameter.placement.obstacle(1):
        raise CheckpointError(f"Cannot replace {name}: {reason}. Describe it in a --rules file.")
    unpadded_shape = (checkpoint.vocabulary.tokens, *parameter.placement.shard_shape(0, 1)[1:])
    if vocabulary.is_vocabulary(parameter) and tensor.shape == unpadded_shape:
        tensor = _with_old_padding(tensor, parameter)
    if may_resize and tensor.shape != parameter.placement.shard_shape(0, 1):
        parameter = _resized(checkpoint, name, tensor.shape)
    _check_fits(name, tensor, parameter)

    parts = merge(parameter.placement, [tensor])
    best = cast_value(parts, parameter.dtype(parameter.best), name)
    weight = cast_value(best, parameter.dtype(), name)
    return _with_weight_like_states_restarted(parameter.with_values({WEIGHT: weight, parameter.best: best}))


def _agreed(name: str, copies: Sequence[Tensor]) -> Tensor:
    """One tensor for all that were given under a tied weight's names. Their values are compared as they are read."""
    if len(copies) == 1:
        return copies[0]
    complaint = f"{name} is tied, and its new values differ from name to name. Give it once."
    if len({(copy.shape, copy.dtype) for copy in copies}) > 1:
        raise CheckpointError(complaint)
    return Same(list(copies), complaint)


def with_tensors(checkpoint: Checkpoint, tensors: Mapping[str, Tensor], resizable: Collection[str] = ()) -> Checkpoint:
    """With these whole tensors as its values. Moments stay, unless a `resizable` parameter gets another shape.

    A tied weight may be given under any of its names, or the same under several.
    """
    copies_by_name: dict[str, list[Tensor]] = {}
    for name, tensor in tensors.items():
        owner = checkpoint.aliases.get(name, name)
        copies_by_name.setdefault(owner, []).append(tensor)

    known = {*checkpoint.parameters, *checkpoint.placeholders}
    unknown = [name for name in copies_by_name if name not in known]
    if unknown:
        raise CheckpointError(f"The checkpoint has no {some(unknown)}. Its names are {some(checkpoint.parameters)}.")

    parameters = dict(checkpoint.parameters)
    placeholders = dict(checkpoint.placeholders)
    resizable = set(resizable)
    for name, copies in copies_by_name.items():
        parameters[name] = _replaced(checkpoint, name, _agreed(name, copies), may_resize=name in resizable)
        placeholders.pop(name, None)
    return replace(checkpoint, parameters=parameters, placeholders=placeholders)


def with_zero_moments_like(parameter: Parameter, example: Parameter) -> Parameter:
    """With the moments that `example` has, in the same dtypes, and as they are before the first step."""
    moments: dict[str, Value] = {}
    for state in example.moments:
        dtype = example.dtype(state)
        moments[state] = {part: Zeros(shape, dtype) for part, shape in parameter.placement.parts.items()}
    parameter = replace(parameter.with_values(moments), encodings=example.encodings)
    return _with_weight_like_states_restarted(parameter)


def with_zero_moments(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """With the moments of these parameters set to zero."""
    parameters = dict(checkpoint.parameters)
    for name in names:
        parameters[name] = with_zero_moments_like(parameters[name], parameters[name])
    return replace(checkpoint, parameters=parameters)


def _with_step_zero(entries: dict[str, Any]) -> dict[str, Any]:
    """A parameter's scalars or a group's settings, either of which may count the steps."""
    step = entries.get("step")
    if step is None:
        return entries
    if isinstance(step, Scalar):
        zero = type(step.value)(0)  # an int stays an int, and a float a float
        return {**entries, "step": replace(step, value=zero)}
    return {**entries, "step": 0}


def _group_at_step_zero(group: Group) -> Group:
    if group.settings is None:
        return group
    return replace(group, settings=_with_step_zero(group.settings))


def at_step_zero(checkpoint: Checkpoint) -> Checkpoint:
    """Sets the optimizer's counts to zero. The target's writer does the same for the trainer's."""
    parameters = {}
    for name, parameter in checkpoint.parameters.items():
        parameters[name] = replace(parameter, scalars=_with_step_zero(parameter.scalars))
    groups = []
    for stage in checkpoint.groups:
        groups.append([_group_at_step_zero(group) for group in stage])
    progress = replace(checkpoint.progress, step=0, samples=0, restarted=True)

    checkpoint = replace(checkpoint, parameters=parameters, groups=groups, progress=progress)
    return checkpoint.noting(Note.of("learning-rate-stays"))
