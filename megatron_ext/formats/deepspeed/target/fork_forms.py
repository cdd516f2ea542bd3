"""The deepspeedai fork has the same model as a pipeline and, with --no-pipeline-parallel, as one module."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.modules import Modules, modules_for
from megatron_ext.formats.deepspeed.target import trainer_args
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, Model
from megatron_ext.trainers.megatron.naming import Naming
from megatron_ext.transforms.rename import renamed


def can_switch(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the checkpoint is the fork's, and all that it holds has a name in the other form."""
    model = checkpoint.native.model
    if model is None or model.trainer != DEEPSPEEDAI:
        return False
    modules = checkpoint.native.modules
    if modules.experts or modules.objects or not checkpoint.native.ranks:
        return False
    return all(model.naming.canonical(name) for name in (*checkpoint.parameters, *checkpoint.aliases))


def switched(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """A single-stage model in the fork's other form."""
    model = checkpoint.native.model
    assert model
    to_pipeline = model.naming.skeleton is None
    new_naming = _pipeline_naming(model) if to_pipeline else naming.language_model(model.naming.layers)

    def new_name(name: str) -> str:
        return new_naming.spell(model.naming.canonical(name) or "")

    modules = modules_for([new_name(name) for name in checkpoint.parameters], new_naming)
    checkpoint = checkpoint.with_native(modules=Modules())  # the old state_dicts have no place for the new names
    checkpoint = renamed(checkpoint, new_name)
    checkpoint = checkpoint.with_native(modules=modules, model=replace(model, naming=new_naming))
    changes = {"no_pipeline_parallel": not to_pipeline, "ds_pipeline_enabled": to_pipeline}
    return trainer_args.changed(checkpoint, changes)


def _pipeline_naming(model: Model) -> Naming:
    """The fork's pipeline got other layers when it was rebased on a later Megatron."""
    is_rebased = "untie_embeddings_and_output_weights" in model.args or "ds_pipeline_enabled" not in model.args
    skeleton = naming.DEEPSPEEDAI if is_rebased else naming.TRANSPOSING
    return naming.pipeline(skeleton, model.naming.layers, model.tied)
