"""Fills in the neutral facts of a checkpoint from DeepSpeed's own, and the other way round."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from megatron_ext.containers.state_dicts import SLOT, StateDict, leaves
from megatron_ext.core.checkpoint import Checkpoint, Location, Outline, Progress
from megatron_ext.formats.deepspeed import batch, engines, never_saved, run_state, side_files, steps
from megatron_ext.formats.deepspeed.layout import UNIVERSAL, DeepSpeedCheckpoint, Form, SaveLayout
from megatron_ext.formats.deepspeed.modules import Modules
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import padding
from megatron_ext.trainers.megatron.model import TRAINERS


def _outline(checkpoint: DeepSpeedCheckpoint) -> Outline:
    modules = checkpoint.native.modules
    values: dict[str, object] = {}
    for state_dict in modules.all:
        values |= {name: value for name, value in leaves(state_dict.tree, state_dict.prefix) if value is not SLOT}
    objects = modules.objects
    return Outline(
        order=tuple(modules.module.names) if modules.module else (),
        modules=tuple(modules.module.module_names) if modules.module else (),
        objects=objects,
        object_values={name: values[name] for name in objects},
        records_exclusions=(checkpoint.native.zero_stage or 0) >= 2,
        holds_fragments=checkpoint.native.zero_stage != 3,
    )


def _progress(checkpoint: DeepSpeedCheckpoint) -> Progress:
    samples = checkpoint.native.args.get("consumed_train_samples", checkpoint.native.run.get("global_samples"))
    return Progress(
        step=run_state.step_of(checkpoint.native.run),
        skipped_steps=int(checkpoint.native.run.get("skipped_steps") or 0),
        samples=samples if type(samples) is int else None,
        global_batch=batch.global_size(checkpoint),
    )


def with_neutral_facts(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Completes what a reader has made of the files."""
    model, optimizer, form = checkpoint.native.model, checkpoint.optimizer, checkpoint.native.zero.form
    if optimizer:
        optimizer = replace(
            optimizer,
            has_masters=form != Form.PLAIN,
            has_weights=form != Form.ZERO3 and checkpoint.format != UNIVERSAL,
            conflict=steps.disagreement(checkpoint),
        )
    return replace(
        checkpoint,
        trainer=TRAINERS[model.trainer] if model else None,
        wrapper=side_files.wrapper(checkpoint.location),
        outline=_outline(checkpoint),
        vocabulary=padding.recorded_vocabulary(checkpoint.native.args, checkpoint.native.run),
        optimizer=optimizer,
        progress=_progress(checkpoint),
    )


def as_deepspeed(checkpoint: Checkpoint) -> DeepSpeedCheckpoint:
    """The checkpoint itself if DeepSpeed saved it. Any other is taken for one module's state_dict, with no ranks."""
    if isinstance(checkpoint.native, SaveLayout):
        return checkpoint
    tree = {**StateDict.of(checkpoint.parameters).tree, **checkpoint.outline.object_values}
    return replace(checkpoint, native=SaveLayout(Release.recorded(None), Modules(StateDict("", tree))))


def checked(checkpoint: DeepSpeedCheckpoint, path: Path, tag: str | None, found: Location) -> DeepSpeedCheckpoint:
    """The last step of both readers. `path` and `tag` are as the user gave them, and led to `found`."""
    steps.check_stages(checkpoint)
    checkpoint = steps.noting_lag(never_saved.with_moment_losses(checkpoint))
    return replace(with_neutral_facts(checkpoint), other_engines=engines.unchosen(path, tag, found))
