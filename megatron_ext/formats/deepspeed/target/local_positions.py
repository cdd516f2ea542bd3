"""The position embeddings that the deepspeedai fork shares out among TP ranks under --sequence-parallel."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.placement import WHOLE, Replicated
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.megatron.model import LOCAL_POSITIONS
from megatron_ext.transforms import rename


def name_in(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """The name of these embeddings, if the model has them. Its job then needs --sequence-parallel."""
    model = checkpoint.native.model
    if model is None:
        return None
    name = model.naming.spell(LOCAL_POSITIONS)
    return name if name in checkpoint.parameters else None


def for_degree(checkpoint: DeepSpeedCheckpoint, tp: int) -> DeepSpeedCheckpoint:
    """Makes ordinary position embeddings of them at TP=1, where the fork turns sequence parallelism off."""
    local_name = name_in(checkpoint)
    if local_name is None or tp > 1:
        return checkpoint
    parameter = checkpoint.parameters[local_name]
    replicated = replace(parameter, placement=Replicated(parameter.placement.parts[WHOLE]))
    checkpoint = replace(checkpoint, parameters={**checkpoint.parameters, local_name: replicated})
    new_names = {local_name: local_name.replace(".local_embeddings.", ".")}
    return rename.renamed(checkpoint, lambda name: new_names.get(name, name))
