"""Which TP degrees a model allows, and a shortcut for shards that stay as they are."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.placement import WHOLE, Opaque, Placement, Recorded, Sliced
from megatron_ext.core.tensors import Merged, merge
from megatron_ext.transforms import vocabulary

_LARGEST_LISTED_TP = 256


def _is_split_by_token(parameter: Parameter) -> bool:
    placement = parameter.placement
    return vocabulary.is_vocabulary(parameter) and isinstance(placement, Sliced) and placement.dim == 0


def _counts_heads(placement: Placement) -> bool:
    return isinstance(placement, Sliced) and placement.units != 0


def _constraints(checkpoint: Checkpoint) -> list[Placement]:
    """The distinct placements that a degree must fit. Those that count heads come first, for a clearer refusal."""
    can_pad = vocabulary.can_pad(checkpoint)
    placements = []
    for parameter in checkpoint.parameters.values():
        fits_any_degree = can_pad and _is_split_by_token(parameter)
        if not fits_any_degree:
            placements.append(parameter.placement)
    return sorted(dict.fromkeys(placements), key=_counts_heads, reverse=True)


def valid_degrees(checkpoint: Checkpoint) -> list[int]:
    """The TP degrees that the model can be written at, in ascending order. Its own is always among them."""
    has_split_tensors = any(isinstance(parameter.placement, Sliced) for parameter in checkpoint.parameters.values())
    largest_tp = _LARGEST_LISTED_TP if has_split_tensors else 1

    constraints = _constraints(checkpoint)
    degrees = {checkpoint.topology.tp}
    for tp in range(1, largest_tp + 1):
        if not any(placement.obstacle(tp) for placement in constraints):
            degrees.add(tp)
    return sorted(degrees)


def without_rule(checkpoint: Checkpoint) -> dict[str, str]:
    """The parameters whose shards can be neither merged nor split, each with the reason."""
    reasons = {}
    for name, parameter in checkpoint.parameters.items():
        if isinstance(parameter.placement, Opaque):
            reasons[name] = parameter.placement.reason
    return reasons


def has_recorded_shares(checkpoint: Checkpoint) -> bool:
    """Whether the save lists what each TP rank holds, as AutoTP's does. That list fits only the saved shapes."""
    placements = (parameter.placement for parameter in checkpoint.parameters.values())
    return checkpoint.topology.tp > 1 and any(isinstance(placement, Recorded) for placement in placements)


def _refuse_unknown_splits(checkpoint: Checkpoint, action: str) -> None:
    reasons = without_rule(checkpoint)
    for name, holds_tensors in checkpoint.outline.objects.items():
        if holds_tensors:
            reasons[name] = "it holds tensors"
    if not reasons:
        return

    first, *others = reasons
    problem = f"{first} cannot be merged or split, since {reasons[first]}."
    if others:
        problem += f" The same goes for {some(others)}."
    raise CheckpointError(
        f"Cannot {action}: {problem} Describe the model in a --rules file, or keep TP={checkpoint.topology.tp}."
    )


def check(checkpoint: Checkpoint, tp: int, action: str | None = None) -> None:
    """Refuses a TP degree that the model does not allow. `action` completes the refusal's "Cannot ..."."""
    if tp == checkpoint.topology.tp:
        return
    action = action or f"use TP={tp}"
    _refuse_unknown_splits(checkpoint, action)
    for placement in _constraints(checkpoint):
        if obstacle := placement.obstacle(tp):
            raise CheckpointError(f"Cannot {action}: {obstacle}. Choose {choices(valid_degrees(checkpoint))}.")


def _as_one_part(parameter: Parameter) -> Parameter:
    """A grouped parameter as a plain concatenation of its shards, if all its states are still as they were read."""
    placement = parameter.placement
    if not isinstance(placement, Sliced) or not placement.groups:
        return parameter

    shards_by_state = {}
    for state in parameter.states:
        value = parameter.value(state)
        if not isinstance(value, Merged) or value.placement != placement:
            return parameter
        shards_by_state[state] = value.shards

    concatenated = replace(placement, sizes=((WHOLE, placement.shape[placement.dim]),), groups=None)
    values = {state: merge(concatenated, shards) for state, shards in shards_by_state.items()}
    return replace(parameter.with_values(values), placement=concatenated)


def coarsened(checkpoint: Checkpoint) -> Checkpoint:
    """The same bytes in fewer pieces, for a writer.

    Where grouped shards stay as they are, moving q, k and v head by head would only cost time.
    """
    parameters = {name: _as_one_part(parameter) for name, parameter in checkpoint.parameters.items()}
    return replace(checkpoint, parameters=parameters)
