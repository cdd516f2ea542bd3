"""The two layouts of the fused query, key and value in the deepspeedai fork."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.placement import Sliced
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, FPDT, QKV_LAYOUTS

_FPDT_ARGS = {FPDT: False, f"{FPDT}_chunk_size": 65536, f"{FPDT}_offloading": False}


def with_qkv_layout(checkpoint: DeepSpeedCheckpoint, layout: str | None) -> DeepSpeedCheckpoint:
    """The trainer's arguments follow, since they are all that tells the layouts apart."""
    model = checkpoint.native.model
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
    args = {key: value for key, value in checkpoint.native.args.items() if key not in (*_FPDT_ARGS, "qkv_layout")}
    args |= _FPDT_ARGS if layout == "blocked" else {}
    return replace(checkpoint, parameters=parameters).with_native(
        args=args, model=replace(model, args={**args, "qkv_layout": layout})
    )
