"""Gives a transformers model the names that the other checkpoint has for its tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Sliced
from megatron_ext.core.tensors import Zeros
from megatron_ext.formats import registry
from megatron_ext.formats.comparable import Comparable
from megatron_ext.models import compiled, hf_config, hf_disk_names, hf_slots
from megatron_ext.models.registry import FAMILIES
from megatron_ext.models.roles import part_name
from megatron_ext.transforms import rename

_EMBEDDING = r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings)\.weight"


def transformers_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The config.json of a transformers model. Empty for anything else."""
    if checkpoint.is_run or checkpoint.config is None:
        return {}
    return checkpoint.config.settings


def _counterpart(name: str, parameter: Parameter, trained: Parameter) -> Parameter:
    """The transformers model's `parameter`, to be held against the one that was `trained` under `name`."""
    if parameter.value(WEIGHT).keys() != trained.placement.parts.keys():
        reason = getattr(trained.placement, "reason", "it is fused in another way")
        raise CheckpointError(f"{name} cannot be compared with a transformers model, since {reason}.")
    if isinstance(parameter.placement, Sliced) and isinstance(trained.placement, Sliced):
        # So that a vocabulary is known for one on both sides.
        return replace(parameter, placement=replace(parameter.placement, role=trained.placement.role))
    return parameter


def _zeros_like(trained: Parameter) -> Parameter:
    zeros = {part: Zeros(shape, trained.dtype()) for part, shape in trained.placement.parts.items()}
    return Parameter.of_parts(zeros)


def _follows_from(architecture: Architecture, name: str, frequencies: Parameter) -> bool:
    try:
        hf_slots.check_frequencies(name, frequencies.whole(WEIGHT), architecture)
    except CheckpointError:
        return False
    return True


def _with_parts_apart(parameters: Mapping[str, Parameter], trainers_roles: Collection[str]) -> dict[str, Parameter]:
    """With a parameter for each part of those fused ones that the trainer keeps in separate modules."""
    apart = {}
    for name, parameter in parameters.items():
        parts = {part_name(name, part): tensor for part, tensor in parameter.value(WEIGHT).items()}
        if all(role in trainers_roles for role in parts):
            apart.update({role: Parameter.of_parts({WHOLE: tensor}) for role, tensor in parts.items()})
        else:
            apart[name] = parameter
    return apart


def _as_trainer_has_it(model: Checkpoint, trained: Checkpoint, roles: Mapping[str, str]) -> Checkpoint:
    """A transformers model under the names of a Megatron or GPT-NeoX checkpoint, with its fused tensors in parts.

    What finds no counterpart here is reported later, as being on one side only.
    """
    model = registry.named(registry.HUGGING_FACE).by_role(model)
    assert model.architecture
    unclaimed = _with_parts_apart(model.parameters, set(roles.values()))
    parameters = {}
    for name, parameter in trained.parameters.items():
        role = roles.get(name, name)
        if role in unclaimed:
            parameters[name] = _counterpart(name, unclaimed.pop(role), parameter)
        elif role.endswith(".bias"):  # import adds these where the trainer needs all biases or none
            parameters[name] = _zeros_like(parameter)
        elif role.endswith(".rotary_emb.inv_freq") and _follows_from(model.architecture, name, parameter):
            parameters[name] = parameter
    return replace(model, parameters=parameters | unclaimed)


def _with_tied_head(model: Checkpoint, other: Checkpoint) -> Checkpoint:
    """transformers leaves a tied head out of its files. It is put back if the `other` side has it."""
    config = transformers_config(model)
    embeddings = [name for name in model.parameters if re.fullmatch(_EMBEDDING, name)]
    if len(embeddings) != 1 or not hf_config.is_tied(config):
        return model
    family = FAMILIES.get(str(config.get("model_type")))
    head_module = family.heads[0] if family else "lm_head"
    head = f"{head_module}.weight"
    if head in other.parameters and head not in model.parameters:
        return replace(model, aliases={head: embeddings[0]})
    return model


def _wrapper_prefix(model: Checkpoint, trained: Checkpoint) -> str:
    """What a wrapper such as Lightning put before all of the model's names in the checkpoint. Empty if nothing."""
    trained_names = {*trained.parameters, *trained.aliases}
    first_name = next(iter(model.parameters))
    candidates = [name.removesuffix(first_name) for name in trained_names if name.endswith(f".{first_name}")]
    for prefix in sorted(candidates):
        if all(prefix + name in trained_names for name in model.parameters):
            return prefix
    return ""


def _as_in_memory(model: Checkpoint, trained: Checkpoint) -> Checkpoint:
    """With the names and the fused experts that transformers 5 gives it on loading, if the run has those."""
    if trained.trainer or model.parameters.keys() <= {*trained.parameters, *trained.aliases}:
        return model
    tensors = {name: parameter.value(WEIGHT)[WHOLE] for name, parameter in model.parameters.items()}
    in_memory = hf_disk_names.in_memory(tensors, transformers_config(model))
    if in_memory.keys() == tensors.keys() or not in_memory.keys() <= {*trained.parameters, *trained.aliases}:
        return model
    return replace(model, parameters={name: Parameter.of_parts({WHOLE: tensor}) for name, tensor in in_memory.items()})


def _aligned_model(model: Checkpoint, other: Comparable) -> Checkpoint:
    trained = other.checkpoint
    if not trained.is_run:
        return _with_tied_head(model, trained)
    model = _as_in_memory(model, trained)
    shares_names = not model.parameters.keys().isdisjoint([*trained.parameters, *trained.aliases])
    if shares_names:
        return model
    if other.roles is not None and transformers_config(model).get("model_type") in FAMILIES:
        return _as_trainer_has_it(model, trained, other.roles)
    if prefix := _wrapper_prefix(model, trained):
        return rename.renamed(model, lambda name: prefix + name)
    return model


def _aligned_with_compiled(model: Checkpoint, other: Comparable) -> Checkpoint:
    """The same for a run whose names show that some of its modules were compiled."""
    trained = other.checkpoint
    as_compiled = {compiled.plain(name): name for name in (*trained.parameters, *trained.aliases)}
    uncompiled = replace(other, checkpoint=rename.renamed(trained, compiled.plain))
    return rename.renamed(_aligned_model(model, uncompiled), lambda name: as_compiled.get(name, name))


def aligned(side: Comparable, other: Comparable) -> Comparable:
    """Gives a transformers model the names that `other` has for its tensors. Anything else stays as it is."""
    has_other_wrappers = bool(compiled.wrappers_in(side.checkpoint.parameters)) and not compiled.wrappers_in(
        other.checkpoint.parameters
    )
    if has_other_wrappers and other.checkpoint.is_run and side.checkpoint.format != other.checkpoint.format:
        return replace(side, checkpoint=rename.renamed(side.checkpoint, compiled.plain))  # as convert leaves them out
    if not transformers_config(side.checkpoint):
        return side
    with well_formed(side.checkpoint.location.folder):
        if compiled.wrappers_in(other.checkpoint.parameters):
            return replace(side, checkpoint=_aligned_with_compiled(side.checkpoint, other))
        return replace(side, checkpoint=_aligned_model(side.checkpoint, other))
