"""A model or another trainer's run, as the checkpoint that Megatron-Core would have of it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint, Topology
from megatron_ext.core.dtypes import FLOAT16, DType
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, LossScale, OptimizerState
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, cast_value
from megatron_ext.formats.megatron_core import layout, model, placements
from megatron_ext.formats.megatron_core.layout import CoreCheckpoint, CoreLayout
from megatron_ext.models import rotary
from megatron_ext.options import ConvertOptions
from megatron_ext.trainers.megatron import arguments, choice, core_names, run
from megatron_ext.trainers.megatron.arguments import Arguments
from megatron_ext.trainers.megatron.model import MEGATRON_CORE, TRAINERS
from megatron_ext.transforms import group_settings

_TOKENIZERS_WITH_VOCAB_FILE = ("GPT2BPETokenizer", "BertWordPieceLowerCase", "BertWordPieceCase")  # in all trainers


class Adopted(NamedTuple):
    """The checkpoint, and the flags with which a job builds its model and its optimizer."""

    checkpoint: CoreCheckpoint
    flags: list[str]


def _scaling_losses(architecture: Architecture) -> list[Loss]:
    scaling = architecture.rotary_scaling
    if scaling is None:
        return []
    in_job = replace(architecture, rotary_scaling=model.built_in_scaling(scaling.factor))
    if np.array_equal(rotary.frequencies(architecture), rotary.frequencies(in_job)):
        return []
    return [Loss(LossName.ROTARY_SCALING, Note.of("rotary-scaling-is-built-in", **scaling._asdict()))]


def _tokenizer_type(source: Checkpoint) -> str | None:
    """A job with a --vocab-file compares it with its own. And --use-checkpoint-args takes any but None."""
    assert source.architecture
    is_like_gpt2 = source.architecture.positions == "learned"
    stated = source.trainer_settings.get("tokenizer_type", _TOKENIZERS_WITH_VOCAB_FILE[0] if is_like_gpt2 else None)
    return str(stated) if stated in _TOKENIZERS_WITH_VOCAB_FILE else None


def scale_arguments(scale: LossScale) -> dict[str, object]:
    """The loader restores a dynamic scale's value alone, and takes any scale for a dynamic one."""
    return {"loss_scale_window": scale.history.get("scale_window")} if scale.dynamic else {"loss_scale": scale.value}


def _notes(source: Checkpoint, adam: run.Adam | None) -> list[Note]:
    """Where the job's defaults take the place of what the source does not tell."""
    assert source.architecture
    notes = []
    if adam and "clip_grad" not in source.trainer_settings:
        notes.append(Note.of("megatron-clips-gradients"))
    if source.architecture.experts:
        notes.append(Note.of("experts-are-not-balanced"))
    return notes


def _arguments(source: Checkpoint, adam: run.Adam | None) -> Arguments:
    assert source.architecture
    args = arguments.for_model(source.architecture, MEGATRON_CORE)
    args.saved |= source.trainer_settings
    args.saved["tokenizer_type"] = _tokenizer_type(source)
    args.saved.pop(run.RAMP, None)
    run.add_flags(args, source.trainer_settings)
    args.add_all({"global_batch_size": source.progress.global_batch, "micro_batch_size": source.progress.micro_batch})
    args.saved["padded_vocab_size"] = source.architecture.vocabulary
    if source.architecture.rotary_scaling:
        args.saved[layout.TRUE_ROTARY_SCALING] = tuple(source.architecture.rotary_scaling)
    if adam:
        args.add_all(adam.arguments())
        args.add_switch("use_distributed_optimizer", True)
        args.flags.append(f"--{'use-checkpoint' if adam.keeps_schedule else 'override'}-opt-param-scheduler")
    return args


def _parameters(source: Checkpoint, args: Arguments, dtype: DType, adam: run.Adam | None) -> dict[str, Parameter]:
    assert source.architecture
    parameters = {}
    for role, parameter in source.parameters.items():
        name = core_names.own_name(role, has_experts=source.architecture.experts > 0)
        assert name
        if adam:
            parameters[name] = run.trained(name, parameter, dtype, adam.step)
        else:
            value = parameter.value(WEIGHT if parameter.dtype() == dtype else parameter.best)
            parameters[name] = Parameter(Kind.FROZEN, parameter.placement, {}).with_values(
                {WEIGHT: cast_value(value, dtype, name)}
            )

    shapes = {name: parameter.placement.shard_shape(0, 1) for name, parameter in parameters.items()}
    heads = placements.Heads.of(args.saved)
    return {
        name: replace(each, placement=placements.placement(name, shapes, heads)) for name, each in parameters.items()
    }


def _groups(parameters: dict[str, Parameter], adam: run.Adam) -> list[Group]:
    """With every key by which some release picks a group."""
    groups = []
    for is_decayed in (True, False):
        settings = adam.settings(is_decayed) | {key: adam.schedule[key] for key in ("max_lr", "min_lr")}
        settings |= {"wd_mult": float(is_decayed), "lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True}
        names = [name for name, parameter in parameters.items() if run.is_decayed(parameter) == is_decayed]
        groups.append(Group(settings, tuple(names)))
    return groups


def adopted(source: Checkpoint, options: ConvertOptions) -> Adopted:
    """Of a portable checkpoint whose parameters are named by their roles."""
    source = choice.for_trainer(source, MEGATRON_CORE, adds_biases=options.get("add_zero_biases", False))
    assert source.architecture
    source = source.losing(*_scaling_losses(source.architecture))
    source, adam = run.fitted(group_settings.with_given(source, options.get("group_settings")))
    dtype = choice.training_dtype(source, options.get("dtype"))
    args = _arguments(source, adam)
    parameters = _parameters(source, args, dtype, adam)

    optimizer = None
    if adam and source.optimizer:
        optimizer = OptimizerState(source.optimizer.loss_scale if dtype == FLOAT16 else None)
        if optimizer.loss_scale:
            args.add_all(scale_arguments(optimizer.loss_scale))
    config_files = source.config.files if source.config else ()
    checkpoint = replace(
        source.also_reading(*config_files).noting(*_notes(source, adam)),
        native=CoreLayout(args.saved, is_release=adam is None),
        topology=Topology(source.topology.tp, source.topology.pp, source.topology.dp),
        trainer=TRAINERS[MEGATRON_CORE],
        wrapper=None,
        parameters=parameters,
        groups=[_groups(parameters, adam)] if adam else [],
        optimizer=optimizer,
        progress=replace(source.progress, scheduler=adam.schedule if adam else None),
        side_files={path.name: path for path in config_files},
    )
    return Adopted(checkpoint, args.flags)
