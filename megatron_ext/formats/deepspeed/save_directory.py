"""Lays out a whole save directory: each engine's tag folder, the wrapper's files and the markers.

A checkpoint passes through here in one direction:

1. `target.retarget` makes the target of the source: its degrees, ZeRO stage, release and run state.
2. `native_write` plans the target's rank files.
3. `side_files` plans what lies around them, and `target.launch` says how to resume from the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_ext.core.checkpoint import Edited, Wrapper
from megatron_ext.core.errors import well_formed
from megatron_ext.core.losses import Loss
from megatron_ext.core.notes import Note
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import native_write, run_state, side_files
from megatron_ext.formats.deepspeed.layout import NATIVE, DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import continuation, launch, loadable, restart, retarget, validation_logits
from megatron_ext.formats.protocol import LaidOut, Target
from megatron_ext.options import ReshapeOptions
from megatron_ext.trainers.wrappers import trainer_folder
from megatron_ext.transforms import replicas, tensor_parallel, whole_model


class TagFolder(NamedTuple):
    """One engine's folder in the save directory."""

    checkpoint: DeepSpeedCheckpoint  # as its files will hold it
    tag: str


class _TrainerState(NamedTuple):
    """What becomes of the state that Hugging Face's Trainer keeps beside the tag folder."""

    new_texts: dict[str, str]  # by file name, for the files that change
    losses: list[Loss]


def lay_out(sources: Sequence[DeepSpeedCheckpoint], request: Target[ReshapeOptions]) -> LaidOut:
    """Plans the save directory for the models of one save. The first of `sources` is the one that `latest` names."""
    source, *other_sources = sources
    trainer_folder.check(source, trusting=bool(request.options.get("trust")))

    plan = Plan()
    target, tag = add_engine(plan, source, request.options)
    trainer_state = _trainer_state(source, target, request.path)
    target = target.losing(*trainer_state.losses)
    notes = side_files.write(plan, target, tag, trainer_state.new_texts)
    target = target.noting(*notes)

    for other_source in other_sources:
        other, other_tag = _add_other_engine(plan, other_source, request.options)
        target = target.also_reading(*other.files)
        target = target.losing(*other.losses)
        target = target.noting(*other.notes, Note.of("other-engine-reshaped", tag=other_tag))
    return LaidOut(plan, target, launch.advice_for(source, target, request.path))


def add_engine(plan: Plan, source: DeepSpeedCheckpoint, options: ReshapeOptions) -> TagFolder:
    """Plans the rank files of one engine's tag folder."""
    source = _with_added_tensors(source)
    source = restart.with_progress(source)

    target = retarget.retarget(source, options)
    target = replicas.divide_sums(target, target.topology.tp)
    if _weights_may_differ(source, options):
        target = validation_logits.left_out(target)

    tag = _tag_for(source, target)
    native_write.write(plan, tensor_parallel.coarsened(target), tag)
    target = target.noting(*whole_model.missing_note(target))
    target = loadable.noting_missorted_generators(target)
    return TagFolder(target, tag)


def _add_other_engine(plan: Plan, source: DeepSpeedCheckpoint, options: ReshapeOptions) -> TagFolder:
    """Plans the whole tag folder of a further model in the same save."""
    with well_formed(source.location.folder):
        target, tag = add_engine(plan, source, options)
        side_files.copy_tag_folder(plan, target, f"{tag}/")
    return TagFolder(target, tag)


def _with_added_tensors(source: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """An edit may have given values to frozen weights that were never saved. Only a single stage has such weights."""
    stages = source.native.stages
    if len(stages) != 1 or set(source.parameters) <= set(stages[0]):
        return source
    return source.with_native(stages=[list(source.parameters)])


def _weights_may_differ(source: DeepSpeedCheckpoint, options: ReshapeOptions) -> bool:
    """Whether the user changed weights, or chose between saved copies of them."""
    return source.edited == Edited.MODEL or bool(options.get("replicas")) or bool(options.get("trust"))


def _tag_for(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> str:
    """The source's tag, unless it had none or names a step that an edit may have changed."""
    if source.format != NATIVE and source.wrapper in side_files.FIXED_TAGS:
        return side_files.wrapper_tag_of(source)
    tag = source.location.folder.name
    may_be_stale = tag.startswith("global_step") and source.edited == Edited.MODEL
    if source.format == NATIVE and not may_be_stale:
        return tag
    step = run_state.step_of(target.native.run) or 0
    return f"global_step{step}"


def _trainer_state(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, target_path: Path) -> _TrainerState:
    source_path = source.location.save
    if source_path is None or source.wrapper != Wrapper.TRAINER:
        return _TrainerState({}, [])
    trainer_folder.check_scheduler_fits(source, target)
    batch = continuation.changed_batch(source, target)
    micro_batch = batch.micro if batch else None
    text, losses = trainer_folder.moved_state(source_path, target_path, micro_batch, _is_unchanged(source, target))
    if not text:
        return _TrainerState({}, losses)
    return _TrainerState({trainer_folder.STATE_FILE: text}, losses)


def _is_unchanged(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    """Whether a job that loads the target could load the source too, and get the same."""
    return (
        source.edited == Edited.NOTHING
        and source.topology == target.topology
        and source.dtype == target.dtype
        and source.native.zero_stage == target.native.zero_stage
        and source.native.release == target.native.release
        and source.native.zero.sub_group_size == target.native.zero.sub_group_size
    )
