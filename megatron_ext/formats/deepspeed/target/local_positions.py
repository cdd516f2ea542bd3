"""The position embeddings that the deepspeedai fork shares out among TP ranks under --sequence-parallel."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.placement import WHOLE, Replicated
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.megatron.model import LOCAL_POSITIONS
from megatron_ext.transforms import rename


def name_in(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """Their name, if the model has them. Its job then needs --sequence-parallel."""
    name = checkpoint.native.model.naming.spell(LOCAL_POSITIONS) if checkpoint.native.model else None
    return name if name in checkpoint.parameters else None


def for_degree(checkpoint: DeepSpeedCheckpoint, tp: int) -> DeepSpeedCheckpoint:
    """At TP=1 the fork turns sequence parallelism off, and looks for ordinary position embeddings."""
    name = name_in(checkpoint)
    if name is None or tp > 1:
        return checkpoint
    parameter = checkpoint.parameters[name]
    whole = replace(parameter, placement=Replicated(parameter.placement.parts[WHOLE]))
    checkpoint = replace(checkpoint, parameters={**checkpoint.parameters, name: whole})
    new_names = {name: name.replace(".local_embeddings.", ".")}
    return rename.renamed(checkpoint, lambda old: new_names.get(old, old))
