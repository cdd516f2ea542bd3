"""Reads what engine.save_checkpoint writes.

The model files give the topology and the weights. The optimizer's files give buffers without names, which are
then matched to the weights. Last, the shards of all ranks are joined into logical parameters.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group, OptimizerState
from megatron_ext.core.parameter import Parameter
from megatron_ext.formats.deepspeed import (
    expert_files,
    folder,
    layer_files,
    native_parameters,
    never_saved,
    node_copies,
    stage_guesses,
    swapped_files,
    weights,
)
from megatron_ext.formats.deepspeed import ranks as rank_files
from megatron_ext.formats.deepspeed.autoep import shares
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.layout import NATIVE, DeepSpeedCheckpoint, Form, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.ranks import FIRST_RANK, ModelRank, Ranks
from megatron_ext.formats.deepspeed.shards import Shapes
from megatron_ext.formats.deepspeed.weights import TIED_MODULES, Weights
from megatron_ext.formats.deepspeed.zero import config, groups, optimizer_files, whole_optimizer, zenflow
from megatron_ext.formats.deepspeed.zero.matching import all_ranks
from megatron_ext.formats.deepspeed.zero.matching.clues import Match
from megatron_ext.formats.deepspeed.zero.optimizer_files import SavedByRank
from megatron_ext.formats.protocol import Hints

_RecordedShapes = dict[ModelRank, list[Shapes]]


@dataclass(frozen=True)
class _Optimizer:
    """All that the save tells of its optimizer, apart from the tensors."""

    groups: list[list[Group]]
    ep: int
    state: OptimizerState | None = None
    layout: ZeroLayout = field(default_factory=ZeroLayout)
    notes: list[Note] = field(default_factory=list)


def read(location: Location, listing: Listing, hints: Hints) -> DeepSpeedCheckpoint:
    """The checkpoint in a tag folder. Of its tensors only samples are read."""
    _refuse_unsupported_folder(listing)
    node_losses = node_copies.check(location, listing, hints)
    ranks = rank_files.read(listing, hints)
    expert_files.refuse_unsupported(listing, ranks)
    saved, is_incomplete = optimizer_files.read(listing, ranks, hints)
    zero_stage = _zero_stage(ranks, saved)

    recorded = _recorded_shapes(ranks, saved)
    trained_shapes = _shapes_on_first_holder(recorded)
    if ranks.has_module:
        model_weights = weights.read(listing, ranks, trained_shapes, zero_stage, hints)
    else:
        model_weights = layer_files.read(listing, ranks, trained_shapes, hints)
    _check_stated_groups(hints, {*model_weights.order, *model_weights.aliases, *trained_shapes})

    matches = all_ranks.match(saved, recorded, model_weights, ranks, hints)
    matches = {rank: zenflow.in_model_order(match, ranks) for rank, match in matches.items()}
    parameters = native_parameters.join(model_weights, matches, ranks, hints)
    position = groups.positions([*model_weights.order, *parameters])
    if saved:
        optimizer = _saved_optimizer(saved, matches, parameters, position, ranks, hints)
        if model_weights.model and matches[FIRST_RANK].by_value and not hints.custom.groups:
            groups.check_layer_order(optimizer.groups, model_weights.model, listing.folder)
    else:
        optimizer = _unsaved_optimizer(recorded, position, listing, ranks)
    _check_files_belong(listing, ranks)

    trained_by_stage = [_names_in(stage_groups) for stage_groups in optimizer.groups]
    layout = SaveLayout(
        release=ranks.release,
        modules=model_weights.modules,
        args=ranks.args,
        model=model_weights.model,
        stages=names_by_stage(model_weights, ranks, trained_by_stage),
        zero_stage=zero_stage,
        ranks=ranks.without_layout(),
        zero=optimizer.layout,
    )
    checkpoint = Checkpoint(
        native=layout,
        location=location,
        format=NATIVE,
        topology=replace(ranks.topology, ep=optimizer.ep if model_weights.modules.experts else 1),
        parameters=parameters,
        aliases=model_weights.aliases,
        groups=optimizer.groups,
        optimizer=optimizer.state,
        placeholders={name: dtype for name, dtype in model_weights.placeholders.items() if name not in parameters},
        excluded=model_weights.excluded,
        mismatched=_mismatched(model_weights, matches),
        files=(*listing.paths, *folder.swap_files(location)),
        losses=tuple(config.unknown_settings(ranks)),
    )
    if is_incomplete:
        why = Note.of("one-rank-of-optimizer-saved", release=str(ranks.release))
        checkpoint = replace(checkpoint, unusable_optimizer=Loss(LossName.OPTIMIZER_STATE, why))
    checkpoint = shares.joined(checkpoint, has_stated_groups=bool(hints.custom.groups))
    checkpoint = _losing_on_resume(checkpoint, [*node_losses, *never_saved.stage3_losses(parameters, ranks)])
    if location.file:
        checkpoint = _read_from_file(checkpoint, location.file, listing)
    return zenflow.transposed(checkpoint).noting(*ranks.notes, *optimizer.notes)


def _losing_on_resume(checkpoint: DeepSpeedCheckpoint, losses: list[Loss]) -> DeepSpeedCheckpoint:
    """With losses for a job that goes on from this save. An export of its model does not have them."""
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return checkpoint.losing(*losses)
    return replace(checkpoint, optimizer=replace(optimizer, losses=(*optimizer.losses, *losses)))


def _read_from_file(checkpoint: DeepSpeedCheckpoint, file: Path, listing: Listing) -> DeepSpeedCheckpoint:
    """Tells a user who gave one model file what else was read, and what was not."""
    if listing.stage3_models:
        return checkpoint.noting(Note.of("model-file-of-stage-3", name=file.name))
    if len(listing.paths) > 1:
        checkpoint = checkpoint.noting(Note.of("model-file-with-other-parts", name=file.name))
    if not folder.list_files(listing.folder).optimizers:
        return checkpoint
    loss = Loss(LossName.OPTIMIZER_STATE, Note.of("optimizer-files-not-read", folder=listing.folder))
    checkpoint = replace(checkpoint, unusable_optimizer=loss)
    return checkpoint.noting(Note.of("model-file-without-optimizer", folder=listing.folder))


def names_by_stage(model_weights: Weights, ranks: Ranks, trained: list[list[str]]) -> list[list[str]]:
    """The names of every pipeline stage's tensors, given those that it is known to train."""
    guesses = stage_guesses.likeliest_first(model_weights, ranks)
    if not any(trained) or ranks.topology.pp == 1:
        return guesses[0] if guesses else []

    trained_by_stage = [set(names) for names in trained]
    trained_anywhere = set[str]().union(*trained_by_stage)
    for guess in guesses:
        if [trained_anywhere.intersection(names) for names in guess] == trained_by_stage:
            return guess
    return [_with_whole_layers(names, model_weights) for names in trained_by_stage]


def _with_whole_layers(trained: set[str], model_weights: Weights) -> list[str]:
    """A stage that trains one tensor of a layer holds all of that layer, unless the layer is tied."""
    names = set(trained)
    for layer in model_weights.modules.layers.values():
        if not layer.prefix.startswith(TIED_MODULES) and trained.intersection(layer.names):
            names.update(layer.names)
    return [name for name in model_weights.order if name in names]


def _refuse_unsupported_folder(listing: Listing) -> None:
    if listing.models and listing.stage3_models:
        raise CheckpointError(f"{listing.folder} mixes a stage 3 save with another. Move one's files away.")


def _zero_stage(ranks: Ranks, saved: SavedByRank) -> int | None:
    if not saved:
        return config.stage(ranks, form=None, recorded=None)
    first = saved[FIRST_RANK][0]
    return config.stage(ranks, first.form, first.zero_stage)


def _recorded_shapes(ranks: Ranks, saved: SavedByRank) -> _RecordedShapes:
    """Each rank's param_shapes: from its model file or, up to 0.5.10, from its optimizer's."""
    recorded = {}
    for rank in ranks.model_ranks:
        param_shapes = ranks.state_of(rank).get("param_shapes")
        if not param_shapes:
            param_shapes = saved[rank][0].param_shapes if saved else None
        recorded[rank] = weights.shape_lists(param_shapes)
    return recorded


def _shapes_on_first_holder(recorded: _RecordedShapes) -> Shapes:
    """The shape of each trained parameter, on the first rank that has it."""
    shapes: Shapes = {}
    for shape_lists in reversed(recorded.values()):
        for buffer_shapes in shape_lists:
            shapes.update(buffer_shapes)
    return shapes


def _check_stated_groups(hints: Hints, known_names: set[str]) -> None:
    unknown: list[str] = []
    for group in hints.custom.groups:
        unknown += [name for name in group if name not in known_names]
    if unknown:
        raise CheckpointError(f"The rules file's groups name {some(unknown)}, which the checkpoint lacks. Mend them.")


def _saved_optimizer(
    saved: SavedByRank,
    matches: Mapping[ModelRank, Match],
    parameters: Mapping[str, Parameter],
    position: Mapping[str, int],
    ranks: Ranks,
    hints: Hints,
) -> _Optimizer:
    first = saved[FIRST_RANK][0]
    layout = whole_optimizer.layout(saved)

    stage_leaders = [rank for rank in saved if rank.tp_rank == 0]
    stages = [groups.StageOptimizer(saved[rank][0], matches[rank]) for rank in stage_leaders]
    stage_groups, layout = groups.from_buffers(stages, layout, ranks, position)
    if first.form == Form.ZERO3:
        stage_groups, layout = groups.with_original_order(stage_groups, layout, parameters, hints.custom.groups)

    # Only now is it known whether the experts are in order.
    layout = replace(layout, as_saved=whole_optimizer.as_saved(saved, ranks))
    state = whole_optimizer.state(saved, matches)

    notes = [note for match in matches.values() for note in match.notes]
    if first.form == Form.ZERO3 and any(buffer.piece_count * buffer.ep < ranks.topology.dp for buffer in first.buffers):
        notes.append(Note.of("mics-save"))
    last_match = list(matches.values())[-1]
    return _Optimizer(stage_groups, last_match.ep, state, layout, notes)


def _unsaved_optimizer(
    recorded: _RecordedShapes, position: Mapping[str, int], listing: Listing, ranks: Ranks
) -> _Optimizer:
    """Without the optimizer's state, the model files may still tell its groups."""
    shapes_by_stage = [shape_lists for rank, shape_lists in recorded.items() if rank.tp_rank == 0]
    ep = ranks.args.get("moe_expert_parallel_size") or 1
    if listing.expert_optimizers:
        ep = max(ep, optimizer_files.ep_by_file_names(listing))
    return _Optimizer(groups.from_shapes(shapes_by_stage, ranks, position), ep)


def _check_files_belong(listing: Listing, ranks: Ranks) -> None:
    """Files that a save with more ranks left behind are not read, and so not checked."""
    mp = ranks.topology.tp * ranks.topology.pp
    dp = ranks.topology.dp
    numbers = mp * ranks.saving.sequence_ranks  # that follow mp_rank_ in the names
    partitioned = list(listing.optimizers.items())
    if ranks.first.get("frozen_param_fragments"):  # without them, a copy of rank 0's model file is as good as any
        partitioned += listing.stage3_models.items()
    swapped_files.check_ranks([path for (dp_rank, number), path in partitioned if dp_rank < dp and number < numbers])
    swapped_files.check_ranks([path for (mp_rank,), path in listing.models.items() if mp_rank < mp])
    swapped_files.check_ranks([*listing.experts.values(), *listing.expert_optimizers.values()])
    swapped_files.check_layers(listing.layers)
    swapped_files.check_recorded_ranks(ranks)


def _names_in(stage_groups: list[Group]) -> list[str]:
    return [name for group in stage_groups for name in group.names]


def _mismatched(model_weights: Weights, matches: Mapping[ModelRank, Match]) -> tuple[str, ...]:
    """The weights that disagree with a second copy or with their masters, each once."""
    names = list(model_weights.mismatched)
    for match in matches.values():
        names += match.mismatched
    return tuple(dict.fromkeys(names))
