"""Shares the layers out over another number of pipeline stages.

Stage s runs the layers from `boundaries[s]` up to `boundaries[s + 1]`, those without parameters included.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import partition, release, stages
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import fork_forms, loadable, regroup, trainer_args
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, Model

_FORK_METHOD = "type:transformer"
_GIVE_PARTS = "Give the boundaries that the trainer prints for the new degree with --pipeline-parts."
_LAYERS_BESIDES_BLOCKS = 8  # a bound on the embedding, norm, head and casts around the blocks
_LAYERS_PAST_LAST_FILE = 16  # room for the layers that have no file, such as a tied head
_HIGHEST_LISTED_DEGREE = 256


def restage(
    checkpoint: DeepSpeedCheckpoint, pp: int, target_release: Release, method: str | None, given: Sequence[int] | None
) -> DeepSpeedCheckpoint:
    """The checkpoint with its tensors and groups on `pp` stages, as `target_release` shares them out.

    The user may have named the trainer's partition `method`, or `given` the boundaries themselves.
    """
    is_default = not given and not method
    if not checkpoint.native.modules.layers:
        if pp == 1 and is_default:
            return checkpoint
        if not fork_forms.can_switch(checkpoint):
            raise CheckpointError(f"Cannot use PP={pp}: this model is not saved as a pipeline's layers. Choose 1.")
        checkpoint = fork_forms.switched(checkpoint)
    if min(checkpoint.native.modules.layers) < 0:
        raise CheckpointError(
            "This universal checkpoint does not say which layer its tied module is. Use the original."
        )

    if pp == checkpoint.topology.pp and is_default:
        source_release = checkpoint.native.release
        if pp == 1 or _partition_alike(target_release, source_release):
            return checkpoint
        if checkpoint.native.model is None:
            why = Note.of(
                "partition-may-differ", source_release=str(source_release), target_release=str(target_release)
            )
            return checkpoint.losing(Loss(LossName.UNKNOWN_LAYOUT, why))

    if given:
        boundaries = list(given)
        _check_given_boundaries(checkpoint, pp, boundaries)
    elif pp == 1:
        boundaries = [0, max(checkpoint.native.modules.layers) + _LAYERS_PAST_LAST_FILE]
    else:
        checkpoint = _with_method(checkpoint, method)
        boundaries = _trainers_boundaries(checkpoint, pp, target_release)
    return _on_stages(checkpoint, boundaries)


def for_zero_stage(checkpoint: DeepSpeedCheckpoint, pp: int, zero_stage: int | None) -> DeepSpeedCheckpoint:
    """Makes one module of a pipeline for ZeRO stages 2 and 3, where the pipeline engine does not run, or refuses."""
    if (zero_stage or 0) < 2 or not checkpoint.native.modules.layers:
        return checkpoint
    refusal = f"DeepSpeed's pipeline engine does not run under ZeRO stage {zero_stage}."
    if not fork_forms.can_switch(checkpoint):
        raise CheckpointError(f"{refusal} Choose 0 or 1.")
    if pp > 1:
        raise CheckpointError(f"{refusal} Choose --pp 1 too, or stage 0 or 1.")
    return fork_forms.switched(checkpoint)


def valid_degrees(checkpoint: DeepSpeedCheckpoint, target_release: Release) -> list[int]:
    """The PP degrees at which the model runs under `target_release`."""
    if not checkpoint.native.modules.layers:
        if not fork_forms.can_switch(checkpoint):
            return [1]
        return valid_degrees(fork_forms.switched(checkpoint), target_release)

    known_to_run = sorted({1, checkpoint.topology.pp})
    model = checkpoint.native.model
    if model is None:
        return known_to_run
    highest = min(model.naming.layers + _LAYERS_BESIDES_BLOCKS, _HIGHEST_LISTED_DEGREE)
    degrees = [1]
    layer_types = stages.layer_types(model, checkpoint.dtype)
    make_groups = _groups_that_may_hang(checkpoint)
    try:
        for pp in range(2, highest + 1):
            boundaries = _usable_boundaries(checkpoint, layer_types, pp, target_release)
            if boundaries and not _hangs(checkpoint, boundaries, make_groups):
                degrees.append(pp)
    except CheckpointError:  # a partition method that we cannot work out
        return known_to_run
    return degrees


def _partition_alike(first: Release, second: Release) -> bool:
    """Whether two releases put the boundaries in the same places."""
    changes = (release.EVEN_UNIFORM_PARTITION, release.EXACT_BALANCED_PARTITION)
    return all(first.since(change) == second.since(change) for change in changes)


def _check_given_boundaries(checkpoint: DeepSpeedCheckpoint, pp: int, boundaries: list[int]) -> None:
    if model := checkpoint.native.model:
        layer_count = len(stages.layer_types(model, checkpoint.dtype))
    else:
        layer_count = max(checkpoint.native.modules.layers) + 1
    are_rising = boundaries == sorted(set(boundaries))
    if len(boundaries) != pp + 1 or not are_rising or boundaries[0] != 0 or boundaries[-1] < layer_count:
        raise CheckpointError(f"--pipeline-parts needs {pp + 1} rising numbers, from 0 to at least {layer_count}.")


def _known_model(checkpoint: DeepSpeedCheckpoint) -> Model:
    if checkpoint.native.model is None:
        raise CheckpointError(f"This is no model that we know the layers of. {_GIVE_PARTS}")
    return checkpoint.native.model


def _with_method(checkpoint: DeepSpeedCheckpoint, method: str | None) -> DeepSpeedCheckpoint:
    """With the partition method that the user named. Without one, the recorded method must fit the source."""
    model = _known_model(checkpoint)
    if not method:
        _check_method_fits_source(checkpoint, model)
        return checkpoint
    if model.trainer != DEEPSPEEDAI:
        return trainer_args.changed(checkpoint, {"pp_partition_method": method})
    if method != _FORK_METHOD:
        raise CheckpointError(
            f"The deepspeedai fork has no --pp-partition-method: it always uses '{_FORK_METHOD}'. "
            f"If you changed that in its code: {_GIVE_PARTS}"
        )
    return checkpoint


def _check_method_fits_source(checkpoint: DeepSpeedCheckpoint, model: Model) -> None:
    """The method must give the source's stages, under its own release or the oldest or the newest."""
    if checkpoint.topology.pp == 1 or not checkpoint.native.stages:
        return
    for deepspeed in (checkpoint.native.release, Release.recorded("0.6.0"), Release.recorded(release.CURRENT)):
        boundaries = stages.boundaries(model, checkpoint.dtype, checkpoint.topology.pp, deepspeed)
        if _names_by_stage(checkpoint, boundaries) == checkpoint.native.stages:
            return
    raise CheckpointError(f"The source's stages are not those of '{model.partition_method}'. {_GIVE_PARTS}")


def _trainers_boundaries(checkpoint: DeepSpeedCheckpoint, pp: int, target_release: Release) -> list[int]:
    """Those that the target's job will work out."""
    model = _known_model(checkpoint)
    boundaries = _usable_boundaries(checkpoint, stages.layer_types(model, checkpoint.dtype), pp, target_release)
    if boundaries is None:
        raise CheckpointError(
            f"Cannot use PP={pp}: DeepSpeed {target_release} would leave a stage without a layer when it shares out "
            f"{model.naming.layers} blocks by '{model.partition_method}'. "
            f"Choose {choices(valid_degrees(checkpoint, target_release))}."
        )
    return boundaries


def _usable_boundaries(
    checkpoint: DeepSpeedCheckpoint, layer_types: list[str], pp: int, target_release: Release
) -> list[int] | None:
    """The boundaries of two or more stages, or None if the job could not run with them.

    Every stage needs a layer that the method counts, and parameters. The first needs the embedding.
    """
    model = _known_model(checkpoint)
    if pp > model.naming.layers + _LAYERS_BESIDES_BLOCKS:
        return None
    boundaries = partition.boundaries(layer_types, model.partition_method, pp, target_release)
    is_counted = partition.layer_weights(layer_types, model.partition_method)
    for start, stop in itertools.pairwise(boundaries):
        if not any(is_counted[start:stop]):
            return None
    names_by_stage = _names_by_stage(checkpoint, boundaries)
    embedding = next(iter(checkpoint.parameters))
    if not all(names_by_stage) or names_by_stage[0][0] != embedding:
        return None
    return boundaries


def _groups_that_may_hang(checkpoint: DeepSpeedCheckpoint) -> regroup.Scheme | None:
    """How the trainer makes a stage's groups, if ZeRO needs as many on every stage."""
    if not checkpoint.optimizer or not checkpoint.groups or checkpoint.native.zero.form not in (Form.ZERO, Form.ZERO3):
        return None
    make_groups = regroup.scheme(checkpoint)
    if make_groups is None:
        return None
    return cache(make_groups)  # many degrees have the same stages


def _hangs(checkpoint: DeepSpeedCheckpoint, boundaries: list[int], make_groups: regroup.Scheme | None) -> bool:
    """Whether these stages would hang at the ZeRO stage that they get by default."""
    if make_groups is None:
        return False
    return loadable.are_uneven([make_groups(tuple(names)) for names in _names_by_stage(checkpoint, boundaries)])


def _on_stages(checkpoint: DeepSpeedCheckpoint, boundaries: list[int]) -> DeepSpeedCheckpoint:
    names_by_stage = _names_by_stage(checkpoint, boundaries)
    placed = set(itertools.chain.from_iterable(names_by_stage))
    if not all(names_by_stage) or placed != set(checkpoint.parameters):
        raise CheckpointError(f"The boundaries {boundaries} leave a stage with no parameters. Give others.")
    groups = regroup.for_stages(checkpoint, names_by_stage)
    return replace(checkpoint, groups=groups).with_native(stages=names_by_stage)


def _names_by_stage(checkpoint: DeepSpeedCheckpoint, boundaries: Sequence[int]) -> list[list[str]]:
    """The tensors that each stage holds. The head's stage holds the tied ones a second time."""
    modules = checkpoint.native.modules
    source_stages = checkpoint.native.stages
    tied = stages.tied_names(modules)
    source_has_several = len(source_stages) > 1
    if source_has_several:
        used_by_head = [name for name in source_stages[-1] if name in tied]
    else:
        used_by_head = stages.tied_names_on_head_stage(modules)
    if model := checkpoint.native.model:
        return stages.tensors_by_stage(modules, boundaries, stages.head_index(model), used_by_head)

    # In a model that we do not know, the last layer is taken for the head if the source's stages bear that out.
    on_middle_stages = set(itertools.chain.from_iterable(source_stages[1:-1]))
    only_the_ends_use_them = source_has_several and on_middle_stages.isdisjoint(tied)
    if tied and len(boundaries) > 2 and not only_the_ends_use_them:
        raise CheckpointError(f"The files do not tell which stages use {some(tied)}. Keep the PP, or use to-universal.")
    return stages.tensors_by_stage(modules, boundaries, boundaries[-1] - 1, used_by_head)
