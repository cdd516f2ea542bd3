"""Changes to a checkpoint's content. Masters and 16-bit copies always change together."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT32, is_float
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas, Scalar, cast_value
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Same, Tensor, Zeros, merge, with_rows
from megatron_ext.transforms import vocabulary


def _replaced(checkpoint: Checkpoint, name: str, tensor: Tensor) -> Parameter:
    if name in checkpoint.placeholders:  # a frozen weight that was never saved
        value = cast_value({WHOLE: tensor}, checkpoint.placeholders[name], name)
        return Parameter(Kind.FROZEN, Opaque((tensor.shape,)), {WEIGHT: Replicas.of(value)})
    parameter = checkpoint.parameters[name]
    if reason := parameter.placement.obstacle(1):
        raise CheckpointError(f"Cannot replace {name}: {reason}. Describe it in a --rules file.")
    shape = parameter.placement.shard_shape(0, 1)
    if vocabulary.is_vocabulary(parameter) and tensor.shape == (checkpoint.vocabulary.tokens, *shape[1:]):
        tensor = with_rows(
            cast_value({WHOLE: tensor}, parameter.dtype(parameter.best))[WHOLE],
            shape[0],
            parameter.whole(parameter.best),
        )
    if parameter.packed:
        same_kind = tensor.dtype == parameter.dtype()
    else:
        same_kind = is_float(tensor.dtype) == is_float(parameter.dtype())
    if tensor.shape != shape or not same_kind:
        raise CheckpointError(
            f"The new {name} is {tensor.dtype.name} {list(tensor.shape)}, and the checkpoint's is "
            f"{parameter.dtype().name} {list(shape)}. Give it whole, as 'export' writes it."
        )
    best = cast_value(merge(parameter.placement, [tensor]), parameter.dtype(parameter.best), name)
    return parameter.with_values({WEIGHT: cast_value(best, parameter.dtype(), name), parameter.best: best})


def with_tensors(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Checkpoint:
    """Moments stay. A tied weight may be given under any of its names, or the same under several."""
    given: dict[str, list[Tensor]] = {}
    for name, tensor in tensors.items():
        given.setdefault(checkpoint.aliases.get(name, name), []).append(tensor)
    if unknown := [name for name in given if name not in checkpoint.parameters and name not in checkpoint.placeholders]:
        raise CheckpointError(f"The checkpoint has no {some(unknown)}. Its names are {some(checkpoint.parameters)}.")
    parameters = dict(checkpoint.parameters)
    for name, copies in given.items():
        complaint = f"{name} is tied, and its new values differ from name to name. Give it once."
        if len({(copy.shape, copy.dtype) for copy in copies}) > 1:
            raise CheckpointError(complaint)
        parameters[name] = _replaced(checkpoint, name, copies[0] if len(copies) == 1 else Same(copies, complaint))
    placeholders = {name: dtype for name, dtype in checkpoint.placeholders.items() if name not in given}
    return replace(checkpoint, parameters=parameters, placeholders=placeholders)


def _zeros(parameter: Parameter, states: Mapping[str, Any]) -> Parameter:
    shapes = parameter.placement.parts
    return parameter.with_values(
        {s: {part: Zeros(shape, dtype) for part, shape in shapes.items()} for s, dtype in states.items()}
    )


def without_moments(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    parameters = {
        name: _zeros(p, {state: p.dtype(state) for state in p.moments}) if name in names else p
        for name, p in checkpoint.parameters.items()
    }
    return replace(checkpoint, parameters=parameters)


def at_step_zero(checkpoint: Checkpoint) -> Checkpoint:
    """Sets the optimizer's counts to zero. The target's writer does the same for the trainer's."""

    def zeroed(values: dict[str, Any]) -> dict[str, Any]:
        step = values.get("step")
        return (
            values
            if step is None
            else {**values, "step": replace(step, value=type(step.value)(0)) if isinstance(step, Scalar) else 0}
        )

    return replace(
        checkpoint,
        parameters={name: replace(p, scalars=zeroed(p.scalars)) for name, p in checkpoint.parameters.items()},
        groups=[[replace(g, settings=g.settings and zeroed(g.settings)) for g in stage] for stage in checkpoint.groups],
        progress=replace(checkpoint.progress, step=0, samples=0, restarted=True),
    ).noting("The saved learning rate stays. It applies to the first step, unless the scheduler sets it on loading.")


def frozen(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Their masters and moments go, as they would never have existed."""
    if buffers := [name for name in names if checkpoint.parameters[name].kind == Kind.BUFFER]:
        raise CheckpointError(f"{some(buffers)} is a buffer, which cannot be frozen. Narrow the pattern.")
    parameters = dict(checkpoint.parameters)
    for name in names:
        parameter = parameters[name]
        # From the master, which is then held against the saved weight as it is read.
        weight = cast_value(parameter.value(parameter.best), parameter.dtype())
        parameters[name] = replace(
            parameter, kind=Kind.FROZEN, states={WEIGHT: Replicas.of(weight)}, scalars={}, needs_gradient=False
        )
    # A plain torch optimizer numbers its frozen parameters too, if it was given them. Writers skip them elsewhere.
    listed = [
        checkpoint.parameters[name].kind for stage in checkpoint.groups for group in stage for name in group.names
    ]
    groups = checkpoint.groups
    if checkpoint.optimizer and not checkpoint.optimizer.has_masters and all(kind == Kind.TRAINABLE for kind in listed):
        groups = [[replace(g, names=tuple(n for n in g.names if n not in names)) for g in stage] for stage in groups]
    return replace(checkpoint, parameters=parameters, groups=groups)


def _group_for(checkpoint: Checkpoint, name: str, groups: list[Group], chosen: int | None) -> int:
    def is_matrix(other: str) -> bool:
        return checkpoint.parameters[other].ndim > 1

    options = [index for index, group in enumerate(groups) if name in group.names] or list(range(len(groups)))
    alike = [
        i for i in options if groups[i].names and all(is_matrix(other) == is_matrix(name) for other in groups[i].names)
    ]
    found = [chosen] if chosen is not None else options if len(options) == 1 else alike
    if len(found) != 1 or not 0 <= found[0] < len(groups):
        raise CheckpointError(
            f"Which optimizer group is {name} to join? Give --into-group {choices(range(len(groups)))}."
        )
    return found[0]


def unfrozen(checkpoint: Checkpoint, names: Collection[str], into_group: int | None) -> Checkpoint:
    """A new master is the 16-bit weight. Its moments are zero, and its step is its group's."""
    if not checkpoint.optimizer or not checkpoint.groups:
        raise CheckpointError("There is no optimizer state for unfrozen parameters to join. Leave --unfreeze out.")
    if buffers := [name for name in names if checkpoint.parameters[name].kind == Kind.BUFFER]:
        raise CheckpointError(f"{some(buffers)} is a buffer, which cannot be trained. Narrow the pattern.")
    if quantised := [name for name in names if not checkpoint.parameters[name].holds_numbers]:
        raise CheckpointError(f"{some(quantised)} is quantised, and cannot be trained. Narrow the pattern.")
    parameters, groups = dict(checkpoint.parameters), [list(stage) for stage in checkpoint.groups]
    position, notes = {name: index for index, name in enumerate(parameters)}, []
    for name in (name for name in names if checkpoint.parameters[name].kind != Kind.TRAINABLE):
        holders = [groups[stage] for stage in checkpoint.native.stages_holding(name)] if len(groups) > 1 else groups
        if not holders:
            raise CheckpointError(f"The files do not tell which pipeline stage holds {name}. Reshape to PP=1 first.")
        for own in holders:
            index = _group_for(checkpoint, name, own, into_group)
            members = [other for other in own[index].names if other != name]
            members.insert(sum(position[other] < position[name] for other in members), name)
            own[index] = replace(own[index], names=tuple(members))
            notes.append(f"Unfrozen parameters join group {index}, in the model's order, with zero moments.")
        peers = (checkpoint.parameters[other] for other in (*members, *checkpoint.parameters))
        peer = next((p for p in peers if MASTER in p.states), None)
        thawed = parameters[name].derived(MASTER, WEIGHT, peer.dtype(MASTER) if peer else FLOAT32)
        thawed = _zeros(thawed, {state: peer.dtype(state) for state in peer.moments} if peer else {})
        parameters[name] = replace(thawed, kind=Kind.TRAINABLE, scalars=peer.scalars if peer else {})
    return replace(checkpoint, parameters=parameters, groups=groups).noting(*notes)
