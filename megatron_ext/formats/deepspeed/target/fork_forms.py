"""Two trainers have the same model as a pipeline and as one module.

The deepspeedai fork builds the latter under --no-pipeline-parallel, and GPT-NeoX with a pipe_parallel_size of 0.
"""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.containers.state_dicts import StateDict
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.modules import Modules, modules_for
from megatron_ext.formats.deepspeed.target import trainer_args
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, NEOX, Model
from megatron_ext.trainers.megatron.naming import Naming
from megatron_ext.transforms.rename import renamed


def can_switch(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the checkpoint is of such a trainer, and all that it holds has a name in the other form."""
    model = checkpoint.native.model
    if model is None or model.trainer not in (DEEPSPEEDAI, NEOX):
        return False
    modules = checkpoint.native.modules
    if modules.experts or modules.objects or not checkpoint.native.ranks:
        return False
    if model.trainer == NEOX and not _fills_each_layer_once(checkpoint, model):
        return False
    return all(model.naming.canonical(name) for name in (*checkpoint.parameters, *checkpoint.aliases))


def _fills_each_layer_once(checkpoint: DeepSpeedCheckpoint, model: Model) -> bool:
    """GPT-NeoX may share a position bias among its blocks, and may have norms without a tensor."""
    has_final_norm = any(name.startswith(model.naming.final_norm) for name in checkpoint.parameters)
    return has_final_norm and model.args.get("pos_emb") != "rpe" and not checkpoint.aliases


def switched(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """A single-stage model in its trainer's other form."""
    model = checkpoint.native.model
    assert model
    to_pipeline = model.naming.skeleton is None
    new_naming = _pipeline_naming(model) if to_pipeline else _module_naming(model)

    def new_name(name: str) -> str:
        return new_naming.spell(model.naming.canonical(name) or "")

    new_names = [new_name(name) for name in checkpoint.parameters]
    if model.trainer == NEOX and not to_pipeline:
        modules = Modules(module=StateDict.of(new_names, ""))
    else:
        modules = modules_for(new_names, new_naming)
    checkpoint = checkpoint.with_native(modules=Modules())  # the old state_dicts have no place for the new names
    checkpoint = renamed(checkpoint, new_name)
    checkpoint = checkpoint.with_native(modules=modules, model=replace(model, naming=new_naming))
    if model.trainer == NEOX:
        return checkpoint
    changes = {"no_pipeline_parallel": not to_pipeline, "ds_pipeline_enabled": to_pipeline}
    return trainer_args.changed(checkpoint, changes)


def _module_naming(model: Model) -> Naming:
    if model.trainer == NEOX:
        return naming.sequential(model.naming.layers)
    return naming.language_model(model.naming.layers)


def _pipeline_naming(model: Model) -> Naming:
    if model.trainer == NEOX:
        return naming.pipeline(naming.NEOX, model.naming.layers, model.tied)
    # The fork's pipeline got other layers when it was rebased on a later Megatron.
    is_rebased = "untie_embeddings_and_output_weights" in model.args or "ds_pipeline_enabled" not in model.args
    skeleton = naming.DEEPSPEEDAI if is_rebased else naming.TRANSPOSING
    return naming.pipeline(skeleton, model.naming.layers, model.tied)
