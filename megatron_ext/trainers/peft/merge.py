"""Turns a PEFT job's model into the plain one that computes the same, with its LoRA added to the weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from megatron_ext.core.checkpoint import Checkpoint, Outline
from megatron_ext.core.dtypes import FLOAT32, Array
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Box
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.low_rank import Updated
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Tensor, WeightedSum, cast
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.scan import Scan
from megatron_ext.models.module_state import is_module_state
from megatron_ext.trainers.peft import names, tokens, updates
from megatron_ext.trainers.peft.config import AdapterConfig
from megatron_ext.trainers.peft.updates import Update

# Every key of LoraConfig that leaves the update as we compute it, whatever its value.
_HARMLESS_KEYS = frozenset(
    """
    alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config
    lora_alpha lora_bias lora_dropout lora_ga_config megatron_core modules_to_save modules_to_tie peft_type peft_version
    qalora_group_size r rank_pattern revision runtime_config target_modules target_modules_to_tie target_parameters
    task_type trainable_token_indices use_dora use_rslora velora_config
    """.split()  # noqa: SIM905
)
# With these, the model computes something else than its weights plus a product.
_OTHER_METHODS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "use_bdlora",
    "use_qalora",
)
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def ready_for_base(checkpoint: Checkpoint, config: AdapterConfig, has_base: bool) -> Checkpoint:
    """Refuses what cannot be merged. Quantised weights count as never saved, so that the base's take their place."""
    switched_on = [key for key, value in config.settings.items() if value and key not in _HARMLESS_KEYS]
    if other_methods := [key for key in switched_on if key in _OTHER_METHODS]:
        raise CheckpointError(
            f"{config.path} sets {some(other_methods)}, which cannot be merged here. Use --format peft."
        )
    if switched_on:
        checkpoint = checkpoint.losing(
            Loss(LossName.UNKNOWN_LAYOUT, Note.of("unknown-lora-settings", keys=switched_on))
        )

    quantised = [name for name in checkpoint.parameters if _is_quantised(name, checkpoint)]
    if quantised:
        parameters = {name: parameter for name, parameter in checkpoint.parameters.items() if name not in quantised}
        weights = [name for name in quantised if not is_module_state(name)]
        checkpoint = replace(checkpoint, parameters=parameters, excluded=(*(checkpoint.excluded or ()), *weights))
        checkpoint = checkpoint.noting(Note.of("merged-into-unquantised"))

    start = str(config.settings.get("init_lora_weights")).lower()
    lacks_adapted_weights = any(".base_layer." in name and not name.endswith("*") for name in checkpoint.missing)
    if start.startswith(_STARTS_THAT_CHANGE_THE_BASE) and lacks_adapted_weights:
        raise CheckpointError(
            f"init_lora_weights='{start}' changed the frozen weights as the run began, and they were not saved. Use "
            "--format peft. If --base is the changed model, give an --adapter-config with init_lora_weights true."
        )
    recorded_base = config.settings.get("base_model_name_or_path")
    if lacks_adapted_weights and recorded_base and not has_base:
        raise CheckpointError(
            "The frozen weights were never saved. Give the model that training started from with --base: "
            f"the adapter's config names {recorded_base}."
        )
    return checkpoint


def _is_quantised(name: str, checkpoint: Checkpoint) -> bool:
    """Whether it is a weight that bitsandbytes has packed, or says how to unpack one."""
    if checkpoint.parameters[name].packed:
        return "_extra_state" not in name
    return name.endswith(".weight") and f"{name.removesuffix('weight')}SCB" in checkpoint.parameters


@dataclass
class _Sorted:
    """A job's tensors, by what becomes of them."""

    owners: dict[str, str] = field(default_factory=dict)  # each name in the plain model, and the job's for its values
    parts: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # the adapter's, by module
    other_adapters: set[str] = field(default_factory=set)


def _sort(checkpoint: Checkpoint, adapter: str) -> _Sorted:
    tensors = _Sorted()
    trained_copies = {}
    for name in checkpoint.state_dict_names():
        owner = checkpoint.aliases.get(name, name)
        addition = names.added(name)
        if addition is None:
            plain_name = names.in_plain_model(name)
            if tensors.owners.setdefault(plain_name, owner) != owner:
                raise CheckpointError(
                    f"{tensors.owners[plain_name]} and {name} would both be named {plain_name}. "
                    "Leave the module that lies outside the PEFT model out with --drop."
                )
        elif addition.adapter != adapter:
            tensors.other_adapters.add(addition.adapter)
        elif addition.part == names.SAVED_MODULE:
            trained_copies[names.in_plain_model(addition.name_in_file)] = owner
        elif addition.part == names.TOKENS:  # see _with_whole_token_weights
            trained_copies[f"{names.in_plain_model(addition.module)}.weight"] = owner
        else:
            parameter = checkpoint.parameters[owner]
            parts = tensors.parts.setdefault(addition.module, {})
            parts[addition.part + addition.rest] = parameter.whole(parameter.best)
    tensors.owners.update(trained_copies)
    return tensors


def _with_whole_token_weights(checkpoint: Checkpoint, config: AdapterConfig) -> Checkpoint:
    """With each tensor of trained tokens filled up to the whole weight. It is then like a module that was saved."""
    owners = {}
    modules_by_delta: dict[str, list[str]] = {}
    for name in checkpoint.state_dict_names():
        owner = checkpoint.aliases.get(name, name)
        addition = names.added(name)
        if addition is None:
            owners[names.in_plain_model(name)] = owner
        elif (addition.part, addition.adapter) == (names.TOKENS, config.name):
            modules_by_delta.setdefault(owner, []).append(names.in_plain_model(addition.module))

    parameters = dict(checkpoint.parameters)
    for delta_name, modules in modules_by_delta.items():
        name = updates.weight_of(modules[0], owners)
        weight, delta = parameters[owners[name]], parameters[delta_name]
        indices = tokens.indices_for(modules, config)
        whole = tokens.with_trained_rows(name, weight.whole(weight.best), delta.whole(delta.best), indices)
        parameters[delta_name] = _trained(whole)
    return replace(checkpoint, parameters=parameters)


def merged(checkpoint: Checkpoint, config: AdapterConfig) -> Checkpoint:
    """The plain model, under its own names. The checkpoint must have all its frozen weights."""
    checkpoint = _with_whole_token_weights(checkpoint, config)
    tensors = _sort(checkpoint, config.name)
    originals = {name: checkpoint.parameters[owner] for name, owner in tensors.owners.items()}
    weights = {name: parameter.whole(parameter.best) for name, parameter in originals.items()}
    updates_by_name = updates.by_weight(tensors.parts, weights, config)
    if quantised := [name for name in updates_by_name if not _is_plain(originals[name])]:
        raise CheckpointError(f"{some(quantised, 3)} is quantised. Give --base the unquantised model.")
    new_values = _updated_weights(updates_by_name, weights) | _updated_biases(updates_by_name, weights)

    parameters = {}
    aliases = {}
    first_name_by_owner: dict[str, str] = {}
    for name, owner in tensors.owners.items():
        if name in new_values:
            parameters[name] = _trained(new_values[name])
        elif owner in first_name_by_owner:
            aliases[name] = first_name_by_owner[owner]
        else:
            first_name_by_owner[owner] = name
            parameters[name] = originals[name]
    for name in _left_alone_by_a_tie(checkpoint, first_name_by_owner, aliases):
        parameters[name] = replace(parameters[name], kind=Kind.TRAINABLE)

    modules = [names.in_plain_model(module) for module in checkpoint.outline.modules if ".lora_" not in module]
    outline = Outline(
        order=tuple(tensors.owners), modules=tuple(dict.fromkeys(modules)), objects=checkpoint.outline.objects
    )
    plain = replace(checkpoint.without_native(), parameters=parameters, aliases=aliases, outline=outline, groups=[])
    plain = replace(
        plain,
        placeholders={names.in_plain_model(name): dtype for name, dtype in checkpoint.placeholders.items()},
        excluded=checkpoint.excluded and tuple(map(names.in_plain_model, checkpoint.excluded)),
    )
    if tensors.other_adapters:
        return plain.noting(Note.of("other-adapters-left-out", adapters=sorted(tensors.other_adapters)))
    return plain


def _is_plain(weight: Parameter) -> bool:
    """8-bit floats mean nothing without their scales."""
    return weight.holds_numbers and weight.dtype().itemsize > 1


def _left_alone_by_a_tie(
    checkpoint: Checkpoint, first_name_by_owner: Mapping[str, str], aliases: Mapping[str, str]
) -> list[str]:
    """The weights that were tied to one which the adapter has changed. They now count as trained apart from it."""
    formerly_tied = {first_name_by_owner.get(owner) for owner in checkpoint.aliases.values()}
    return [name for name in formerly_tied - set(aliases.values()) if name is not None]


def _trained(tensor: Tensor) -> Parameter:
    value = Replicas.of({WHOLE: tensor})
    return Parameter(Kind.TRAINABLE, Opaque((tensor.shape,)), {WEIGHT: value, MASTER: value})


def _updated_biases(updates_by_name: Mapping[str, Update], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    biases: dict[str, Tensor] = {}
    for name, update in updates_by_name.items():
        if update.bias is None:
            continue
        bias_name = f"{name.removesuffix('weight')}bias"
        if bias_name not in weights:
            raise CheckpointError(
                f"The adapter has a lora_bias, and the model no {bias_name} for it. Use --format peft."
            )
        biases[bias_name] = WeightedSum([(1.0, cast(weights[bias_name], FLOAT32)), (update.factors.scale, update.bias)])
    return biases


def _updated_weights(updates_by_name: Mapping[str, Update], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """DoRA needs the length of each output's weights first, which takes a pass over them."""

    def gains_of(name: str, reader: Reader) -> Array:
        update = updates_by_name[name]
        assert update.magnitudes
        magnitudes = update.magnitudes.read(reader).astype(np.float64).reshape(-1)
        lengths = _lengths(Updated(weights[name], update.factors), reader)
        if magnitudes.shape != lengths.shape:
            raise CheckpointError(f"{name} has {lengths.size} outputs, and DoRA {magnitudes.size} lengths for them.")
        with np.errstate(all="ignore"):
            gains: Array = (magnitudes / lengths).astype(FLOAT32)
        return gains

    numel_by_name = {name: weights[name].numel for name, update in updates_by_name.items() if update.magnitudes}
    scan = Scan()
    gains = dict(zip(numel_by_name, scan.each(gains_of, numel_by_name)))
    scan.check_crcs()
    return {name: Updated(weights[name], update.factors, gains.get(name)) for name, update in updates_by_name.items()}


def _lengths(weight: Updated, reader: Reader) -> Array:
    """The Euclidean norm of each output's weights. The windows, and so the order of the sums, are always the same."""
    output_dim = 1 if weight.factors.transposed else 0
    other_dims = tuple(dim for dim in range(len(weight.shape)) if dim != output_dim)
    squares = np.zeros(weight.shape[output_dim])
    for box in piecewise.windows(Box.whole(weight.shape)):
        reader.recycle()
        values = weight.read(reader, box)
        squares[box.start[output_dim] : box.stop[output_dim]] += np.square(values, dtype=np.float64).sum(other_dims)
    return np.sqrt(squares)
