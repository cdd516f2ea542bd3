"""The two layouts of the fused query, key and value in the deepspeedai fork."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.placement import Sliced
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import trainer_args
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, FPDT, QKV_LAYOUTS, Model

# The arguments that came into the fork with the blocked layout, at their defaults.
_BLOCKED_ARGS = {FPDT: False, f"{FPDT}_chunk_size": 65536, f"{FPDT}_offloading": False}


def with_qkv_layout(checkpoint: DeepSpeedCheckpoint, layout: str | None) -> DeepSpeedCheckpoint:
    """The checkpoint with its fused QKV tensors in this layout. None keeps theirs.

    The trainer's arguments follow, since they are all that tells the layouts apart.
    """
    if layout is None:
        return checkpoint
    if layout not in QKV_LAYOUTS:
        raise CheckpointError(f"--qkv-layout takes {choices(QKV_LAYOUTS)}, not {layout}.")
    model = checkpoint.native.model
    if model and model.qkv_layout == layout:
        return checkpoint
    placements = _fused_placements(checkpoint)
    if model is None or not placements:
        raise CheckpointError("--qkv-layout needs a fused QKV tensor with a known layout, and there is none.")
    _check_trainer_has(model, layout)

    parameters = dict(checkpoint.parameters)
    for name, placement in placements.items():
        groups = placement.units if layout == "grouped" else None
        parameters[name] = replace(parameters[name], placement=replace(placement, groups=groups))
    return trainer_args.changed(
        replace(checkpoint, parameters=parameters),
        _BLOCKED_ARGS if layout == "blocked" else {},
        dropping=(*_BLOCKED_ARGS, "qkv_layout"),
        unsaved={"qkv_layout": layout},
    )


def _fused_placements(checkpoint: DeepSpeedCheckpoint) -> dict[str, Sliced]:
    placements = {}
    for name, parameter in checkpoint.parameters.items():
        if isinstance(parameter.placement, Sliced) and parameter.placement.role == "qkv":
            placements[name] = parameter.placement
    return placements


def _check_trainer_has(model: Model, layout: str) -> None:
    if model.trainer != DEEPSPEEDAI:
        raise CheckpointError("Only the deepspeedai fork has two QKV layouts. Leave --qkv-layout out.")
    if layout == "blocked" and model.heads != model.kv_heads:
        raise CheckpointError(
            "The fork cuts a blocked QKV into thirds, so it cannot run this model's grouped-query attention. "
            "Leave --qkv-layout out, and use the fork as it is before commit 676a482c."
        )
