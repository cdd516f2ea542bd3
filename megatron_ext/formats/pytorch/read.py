"""Makes a checkpoint of a save: gives the optimizer's entries to their parameters, and tells what is tied or frozen."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import walk
from megatron_ext.core.checkpoint import Checkpoint, Location, ModelConfig, Outline, Topology, Wrapper
from megatron_ext.core.dtypes import is_float
from megatron_ext.core.errors import DamagedError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, OptimizerState
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas, Scalar
from megatron_ext.core.placement import WHOLE, Replicated
from megatron_ext.core.tensors import Tensor
from megatron_ext.core.views import View
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.protocol import Hints
from megatron_ext.formats.pytorch import (
    entry_names,
    finding,
    layout,
    read_run,
    read_sharded,
    read_verl,
    read_whole,
    ties,
    torchtitan,
)
from megatron_ext.formats.pytorch.layout import Form, TorchCheckpoint
from megatron_ext.formats.pytorch.saved import Saved, SavedOptimizer, lazy
from megatron_ext.models import hf_config, hf_disk_names, module_order, module_state
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE, read_json
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.peft import names as peft_names

_BUFFER = re.compile(r"(.*\.)?(running_(mean|var)|\w*inv_freq|freqs_cis|(cos|sin)_cached|masked_bias)")
_PARAMETER = re.compile(r"(.*\.)?(weight|bias)")
_COUNT = "step"


def _saved(location: Location, form: Form, check_crc: bool) -> Saved:
    if location.file:
        return read_whole.read_lightning_file(location.file, check_crc)
    if form == Form.BY_RANK:
        return read_verl.read(location.folder, check_crc)
    if form == Form.SHARDED:
        saved = read_sharded.read(finding.dcp_folders(location), check_crc)
    else:
        saved = read_whole.read_folder(location.folder, form, check_crc)
    for name in (layout.LIGHTNING_STATE, layout.CLIENT_STATE):
        if folders.is_file(location.folder / name):
            saved.client_state.update(torch_read.load(location.folder / name, check_crc))
    return saved


def _config(location: Location) -> ModelConfig | None:
    for path in (location.folder / model_folder.CONFIG, location.folder / "huggingface" / model_folder.CONFIG):
        if folders.is_file(path) and not location.file:
            return ModelConfig((path,), partial(read_json, path))
    return None


def _has_names_for_disk(saved: Saved, config: Mapping[str, Any]) -> bool:
    """Whether save_pretrained wrote the weights. From transformers 5 on, it gives some other names than the job's."""
    release = re.match(r"\d{1,4}", str(config.get("transformers_version")))
    is_safetensors = saved.layout.form == Form.UNSHARDED and saved.files[0].suffix == ".safetensors"
    return is_safetensors and release is not None and int(release[0]) >= 5 and not _is_adapter_alone(saved.tensors)


def _with_adapters_named(saved: Saved, job_names: Collection[object]) -> None:
    """PEFT leaves the adapter's name out of the model's keys, and the optimizer has it."""
    names = [name for name in (*job_names, *saved.tensors) if isinstance(name, str)]
    in_job = {peft_names.name_in_file(name): name for name in names if peft_names.name_in_file(name) != name}
    tensors = {}
    for name, tensor in saved.tensors.items():
        tensors[name if name in job_names else in_job.get(name, name)] = tensor
    saved.tensors = tensors


def _may_be_parameter(name: str, saved: Saved) -> bool:
    if saved.sharded and saved.layout.form == Form.BY_RANK:
        return name in saved.sharded
    is_known_buffer = _BUFFER.fullmatch(name) or module_state.is_module_state(name)
    return is_float(saved.tensors[name].dtype) and not is_known_buffer


def _untrained_kind(name: str, saved: Saved, listed: Collection[str]) -> Kind:
    """No save says which tensors are buffers. FSDP shards only parameters, and torch's layers name theirs alike."""
    if name in listed or name in saved.sharded:
        return Kind.FROZEN
    if not _may_be_parameter(name, saved):
        return Kind.BUFFER
    return Kind.FROZEN if _PARAMETER.fullmatch(name) else Kind.UNTRAINED


def _in_module_order(saved: Saved, names: Collection[str], config: Mapping[str, Any]) -> list[str] | None:
    """The names in the order of model.parameters(), if the files or the model's family tell it."""
    if saved.is_in_order:
        return [name for name in saved.tensors if name in names]
    if torchtitan.is_llama(saved.tensors):
        return torchtitan.in_module_order(names)
    family = hf_config.known_family(config)
    return module_order.of_family(family, names) if family else None


def _with_names(
    optimizer: SavedOptimizer, saved: Saved, aliases: Mapping[str, str], config: Mapping[str, Any], hints: Hints
) -> SavedOptimizer | Note:
    """The optimizer with a name for each entry, or else why that cannot be had."""
    all_shapes = {name: tensor.shape for name, tensor in saved.tensors.items()}
    candidates = {name for name in saved.tensors if name not in aliases and _may_be_parameter(name, saved)}
    in_order = _in_module_order(saved, candidates, config)
    shapes = {name: all_shapes[name] for name in in_order or ()}

    if saved.layout.rank_files and saved.layout.rank_files.has_flat_units:
        ranks = (saved.ranks or 1) // read_verl.replicas_in(saved)
        return read_verl.by_parameter(optimizer, shapes, ranks) or Note.of("flat-units-fit-nothing")
    if hints.custom.groups:
        return entry_names.as_stated(optimizer, hints.custom.groups, all_shapes)
    if not entry_names.is_numbered(optimizer):
        return optimizer
    if recorded := entry_names.by_recorded_names(optimizer, all_shapes):
        return recorded
    if in_order is None:
        return Note.of("numbered-entries-without-order")
    return entry_names.by_position(optimizer, shapes)


def _in_jobs_order(optimizer: SavedOptimizer, saved: Saved, config: Mapping[str, Any]) -> SavedOptimizer:
    """With each group as a job without FSDP lists it, where the save has no order or that of FSDP1's units."""
    shapes = {str(name): saved.tensors[str(name)].shape for names in optimizer.members for name in names}
    has_root_first = len(optimizer.members) == 1 and entry_names.has_root_first(list(shapes), shapes)
    if optimizer.is_in_order and not has_root_first:
        return optimizer
    in_order = _in_module_order(saved, shapes, config) or module_order.of_any_family(shapes)
    if in_order is None:
        return replace(optimizer, is_in_order=False)
    position = {name: position for position, name in enumerate(in_order)}
    members = [sorted(names, key=lambda name: position[str(name)]) for names in optimizer.members]
    return replace(optimizer, members=members, is_in_order=True)


def _misshapen_states(optimizer: SavedOptimizer, saved: Saved) -> list[str]:
    """The states that are neither a number nor a float for each element, such as factored or 8-bit moments."""
    states = set()
    for name, entry in optimizer.entries.items():
        shape = saved.tensors[str(name)].shape
        for state, value in entry.items():
            if isinstance(value, Tensor):
                fits = value.shape in ((), (1,)) or (value.shape == shape and is_float(value.dtype))
            else:
                fits = value is None or isinstance(value, (int, float))
            if not fits:
                states.add(state)
    return sorted(states)


def _scalar(value: Any, reader: Reader) -> Any:
    """A number that was saved as a tensor, as a Scalar. Anything else stays as it is."""
    tensor = lazy(value)
    if isinstance(tensor, Tensor) and tensor.numel == 1:
        return Scalar(tensor.read(reader).item(), tensor.dtype, tensor.shape)
    return value


def _trained(weight: Parameter, entry: Mapping[str, Any], reader: Reader) -> Parameter:
    """The optimizer updates the model's own weight, which thus serves as the master too."""
    states = {WEIGHT: weight.states[WEIGHT], MASTER: weight.states[WEIGHT]}
    scalars = {}
    for state, value in entry.items():
        if isinstance(value, Tensor) and value.shape == weight.placement.shard_shape(0, 1) and state != _COUNT:
            states[state] = Replicas.of({WHOLE: value})
        else:
            value = _scalar(value, reader)
            scalars[state] = value if isinstance(value, Scalar) else Scalar(value)
    return replace(weight, kind=Kind.TRAINABLE, states=states, scalars=scalars)


def _with_optimizer(checkpoint: TorchCheckpoint, optimizer: SavedOptimizer) -> TorchCheckpoint:
    parameters = dict(checkpoint.parameters)
    groups = []
    # A member without state is frozen, or has had no gradient. Trainer leaves frozen ones out of its two groups.
    has_trainers_groups = checkpoint.wrapper == Wrapper.TRAINER and len(optimizer.members) == 2
    trains_all_members = has_trainers_groups or not any(optimizer.entries.values())
    with Reader() as reader:
        for settings, members in zip(optimizer.settings, optimizer.members):
            names = tuple(map(str, members))
            groups.append(Group({key: _scalar(value, reader) for key, value in settings.items()}, names))
            for name in names:
                if optimizer.entries.get(name) or trains_all_members:
                    parameters[name] = _trained(parameters[name], optimizer.entries.get(name, {}), reader)
        reader.check_touched()

    state = OptimizerState(has_masters=False)
    if not optimizer.is_in_order:
        state = replace(state, unknown_order=Loss(LossName.UNKNOWN_LAYOUT, Note.of("group-order-not-saved")))
    return replace(checkpoint, parameters=parameters, groups=[groups], optimizer=state)


def _usable_optimizer(
    saved: Saved, aliases: Mapping[str, str], config: Mapping[str, Any], hints: Hints, folder: Path
) -> SavedOptimizer | Note | None:
    """The save's one optimizer by names, or why its state cannot be carried over. None if none was saved."""
    if len(saved.optimizers) != 1:
        return Note.of("several-optimizers", count=len(saved.optimizers)) if saved.optimizers else None
    if keys := saved.optimizers[0].unowned_state():
        return Note.of("optimizer-has-unowned-state", keys=keys)
    optimizer = _with_names(saved.optimizers[0], saved, aliases, config, hints)
    if isinstance(optimizer, Note):
        return optimizer

    listed = [name for names in optimizer.members for name in names]
    if unknown := [name for name in (*listed, *optimizer.entries) if name not in saved.tensors]:
        raise DamagedError(
            f"The optimizer in {folder} has {some(dict.fromkeys(unknown))}, which the model lacks: they are from two "
            f"saves. {RESTORE}"
        )
    if states := _misshapen_states(optimizer, saved):
        return Note.of("states-of-other-shapes", states=states)
    if hints.custom.groups:
        return optimizer
    return _in_jobs_order(optimizer, saved, config)


def _outline(saved: Saved, aliases: Mapping[str, str], config: Mapping[str, Any]) -> Outline:
    """The order of the state_dict, as far as it can be known, and its entries that are no tensors."""
    names = list(dict.fromkeys([*saved.tensors, *aliases]))
    order = names if saved.is_in_order else _in_module_order(saved, names, config)
    order = order or module_order.of_any_family(names) or module_order.by_numbers(names)
    holds_tensors = {}
    for name, value in saved.objects.items():
        if value is not None:
            holds_tensors[name] = any(isinstance(inner, View) for inner, _ in walk(value))
    return Outline(order=tuple(order), objects=holds_tensors, object_values=saved.objects)


def _is_adapter_alone(names: Collection[str]) -> bool:
    """Whether the base model's weights were left out, as they are under PEFT."""
    return any(map(peft_names.added, names)) and not any(".base_layer." in name for name in names)


def read(format_name: str, location: Location, hints: Hints) -> TorchCheckpoint:
    """The checkpoint at a location that `finding.locate` gave."""
    form = finding.form_of(location.file or location.folder)
    assert form
    saved = _saved(location, form, hints.check_crc)
    model_config = _config(location)
    config = model_config.settings if model_config else {}
    if _has_names_for_disk(saved, config):
        saved.tensors = hf_disk_names.in_memory(saved.tensors, config)
    job_names: set[object] = {name for names in hints.custom.groups for name in names}
    for state_dict in saved.optimizers:
        job_names.update(state_dict.names or (), *state_dict.members)
    _with_adapters_named(saved, job_names)

    aliases = ties.by_storage(saved.tensors)
    aliases |= ties.by_config({name: saved.tensors[name] for name in saved.tensors if name not in aliases}, config)
    aliases = {name: owner for name, owner in aliases.items() if name not in job_names}
    optimizer = _usable_optimizer(saved, aliases, config, hints, location.folder)
    listed: set[str] = set()
    if isinstance(optimizer, SavedOptimizer):
        listed = {str(name) for names in optimizer.members for name in names}
        owners = {name: tensor for name, tensor in saved.tensors.items() if name not in aliases}
        aliases |= ties.by_value(owners, listed)

    outline = _outline(saved, aliases, config)
    packed = module_state.packed(saved.tensors)
    parameters = {}
    for name in outline.order:
        if name not in aliases:
            tensor = saved.tensors[name]
            copies = Replicas([[{WHOLE: copy} for copy in (tensor, *saved.replicas.get(name, ()))]])
            kind = _untrained_kind(name, saved, listed)
            parameters[name] = Parameter(kind, Replicated(tensor.shape), {WEIGHT: copies}, packed=name in packed)

    checkpoint = Checkpoint(
        format_name,
        location,
        saved.layout,
        files=tuple(saved.files),
        topology=Topology(dp=saved.ranks or 1),
        trainer=torchtitan.TRAINER if torchtitan.is_llama(saved.tensors) else None,
        wrapper=finding.wrapper_of(location),
        parameters=parameters,
        aliases=aliases,
        outline=outline,
        config=model_config,
        excluded=() if _is_adapter_alone(saved.tensors) else None,
    )
    if isinstance(optimizer, SavedOptimizer):
        checkpoint = _with_optimizer(checkpoint, optimizer)
    elif optimizer:
        checkpoint = replace(checkpoint, unusable_optimizer=Loss(LossName.OPTIMIZER_STATE, optimizer))
    return read_run.completed(checkpoint, saved, hints.check_crc)
