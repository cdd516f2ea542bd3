"""Lays out a whole save directory: each engine's tag folder, the wrapper's files and the markers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from megatron_ext.core.checkpoint import Edited, Wrapper
from megatron_ext.core.errors import well_formed
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import (
    native_write,
    run_state,
    side_files,
)
from megatron_ext.formats.deepspeed.layout import NATIVE, UNIVERSAL, DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import launch, restart, retarget
from megatron_ext.formats.deepspeed.target.run_state_writer import without_validation_logits
from megatron_ext.formats.protocol import LaidOut, Target
from megatron_ext.options import ReshapeOptions
from megatron_ext.trainers.wrappers import trainer_folder
from megatron_ext.transforms import replicas, tensor_parallel, whole_model


def _tag_for(source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint) -> str:
    """The source's tag, unless it had none or names a step that an edit may have changed."""
    if source.format == UNIVERSAL and source.wrapper in side_files.FIXED_TAGS:
        return side_files.wrapper_tag(source.location)
    tag = source.location.folder.name
    if source.format != NATIVE or (tag.startswith("global_step") and source.edited == Edited.MODEL):
        return f"global_step{run_state.step_of(checkpoint.native.run) or 0}"
    return tag


def _with_added_tensors(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """An edit may have given values to frozen weights that were never saved. Only a single stage has such weights."""
    if len(checkpoint.native.stages) == 1 and not set(checkpoint.parameters) <= set(checkpoint.native.stages[0]):
        return checkpoint.with_native(stages=[list(checkpoint.parameters)])
    return checkpoint


def add_engine(plan: Plan, source: DeepSpeedCheckpoint, options: ReshapeOptions) -> tuple[DeepSpeedCheckpoint, str]:
    """Plans the rank files of one tag folder. Gives the checkpoint that they hold, and the tag."""
    source = restart.with_progress(_with_added_tensors(source))
    checkpoint = retarget.retarget(source, options)
    checkpoint = replicas.divide_sums(checkpoint, checkpoint.topology.tp)
    if source.edited == Edited.MODEL or options.get("replicas") or options.get("trust"):
        checkpoint = without_validation_logits(checkpoint)
    tag = _tag_for(source, checkpoint)
    native_write.write(plan, tensor_parallel.coarsened(checkpoint), tag)
    return checkpoint.noting(*whole_model.missing_note(checkpoint), *launch.notes(checkpoint)), tag


def _is_unchanged(source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether a job that loads the result could load the source too, and get the same."""
    layouts = [
        (c.topology, c.native.zero_stage, c.native.release, c.native.zero.sub_group_size) for c in (source, checkpoint)
    ]
    return layouts[0] == layouts[1] and source.edited == Edited.NOTHING


def _with_trainer_state(
    source: DeepSpeedCheckpoint, checkpoint: DeepSpeedCheckpoint, path: Path
) -> tuple[DeepSpeedCheckpoint, dict[str, str]]:
    """The checkpoint with what Trainer's state loses, and the new text of that state's file if it changes."""
    save = source.location.save
    if save is None or source.wrapper != Wrapper.TRAINER:
        return checkpoint, {}
    trainer_folder.check_scheduler_fits(source, checkpoint)
    batch = launch.changed_batch(source, checkpoint)
    micro_batch = batch.micro if batch else None
    text, lost = trainer_folder.moved_state(save, path, micro_batch, _is_unchanged(source, checkpoint))
    return checkpoint.losing(*lost), {trainer_folder.STATE: text} if text else {}


def _with_other_engine(
    plan: Plan, checkpoint: DeepSpeedCheckpoint, source: DeepSpeedCheckpoint, options: ReshapeOptions
) -> DeepSpeedCheckpoint:
    """Plans a further model's tag folder, and adds its files, notes and losses to the first model's."""
    with well_formed(source.location.folder):
        other, tag = add_engine(plan, source, options)
        side_files.copy_tag_folder(plan, other, f"{tag}/")
    checkpoint = checkpoint.also_reading(*other.files).losing(*other.losses)
    return checkpoint.noting(*other.notes, f"The save holds another model, {tag}. It is reshaped too.")


def lay_out(sources: Sequence[DeepSpeedCheckpoint], target: Target[ReshapeOptions]) -> LaidOut:
    """The first of `sources` is the one that `latest` names."""
    source, *others = sources
    plan = Plan()
    trainer_folder.check(source, trusting=bool(target.options.get("trust")))
    checkpoint, tag = add_engine(plan, source, target.options)
    checkpoint, rewritten = _with_trainer_state(source, checkpoint, target.path)
    checkpoint = checkpoint.noting(*side_files.write(plan, checkpoint, tag, rewritten))
    for other in others:
        checkpoint = _with_other_engine(plan, checkpoint, other, target.options)
    return LaidOut(plan, checkpoint, launch.advice_for(source, checkpoint, target.path))
