"""Reads a universal checkpoint, ours or that of DeepSpeed's converter."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, OptimizerState
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.tensors import Tensor
from megatron_ext.formats.deepspeed import native_read, placing
from megatron_ext.formats.deepspeed import ranks as rank_files
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.layout import UNIVERSAL, DeepSpeedCheckpoint, Form, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.ranks import Ranks, load_dict
from megatron_ext.formats.deepspeed.universal import read_groups, wrapper_files
from megatron_ext.formats.deepspeed.universal.contents import Contents, read_contents
from megatron_ext.formats.deepspeed.universal.optimizer_groups import AMSGRAD_STATE, STAGE_SETTINGS
from megatron_ext.formats.deepspeed.universal.read_tensors import TensorFolders
from megatron_ext.formats.deepspeed.zero import config, saved_optimizer
from megatron_ext.formats.protocol import Hints


def read(location: Location, listing: Listing, hints: Hints) -> DeepSpeedCheckpoint:
    """Reads the index of the universal folder that `listing` lists."""
    optimizer_path = listing.folder / "zero" / "optimizer_state.pt"
    optimizer_file = load_dict(optimizer_path, hints)
    ranks = rank_files.read(listing, hints)
    contents = read_contents(listing, ranks, optimizer_file, hints)
    model_weights = contents.weights

    placer = placing.Placer(ranks, model_weights.model, hints.custom, _shard_shapes(contents))
    tensor_folders = TensorFolders(listing, contents, placer, hints.check_crc)
    parameters = _parameters(contents, tensor_folders, placer)
    if ranks.stage3:
        _hand_out_stage3_step(parameters, optimizer_file)
    _refuse_missing_steps(parameters, listing)

    groups, losses = read_groups.read(optimizer_file, ranks, parameters, is_megatron=model_weights.model is not None)
    if _restart_amsgrad_maxima(parameters, groups):
        losses.append(Loss(LossName.OPTIMIZER_STATE, Note.of("universal-amsgrad-maximum-dropped")))

    optimizer = None
    zero = ZeroLayout()
    if contents.form:
        deepspeeds_keys = {key: value for key, value in optimizer_file.items() if key != STAGE_SETTINGS}
        saved = saved_optimizer.optimizer_without_buffers(contents.form, deepspeeds_keys, [])
        optimizer = OptimizerState(saved.scale, losses=tuple(losses))
        zero = _zero_layout(contents.form, saved.extras, ranks)

    checkpoint = Checkpoint(
        format=UNIVERSAL,
        native=_save_layout(contents, ranks, groups, zero),
        location=wrapper_files.with_copy_as_save_directory(location),
        files=tuple(dict.fromkeys([*listing.paths, optimizer_path, *tensor_folders.files_read])),
        topology=replace(ranks.topology, ep=contents.ep),
        parameters=parameters,
        aliases=model_weights.aliases,
        placeholders={name: dtype for name, dtype in model_weights.placeholders.items() if name not in parameters},
        excluded=model_weights.excluded,
        groups=groups,
        optimizer=optimizer,
    )
    return checkpoint.noting(*ranks.notes)


def _shard_shapes(contents: Contents) -> dict[str, list[Shape]]:
    shapes = {}
    for name, shards in contents.weights.shards.items():
        shapes[name] = [shard.shape for shard in shards]
    for name, entry in contents.tensors.items():
        shapes[name] = entry.shard_shapes
    return shapes


def _parameters(contents: Contents, tensor_folders: TensorFolders, placer: placing.Placer) -> dict[str, Parameter]:
    """In the model's order: from their folders or, failing that, from the model files."""
    parameters = {}
    for name in dict.fromkeys([*contents.weights.order, *contents.tensors]):
        if name in contents.tensors:
            parameters[name] = tensor_folders.parameter(name)
        elif name in contents.weights.shards:
            parameters[name] = _untrained_parameter(name, contents.weights.shards[name], placer)
    return parameters


def _untrained_parameter(name: str, shards: list[Tensor], placer: placing.Placer) -> Parameter:
    placement = placer.place(name)
    kind = placer.untrained_kind(name, shards[0].dtype)
    weight = Replicas([placing.replicas(placement, shards)])
    return Parameter(kind, placement, {WEIGHT: weight})


def _hand_out_stage3_step(parameters: dict[str, Parameter], optimizer_file: dict[str, Any]) -> None:
    """Stage 3 keeps one count for all trained parameters, in the state of its first sub-group."""
    first_sub_group = optimizer_file[saved_optimizer.INNER]["state"].get(0, {})
    step = saved_optimizer.scalar(first_sub_group.get("step"))
    if step is None or step.value is None:
        return
    for name, parameter in parameters.items():
        if parameter.kind == Kind.TRAINABLE:
            parameters[name] = replace(parameter, scalars={"step": step})


def _refuse_missing_steps(parameters: dict[str, Parameter], listing: Listing) -> None:
    """If any parameter has a step count, all with moments must have one."""
    if not any(parameter.scalars for parameter in parameters.values()):
        return
    uncounted = [name for name, parameter in parameters.items() if parameter.moments and not parameter.scalars]
    listing.refuse_missing([f"zero/{name}/step.pt" for name in uncounted])


def _restart_amsgrad_maxima(parameters: dict[str, Parameter], groups: list[list[Group]]) -> bool:
    """Replaces AMSGrad's running maximum, which DeepSpeed's converter drops, and tells whether any was missing.

    The second moment is its nearest lower bound.
    """
    any_restarted = False
    for group in chain.from_iterable(groups):
        settings = group.settings or {}
        if settings.get("amsgrad") is not True:
            continue
        for name in group.names:
            states = parameters[name].states
            if "exp_avg_sq" in states and AMSGRAD_STATE not in states:
                parameters[name] = replace(parameters[name], states={**states, AMSGRAD_STATE: states["exp_avg_sq"]})
                any_restarted = True
    return any_restarted


def _zero_layout(form: Form, extras: dict[str, Any], ranks: Ranks) -> ZeroLayout:
    zero_config = config.zero_section(ranks)
    return ZeroLayout(
        form,
        extras,
        round_robin=zero_config.get("round_robin_gradients") is True,
        aligned=zero_config.get("parameter_alignment") is True,
        sub_group_size=config.sub_group_size(ranks, []),
    )


def _save_layout(contents: Contents, ranks: Ranks, groups: list[list[Group]], zero: ZeroLayout) -> SaveLayout:
    trained_by_stage = []
    for stage_groups in groups:
        trained_by_stage.append(list(chain.from_iterable(group.names for group in stage_groups)))
    return SaveLayout(
        release=ranks.release,
        modules=contents.weights.modules,
        args=ranks.args,
        model=contents.weights.model,
        stages=native_read.names_by_stage(contents.weights, ranks, trained_by_stage),
        zero_stage=contents.zero_stage,
        ranks=ranks.without_layout(),
        zero=zero,
    )
