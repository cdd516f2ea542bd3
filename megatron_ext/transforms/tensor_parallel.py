"""Which TP degrees a model allows, and the two fused QKV layouts."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.errors import CheckpointError, choices, some
from megatron_ext.families.megatron import DEEPSPEEDAI, FPDT, QKV_LAYOUTS
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.placement import WHOLE, Opaque, Placement, Sliced
from megatron_ext.tensors import Merged, merge
from megatron_ext.transforms import vocabulary

LARGEST_LISTED = 256
_FPDT_ARGS = {FPDT: False, f"{FPDT}_chunk_size": 65536, f"{FPDT}_offloading": False}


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
        n: "it holds tensors" for n, holds in checkpoint.modules.objects.items() if holds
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


def with_qkv_layout(checkpoint: Checkpoint, layout: str | None) -> Checkpoint:
    """The trainer's arguments follow, since they are all that tells the layouts apart."""
    model = checkpoint.model
    if layout not in (None, *QKV_LAYOUTS):
        raise CheckpointError(f"--qkv-layout takes {choices(QKV_LAYOUTS)}, not {layout}.")
    if layout is None or (model and layout == model.qkv_layout):
        return checkpoint
    fused = {
        n: p.placement
        for n, p in checkpoint.parameters.items()
        if isinstance(p.placement, Sliced) and p.placement.role == "qkv"
    }
    if model is None or not fused:
        raise CheckpointError("--qkv-layout needs a fused QKV tensor with a known layout, and there is none.")
    if model.trainer != DEEPSPEEDAI:
        raise CheckpointError("Only the deepspeedai fork has two QKV layouts. Leave --qkv-layout out.")
    if layout == "blocked" and model.heads != model.kv_heads:
        raise CheckpointError(
            "The fork cuts a blocked QKV into thirds, so it cannot run this model's grouped-query attention. "
            "Leave --qkv-layout out, and use the fork as it is before commit 676a482c."
        )
    parameters = dict(checkpoint.parameters)
    for name, place in fused.items():
        parameters[name] = replace(
            parameters[name], placement=replace(place, groups=place.units if layout == "grouped" else None)
        )
    args = {key: value for key, value in checkpoint.args.items() if key not in (*_FPDT_ARGS, "qkv_layout")}
    args |= _FPDT_ARGS if layout == "blocked" else {}
    return replace(
        checkpoint, parameters=parameters, args=args, model=replace(model, args={**args, "qkv_layout": layout})
    )


def coarsened(checkpoint: Checkpoint) -> Checkpoint:
    """For a writer. Where grouped shards stay as they are, moving q, k and v head by head would only cost time."""
    parameters = dict(checkpoint.parameters)
    for name, parameter in parameters.items():
        place, values = parameter.placement, [parameter.value(state) for state in parameter.copies]
        untouched = [value for value in values if isinstance(value, Merged) and value.placement == place]
        if isinstance(place, Sliced) and place.groups and len(untouched) == len(values):
            plain = replace(place, sizes=((WHOLE, place.shape[place.dim]),), groups=None)
            merged = {state: merge(plain, value.shards) for state, value in zip(parameter.copies, untouched)}
            parameters[name] = replace(parameter.with_values(merged), placement=plain)
    return replace(checkpoint, parameters=parameters)
