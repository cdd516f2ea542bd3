"""reshape: an ordinary checkpoint for another topology, ZeRO stage or release."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.commands import launch, reading, writing
from megatron_ext.commands.options import PathLike, ReshapeOptions, check
from megatron_ext.commands.writing import Result
from megatron_ext.formats import native_write, run_state, side_files
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.formats.source import well_formed
from megatron_ext.planner.plan import Plan
from megatron_ext.transforms import replicas, tensor_parallel
from megatron_ext.transforms.retarget import Target, retarget, topology_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


def target_of(options: ReshapeOptions) -> Target:
    return Target(**{field.name: options.get(field.name) for field in fields(Target)})  # type: ignore[arg-type]


def keeps_ranks(checkpoint: Checkpoint, options: ReshapeOptions) -> bool:
    return topology_for(checkpoint, target_of(options)).tp == checkpoint.topology.tp


def write_native(
    source: Checkpoint,
    path: Path,
    request: object,
    options: ReshapeOptions,
    edited: bool = False,
    complete: Callable[[Plan, Checkpoint, str], None] | None = None,
) -> Result:
    """From a checkpoint whose replicas are resolved. `complete` may add files to the plan."""
    with well_formed(source.location.folder):
        checkpoint = retarget(source, target_of(options))
        checkpoint = replicas.divide_sums(checkpoint, checkpoint.topology.tp)
        tag = source.location.folder.name
        if source.format != "native" or (tag.startswith("global_step") and edited):
            tag = f"global_step{run_state.step_of(checkpoint.run) or 0}"
        plan = Plan()
        native_write.write(plan, tensor_parallel.coarsened(checkpoint), tag)
        if complete:
            complete(plan, checkpoint, tag)
        notes = side_files.write(plan, checkpoint, tag, edited)
        checkpoint = checkpoint.noting(*notes, *reading.missing_note(checkpoint), *launch.warnings(source, checkpoint))
    result = writing.finish(plan, checkpoint, path, request, options)
    return replace(
        result,
        topology=str(checkpoint.topology),
        bytes_per_gpu=launch.bytes_per_gpu(checkpoint),
        flags=tuple(launch.flags(checkpoint, path)),
        launch=tuple(launch.advice(checkpoint, path)),
    )


def reshape(source: PathLike, target: PathLike, **options: Unpack[ReshapeOptions]) -> Result:
    """Writes the save directory `target`, which the unmodified trainer loads at the new tp, pp, dp and ep."""
    check(options, ReshapeOptions)
    checkpoint, path = writing.open_pair(source, target, options)
    apart = list(checkpoint.parameters) if keeps_ranks(checkpoint, options) else []
    return write_native(reading.merged(checkpoint, options, apart), path, "reshape", options)
