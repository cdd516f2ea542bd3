"""reshape: an ordinary checkpoint for another topology, ZeRO stage or release."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.commands import launch, reading, writing
from megatron_ext.commands.options import PathLike, ReshapeOptions, check
from megatron_ext.commands.writing import Result
from megatron_ext.formats import native_write, run_state, side_files, trainer_folder
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.formats.source import well_formed
from megatron_ext.planner.plan import Plan
from megatron_ext.transforms import replicas, tensor_parallel
from megatron_ext.transforms.restate import without_validation_logits
from megatron_ext.transforms.retarget import Target, retarget, topology_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


def target_of(options: ReshapeOptions) -> Target:
    return Target(**{field.name: options.get(field.name) for field in fields(Target)})  # type: ignore[arg-type]


def keeps_ranks(checkpoint: Checkpoint, options: ReshapeOptions) -> bool:
    return topology_for(checkpoint, target_of(options)).tp == checkpoint.topology.tp


def keeps_dp_ranks(checkpoint: Checkpoint, options: ReshapeOptions) -> bool:
    """Whether each of stage 3's DP ranks has a model file in the target too."""
    same_topology = topology_for(checkpoint, target_of(options)) == checkpoint.topology
    return same_topology and options.get("zero_stage") in (None, 3)


def _add_engine(plan: Plan, source: Checkpoint, options: ReshapeOptions, edited: bool) -> tuple[Checkpoint, str]:
    """Plans one tag folder. Gives the checkpoint that it holds, and its name."""
    checkpoint = retarget(source, target_of(options))
    checkpoint = replicas.divide_sums(checkpoint, checkpoint.topology.tp)
    if edited or options.get("replicas") or options.get("trust"):
        checkpoint = without_validation_logits(checkpoint)
    tag = source.location.folder.name
    if source.format != "native" or (tag.startswith("global_step") and edited):
        tag = f"global_step{run_state.step_of(checkpoint.run) or 0}"
    if source.format == "universal" and side_files.wrapper(source.location) in side_files.FIXED_TAGS:
        tag = side_files.wrapper_tag(source.location)
    native_write.write(plan, tensor_parallel.coarsened(checkpoint), tag)
    return checkpoint.noting(*reading.missing_note(checkpoint), *launch.notes(checkpoint)), tag


def _with_trainer_state(
    source: Checkpoint, checkpoint: Checkpoint, path: Path, is_edit: bool
) -> tuple[Checkpoint, dict[str, str]]:
    """The checkpoint with what Trainer's state loses, and the new text of that state's file if it changes."""
    save = source.location.save
    if save is None or side_files.wrapper(source.location) != side_files.TRAINER:
        return checkpoint, {}
    batch = launch.changed_batch(source, checkpoint)
    trainer_folder.check_scheduler_fits(source, checkpoint)
    layouts = [
        (c.topology, c.zero_stage, c.release, c.optimizer and c.optimizer.sub_group_size) for c in (source, checkpoint)
    ]
    unchanged = layouts[0] == layouts[1] and not is_edit
    text, losses = trainer_folder.moved_state(save, path, batch.micro if batch else None, unchanged)
    return checkpoint.losing(*losses), {trainer_folder.STATE: text} if text else {}


def write_native(
    source: Checkpoint,
    path: Path,
    request: object,
    options: ReshapeOptions,
    edited: bool = False,
    complete: Callable[[Plan, Checkpoint, str], None] | None = None,
    other_engines: Sequence[Checkpoint] = (),
) -> Result:
    """Writes a save directory, from checkpoints whose replicas are resolved. `complete` may add files to the plan."""
    plan = Plan()
    with well_formed(source.location.folder):
        trainer_folder.check(source, trusting=bool(options.get("trust")))
        checkpoint, tag = _add_engine(plan, source, options, edited)
        if complete:
            complete(plan, checkpoint, tag)
        checkpoint, rewritten = _with_trainer_state(source, checkpoint, path, is_edit=request != "reshape")
        checkpoint = checkpoint.noting(*side_files.write(plan, checkpoint, tag, edited, rewritten))
    for other_source in other_engines:
        with well_formed(other_source.location.folder):
            other, other_tag = _add_engine(plan, other_source, options, edited)
            side_files.copy_tag_folder(plan, other, f"{other_tag}/")
        files = (*checkpoint.files, *other.files, *side_files.in_tag_folder(other.location))
        checkpoint = replace(checkpoint, files=files).noting(*other.notes).losing(*other.losses)
        checkpoint = checkpoint.noting(f"The save holds another model, {other_tag}. It is reshaped too.")
    result = writing.finish(plan, checkpoint, path, request, options)
    return replace(
        result,
        topology=str(checkpoint.topology),
        bytes_per_gpu=launch.bytes_per_gpu(checkpoint),
        flags=tuple(launch.flags(source, checkpoint, path)),
        launch=tuple(launch.advice(source, checkpoint, path)),
    )


def _resolved(checkpoint: Checkpoint, options: ReshapeOptions) -> Checkpoint:
    apart = list(checkpoint.parameters) if keeps_ranks(checkpoint, options) else []
    checkpoint = replace(checkpoint, other_engines=())
    return reading.merged(checkpoint, options, apart, keep_dp_ranks=keeps_dp_ranks(checkpoint, options))


def reshape(source: PathLike, target: PathLike, **options: Unpack[ReshapeOptions]) -> Result:
    """Writes the save directory `target`, which the unmodified trainer loads at the new tp, pp, dp and ep."""
    check(options, ReshapeOptions)
    checkpoint, path = writing.open_pair(source, target, options)
    others = [_resolved(other, options) for other in reading.other_engines(checkpoint, options)]
    return write_native(_resolved(checkpoint, options), path, "reshape", options, other_engines=others)
