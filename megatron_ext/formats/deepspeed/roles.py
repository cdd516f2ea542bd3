"""A Megatron or GPT-NeoX checkpoint as a model of a known architecture."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint, Outline
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.models import hf_slots
from megatron_ext.trainers.megatron import trainer_settings


def by_role(checkpoint: DeepSpeedCheckpoint) -> Checkpoint:
    """Refuses a model with a tensor that no role fits. Rotary frequencies go, if they follow from the rest."""
    model = checkpoint.native.model
    if model is None:
        return checkpoint
    if checkpoint.native.modules.experts:
        raise CheckpointError("No transformers family has DeepSpeed-MoE's experts. Use --format safetensors.")
    names = {trainer_settings.neutral_name(model, name) or name: name for name in checkpoint.state_dict_names()}
    parameters = {role: checkpoint.parameters[checkpoint.aliases.get(name, name)] for role, name in names.items()}
    shapes = {role: dict(parameter.placement.parts) for role, parameter in parameters.items()}
    architecture = trainer_settings.to_architecture(model, shapes)
    for role in [role for role in parameters if role.endswith(".rotary_emb.inv_freq")]:
        frequencies = parameters.pop(role)
        hf_slots.check_frequencies(names[role], frequencies.whole(frequencies.best), architecture)
    wanted = architecture.tensors()
    odd = [role for role in {**parameters, **wanted} if role not in parameters or shapes[role] != wanted.get(role)]
    if odd:
        reason = getattr(parameters[odd[0]].placement, "reason", "") if odd[0] in parameters else ""
        raise CheckpointError(
            f"No transformers family has a place for {some(names.get(role, role) for role in odd)} as it is here"
            f"{reason and f' ({reason})'}. --format safetensors gives the weights under their own names."
        )
    known = replace(checkpoint, parameters=parameters, aliases={}, outline=Outline(), groups=[])
    return replace(known.without_native(), architecture=architecture)
