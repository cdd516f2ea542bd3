"""Layouts at which GPT-NeoX stops, or makes another model of the same tensors."""

from __future__ import annotations

from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.megatron import neox
from megatron_ext.trainers.megatron.model import NEOX

_NO_TP_FROM_STAGE_2 = (0, 12, 4)  # its DeeperSpeed when, in commit c1ae1d77, it began to stop at those


def check(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> None:
    """Refuses a target with which GPT-NeoX would not continue the source's run."""
    model = target.native.model
    if model is None or model.trainer != NEOX:
        return
    if _has_tp_from_stage_2(target) and not _has_tp_from_stage_2(source):
        raise CheckpointError(
            f"GPT-NeoX does not run ZeRO stage {target.native.zero_stage} with TP={target.topology.tp}. "
            "Choose --tp 1, or stage 0 or 1."
        )
    was_pipeline = bool(source.native.modules.layers)
    if was_pipeline != bool(target.native.modules.layers) and neox.window_needs_pipeline(model.args):
        remedy = "Choose ZeRO stage 0 or 1." if was_pipeline else "Keep PP=1, or take that setting out of the configs."
        raise CheckpointError(
            "GPT-NeoX's global attention has the window of sliding_window_width only in a pipeline, so the target "
            f"would be another model. {remedy}"
        )
    if model.args.get("pos_emb") == "rpe" and source.topology.pp != target.topology.pp:
        raise CheckpointError(
            "Under pos_emb rpe the blocks of each pipeline stage share one table of biases, so another PP is another "
            f"model. Keep PP={source.topology.pp}."
        )


def _has_tp_from_stage_2(checkpoint: DeepSpeedCheckpoint) -> bool:
    if not checkpoint.native.release.since(_NO_TP_FROM_STAGE_2):
        return False
    return checkpoint.topology.tp > 1 and (checkpoint.native.zero_stage or 0) >= 2
