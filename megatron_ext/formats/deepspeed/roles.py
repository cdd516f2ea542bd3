"""A Megatron or GPT-NeoX checkpoint as a model of a known architecture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint, Outline
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.models import hf_slots, roles, rotary
from megatron_ext.trainers.megatron import neox, role_names, trainer_settings
from megatron_ext.trainers.megatron.model import INTERLEAVED, NEOX, Model


def _fused(gate: Parameter, up: Parameter) -> Parameter:
    """The one parameter of a gated MLP whose halves are modules of their own."""
    fused = Parameter.of_parts({roles.GATE: gate.whole(WEIGHT), roles.UP: up.whole(WEIGHT)})
    if MASTER in (gate.best, up.best):
        fused = fused.with_values({MASTER: {roles.GATE: gate.whole(gate.best), roles.UP: up.whole(up.best)}})
    for moment in (moment for moment in gate.moments if moment in up.states):
        fused = fused.with_values({moment: {roles.GATE: gate.whole(moment), roles.UP: up.whole(moment)}})
    return replace(fused, kind=gate.kind if gate.kind == up.kind else Kind.FROZEN, scalars=gate.scalars)


def _with_halves_fused(parameters: Mapping[str, Parameter], layers: int) -> dict[str, Parameter]:
    fused = dict(parameters)
    for layer in range(layers):
        name = roles.MLP_INPUT.weight_name(layer)
        gate_name = roles.part_name(name, roles.GATE)
        up_name = roles.part_name(name, roles.UP)
        if gate_name in fused and up_name in fused and name not in fused:
            fused[name] = _fused(fused.pop(gate_name), fused.pop(up_name))
    return fused


def _epsilon_notes(model: Model, architecture: Architecture) -> list[Note]:
    """Until commit 4c9f1081, GPT-NeoX's own RMSNorm added its epsilon to the root, and not under it."""
    if model.trainer != NEOX or model.args.get("norm") != "rmsnorm" or model.args.get("rmsnorm_fusion"):
        return []
    if not neox.predates_blocked_qkv(model.args) and model.qkv_layout != INTERLEAVED:
        return []
    return [Note.of("neox-epsilon-outside-root", epsilon=architecture.epsilon, squared=architecture.epsilon**2)]


def by_role(checkpoint: DeepSpeedCheckpoint) -> Checkpoint:
    """A known trainer's checkpoint with its architecture, and its parameters under their neutral names.

    Refuses a model with a tensor that no role fits. Rotary frequencies go, if they follow from the rest.
    """
    trainer_settings.refuse_foreign_modules(checkpoint.native.args)
    model = checkpoint.native.model
    if model is None:
        return checkpoint
    if checkpoint.native.modules.experts:
        raise CheckpointError("No transformers family has DeepSpeed-MoE's experts. Use --format safetensors.")

    own_names = {}
    parameters = {}
    for name in checkpoint.state_dict_names():
        neutral_name = trainer_settings.neutral_name(model, name) or name
        own_names[neutral_name] = name
        parameters[neutral_name] = checkpoint.parameters[checkpoint.aliases.get(name, name)]
    parameters = _with_halves_fused(parameters, model.naming.layers)
    shapes = {name: parameter.placement.parts for name, parameter in parameters.items()}
    architecture = trainer_settings.to_architecture(model, shapes)

    for neutral_name, name in own_names.items():
        if neutral_name.endswith(f".rotary_emb.{rotary.BUFFER}"):
            frequencies = parameters.pop(neutral_name)
            hf_slots.check_frequencies(name, frequencies.whole(frequencies.best), architecture)
    expected = roles.shapes(role_names.MEGATRON.roles, architecture)  # GPT-NeoX has no role besides these
    trainer_settings.refuse_misfits(parameters, own_names, expected)
    owners = {}
    for name in parameters:
        own_name = own_names.get(name) or own_names[roles.part_name(name, roles.GATE)]
        owners[name] = checkpoint.aliases.get(own_name, own_name)
    return replace(
        checkpoint.without_native().noting(*_epsilon_notes(model, architecture)),
        parameters=parameters,
        aliases={},
        outline=Outline(),
        groups=trainer_settings.groups_by_role(checkpoint.groups, owners),
        architecture=architecture,
    )
