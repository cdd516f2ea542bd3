"""Takes a model or a run from transformers' names to its roles, and back. The optimizer's state goes along."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint, ModelConfig, Outline, Vocabulary
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Replicated
from megatron_ext.core.tensors import Tensor, Value, Zeros, shard
from megatron_ext.models import compiled, hf_config, hf_disk_names, hf_slots, hf_table, hf_versions, roles
from megatron_ext.models.hf_config import Config
from megatron_ext.transforms import rename, vocabulary


def _on_disk(tensors: Mapping[str, Tensor], config: Config) -> Mapping[str, Tensor]:
    """With each expert under a name of its own, as a family lists them."""
    if not hf_config.family_of(config).has_experts:
        return tensors
    parts = hf_table.parts(config, tensors)
    return hf_disk_names.on_disk(hf_disk_names.renamed(tensors, parts), config, parts)


def _state_or_zeros(parameter: Parameter, state: str, is_moment: bool) -> Tensor:
    """A frozen parameter has no states but its weight."""
    if state not in parameter.states and is_moment:
        return Zeros(parameter.whole(WEIGHT).shape, parameter.dtype())
    name = state if state in parameter.states else WEIGHT
    value = parameter.value(name)
    return value[WHOLE] if WHOLE in value else parameter.whole(name)


def _origins(checkpoint: Checkpoint, config: Config) -> dict[str, str]:
    """For each name on disk, the parameter that it is or that it is cut from."""
    origins = {}
    for name, parameter in checkpoint.parameters.items():
        origins.update(dict.fromkeys(_on_disk({name: parameter.whole(WEIGHT)}, config), name))
    return origins


def _regrouped(groups: list[list[Group]], origin_of: Mapping[str, str]) -> list[list[Group]]:
    """With each new name in the group of the parameter that it comes from."""
    regrouped = []
    for group in groups[0] if groups else ():
        members = set(group.names)
        regrouped.append(replace(group, names=tuple(name for name, old in origin_of.items() if old in members)))
    return [regrouped] if regrouped else []


def _origin_of_each_role(checkpoint: Checkpoint, slots: list[hf_slots.Slot], config: Config) -> dict[str, str]:
    """One of the parameters that each is fused from. Refuses parts that the optimizer treats differently."""
    settings = checkpoint.settings_by_name()
    origins = _origins(checkpoint, config)
    prefix = hf_config.family_of(config).prefix
    origin_of: dict[str, str] = {}
    for slot in slots:
        origin = origins.get(slot.name) or origins.get(slot.name.removeprefix(prefix))
        if origin is None:  # a tied embedding that goes by the head's name
            origin = next(name for name in checkpoint.parameters if not name.startswith(prefix))
        first = origin_of.setdefault(slot.neutral_name, origin)
        one, other = checkpoint.parameters[first], checkpoint.parameters[origin]
        if (one.kind, one.scalars, settings.get(first)) != (other.kind, other.scalars, settings.get(origin)):
            raise CheckpointError(
                f"{first} and {origin} are trained differently, and Megatron has one parameter for both. "
                "Export the model, and import it."
            )
    return origin_of


def _without_wrapper(checkpoint: Checkpoint, embedding: str) -> Checkpoint:
    """Without what a module around the model, such as Lightning's, has put before all of its names."""
    names = [*checkpoint.parameters, *checkpoint.aliases]
    prefix = next((name.removesuffix(embedding) for name in names if name.endswith(f".{embedding}")), "")
    if not prefix or not all(name.startswith(prefix) for name in names):
        return checkpoint
    return rename.renamed(checkpoint.without_native(), lambda name: name.removeprefix(prefix))


def by_role(checkpoint: Checkpoint) -> Checkpoint:
    """Names the tensors as the family in the config says, with fused ones in their parts."""
    if checkpoint.config is None:
        raise CheckpointError("There is no config.json that says which model this is. Give it with --config.")
    if checkpoint.missing or checkpoint.excluded is not None:
        raise CheckpointError(
            f"The save lacks frozen weights ({some(checkpoint.missing)}). Export the model with --base, and import it."
        )
    config = checkpoint.config.settings
    family = hf_config.family_of(config)
    architecture = hf_config.to_architecture(config, family)
    checkpoint = checkpoint.also_reading(*checkpoint.config.files)
    if compiled.wrappers_in(checkpoint.parameters):
        checkpoint = rename.renamed(checkpoint, compiled.plain)
    checkpoint = _without_wrapper(checkpoint, f"{family.prefix}{family.embedding}.weight")

    states = dict.fromkeys(state for parameter in checkpoint.parameters.values() for state in parameter.states)
    moments = {moment for parameter in checkpoint.parameters.values() for moment in parameter.moments}
    values: dict[str, dict[str, Value]] = {}
    for state in states:
        tensors = {}
        for name, parameter in checkpoint.parameters.items():
            if state == WEIGHT or not hf_slots.is_derived(name, family):
                tensors[name] = _state_or_zeros(parameter, state, state in moments)
        values[state] = hf_slots.read(_on_disk(tensors, config), architecture, family)

    origin_of = _origin_of_each_role(checkpoint, list(hf_slots.slots(architecture, family)), config)
    parameters = {}
    for role, origin_name in origin_of.items():
        origin = checkpoint.parameters[origin_name]
        fused = Parameter.of_parts(values[WEIGHT][role])
        fused = fused.with_values({state: values[state][role] for state in origin.states})
        parameters[role] = replace(fused, kind=origin.kind, scalars=origin.scalars)
    return replace(
        checkpoint,
        parameters=parameters,
        aliases={},
        outline=Outline(),
        groups=_regrouped(checkpoint.groups, origin_of),
        architecture=architecture,
        vocabulary=Vocabulary(architecture.vocabulary),
        trainer_settings={**hf_config.dropout(config, family), **checkpoint.trainer_settings},
    )


def from_roles(checkpoint: Checkpoint) -> Checkpoint:
    """A run that is named by its roles, as the state_dict of the first family that can express it has them.

    The vocabulary keeps its padding rows, which take part in the loss.
    """
    assert checkpoint.architecture
    architecture = replace(checkpoint.architecture, vocabulary=vocabulary.padded_size(checkpoint) or 0)
    family = hf_config.family_for(architecture, checkpoint.parameters)
    config = hf_versions.for_both_versions(hf_config.from_architecture(architecture, family))

    states: dict[str, dict[str, Tensor]] = {}
    role_on_disk = {slot.name: slot.neutral_name for slot in hf_slots.slots(architecture, family)}
    for state in dict.fromkeys(state for parameter in checkpoint.parameters.values() for state in parameter.states):
        values = {name: parameter.value(state) for name, parameter in checkpoint.parameters.items()}
        entries = hf_slots.entries(values, architecture, family)
        tensors = {name: shard(entry.value, entry.placement) for name, entry in entries.items()}
        states[state] = hf_disk_names.in_memory(tensors, config) if family.has_experts else tensors

    parameters = {}
    origin_of = {}
    for name, weight in states[WEIGHT].items():
        origin_of[name] = role_on_disk[next(iter(_on_disk({name: weight}, config)))]
        origin = replace(checkpoint.parameters[origin_of[name]], placement=Replicated(weight.shape))
        parameters[name] = origin.with_values({state: {WHOLE: states[state][name]} for state in origin.states})

    aliases = {}
    if architecture.tied:
        embedding = next(name for name, role in origin_of.items() if role == roles.EMBEDDING.weight_name())
        aliases[f"{family.heads[0]}.weight"] = embedding
    return replace(
        checkpoint,
        parameters=parameters,
        aliases=aliases,
        outline=Outline(order=(*parameters, *aliases)),
        groups=_regrouped(checkpoint.groups, origin_of),
        architecture=None,
        trainer=None,
        config=ModelConfig((), lambda: config),
    )
