"""Which TP degrees a model allows."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.placement import WHOLE, Opaque, Placement, Sliced
from megatron_ext.core.tensors import Merged, merge
from megatron_ext.transforms import vocabulary

LARGEST_LISTED = 256


def _constraints(checkpoint: Checkpoint) -> list[Placement]:
    """The distinct placements, those that count heads first. A vocabulary that can be padded fits any degree."""
    pads = vocabulary.can_pad(checkpoint)
    places = (
        p.placement
        for p in checkpoint.parameters.values()
        if not (pads and vocabulary.is_vocabulary(p) and getattr(p.placement, "dim", 0) == 0)
    )
    return sorted(dict.fromkeys(places), key=lambda place: not getattr(place, "units", 0))


def valid_degrees(checkpoint: Checkpoint) -> list[int]:
    places, now = _constraints(checkpoint), checkpoint.topology.tp
    if not any(isinstance(p.placement, Sliced) for p in checkpoint.parameters.values()):
        degrees = [1, now]
    else:
        degrees = [*range(1, LARGEST_LISTED + 1), now]
    return sorted({tp for tp in degrees if tp == now or not any(place.obstacle(tp) for place in places)})


def without_rule(checkpoint: Checkpoint) -> dict[str, str]:
    return {n: p.placement.reason for n, p in checkpoint.parameters.items() if isinstance(p.placement, Opaque)}


def check(checkpoint: Checkpoint, tp: int, action: str | None = None) -> None:
    if tp == checkpoint.topology.tp:
        return
    action = action or f"use TP={tp}"
    unknown = without_rule(checkpoint) | {
        n: "it holds tensors" for n, holds in checkpoint.outline.objects.items() if holds
    }
    if unknown:
        name, reason = next(iter(unknown.items()))
        others = f" The same goes for {some(list(unknown)[1:])}." if len(unknown) > 1 else ""
        raise CheckpointError(
            f"Cannot {action}: {name} cannot be merged or split, since {reason}.{others} "
            f"Describe the model in a --rules file, or keep TP={checkpoint.topology.tp}."
        )
    if obstacle := next(filter(None, (place.obstacle(tp) for place in _constraints(checkpoint))), None):
        raise CheckpointError(f"Cannot {action}: {obstacle}. Choose {choices(valid_degrees(checkpoint))}.")


def coarsened(checkpoint: Checkpoint) -> Checkpoint:
    """For a writer. Where grouped shards stay as they are, moving q, k and v head by head would only cost time."""
    parameters = dict(checkpoint.parameters)
    for name, parameter in parameters.items():
        place, values = parameter.placement, [parameter.value(state) for state in parameter.states]
        untouched = [value for value in values if isinstance(value, Merged) and value.placement == place]
        if isinstance(place, Sliced) and place.groups and len(untouched) == len(values):
            plain = replace(place, sizes=((WHOLE, place.shape[place.dim]),), groups=None)
            merged = {state: merge(plain, value.shards) for state, value in zip(parameter.states, untouched)}
            parameters[name] = replace(parameter.with_values(merged), placement=plain)
    return replace(checkpoint, parameters=parameters)
