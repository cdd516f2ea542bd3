"""Fills in the neutral facts of a checkpoint from DeepSpeed's own, and the other way round."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from megatron_ext.containers.state_dicts import SLOT, StateDict, leaves
from megatron_ext.core.checkpoint import Checkpoint, Location, Outline, Progress
from megatron_ext.core.optimizer import OptimizerState
from megatron_ext.formats.deepspeed import batch, engines, never_saved, run_state, side_files, steps
from megatron_ext.formats.deepspeed.layout import UNIVERSAL, DeepSpeedCheckpoint, Form, SaveLayout
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import padding
from megatron_ext.formats.deepspeed.zero import zenflow
from megatron_ext.trainers.megatron import neox
from megatron_ext.trainers.megatron.model import NEOX, TRAINERS


def checked_and_completed(
    checkpoint: DeepSpeedCheckpoint, path: Path, tag: str | None, location: Location
) -> DeepSpeedCheckpoint:
    """Checks and completes what the native or the universal reader has made of the files.

    `path` and `tag` are as the user gave them, and led to `location`.
    """
    steps.check_stages(checkpoint)
    checkpoint = never_saved.with_moment_losses(checkpoint)
    checkpoint = steps.noting_lag(checkpoint)
    checkpoint = with_neutral_facts(checkpoint)
    return replace(checkpoint, other_engines=engines.other_engine_tags(path, tag, location))


def _trainer(native: SaveLayout) -> str | None:
    """GPT-NeoX is known by its configs even where its model is none that we know."""
    if native.model:
        return TRAINERS[native.model.trainer]
    if neox.foreign_modules(native.args):
        return TRAINERS[NEOX]
    return None


def with_neutral_facts(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The checkpoint with what `native` tells also in the fields that belong to no format."""
    native = checkpoint.native
    return replace(
        checkpoint,
        optimizer=_optimizer(checkpoint),
        trainer=_trainer(native),
        wrapper=side_files.wrapper(checkpoint.location),
        outline=_outline(native),
        vocabulary=padding.recorded_vocabulary(native.args, native.run),
        progress=_progress(checkpoint),
    )


def as_deepspeed(checkpoint: Checkpoint) -> DeepSpeedCheckpoint:
    """The checkpoint itself if DeepSpeed saved it. Weights alone are taken for one module's state_dict."""
    if isinstance(checkpoint.native, SaveLayout):
        return checkpoint
    tensors = StateDict.of(checkpoint.parameters)
    module = StateDict("", {**tensors.tree, **checkpoint.outline.object_values})
    return replace(checkpoint, native=SaveLayout(Release.recorded(None), Modules(module)))


def _optimizer(checkpoint: DeepSpeedCheckpoint) -> OptimizerState | None:
    if checkpoint.optimizer is None:
        return None
    form = checkpoint.native.zero.form
    return replace(
        checkpoint.optimizer,
        has_masters=form != Form.PLAIN,
        has_weights=form != Form.ZERO3 and checkpoint.format != UNIVERSAL,
        weights_follow_masters=checkpoint.optimizer.weights_follow_masters and not zenflow.is_on(checkpoint.native.run),
        conflict=steps.disagreement(checkpoint),
    )


def _outline(native: SaveLayout) -> Outline:
    values = {}
    for state_dict in native.modules.all:
        for name, value in leaves(state_dict.tree, state_dict.prefix):
            if value is not SLOT:
                values[name] = value

    objects = native.modules.objects
    outline = Outline(
        objects=objects,
        object_values={name: values[name] for name in objects},
        records_exclusions=(native.zero_stage or 0) >= 2,
        holds_fragments=native.zero_stage != 3,
    )
    module = native.modules.module
    if module is None:  # it was saved layer by layer
        return outline
    return replace(outline, order=tuple(module.names), modules=tuple(module.module_names))


def _progress(checkpoint: DeepSpeedCheckpoint) -> Progress:
    run = checkpoint.native.run
    samples = checkpoint.native.args.get("consumed_train_samples", run.get("global_samples"))
    return Progress(
        step=run_state.step_of(run),
        skipped_steps=int(run.get("skipped_steps") or 0),
        samples=samples if type(samples) is int else None,
        global_batch=batch.global_size(checkpoint),
    )
