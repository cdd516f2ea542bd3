"""to-universal: one folder of whole tensors that DeepSpeed cuts for any topology as it loads."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from megatron_ext import losses
from megatron_ext.commands import arguments, reading, universal_launch, universal_limits, writing
from megatron_ext.commands.options import PathLike, WriteOptions, check
from megatron_ext.commands.writing import Result
from megatron_ext.formats import trainer_folder, universal_groups, universal_write
from megatron_ext.formats.checkpoint import Checkpoint, Group
from megatron_ext.formats.source import well_formed
from megatron_ext.planner.plan import Plan
from megatron_ext.transforms import for_loader, regroup, retarget, tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _positions(checkpoint: Checkpoint) -> list[list[Group]]:
    """The groups that a job may have at each position of its optimizer: on the source's stages, or on a single one."""
    stages = list(checkpoint.groups)
    if checkpoint.topology.pp > 1 and (scheme := regroup.scheme(checkpoint)):
        stages.append(scheme(list(checkpoint.parameters)))
    return universal_groups.by_position(stages)


def to_universal(
    source: PathLike,
    target: PathLike,
    *,
    tp: int | None = None,
    ep: int | None = None,
    qkv_layout: Literal["grouped", "blocked"] | None = None,
    trim_vocab: bool = False,
    **options: Unpack[WriteOptions],
) -> Result:
    """Writes the tag folder `target`, and latest_universal beside it. `tp` and `ep` are those of the job to come."""
    check(options, WriteOptions)
    arguments.check({"tp": tp, "ep": ep, "trim_vocab": trim_vocab})
    checkpoint, path = writing.open_pair(source, target, options)
    accepted = losses.accepted_names(options.get("accept_loss"))
    universal_limits.refuse_unwritable(checkpoint)
    trainer_folder.check(checkpoint, trusting=bool(options.get("trust")))
    degrees = for_loader.degrees_for(checkpoint, tp, ep)
    with well_formed(checkpoint.location.folder):
        checkpoint = retarget.for_universal(reading.merged(checkpoint, options), qkv_layout)
        checkpoint = for_loader.with_all_moments(checkpoint)
        checkpoint = for_loader.at_degrees(checkpoint, degrees, trim_vocab)
        universal_limits.refuse_mixed_steps(checkpoint)
        positions = _positions(checkpoint)
        checkpoint = checkpoint.losing(*universal_limits.losses(checkpoint, positions, degrees))
        checkpoint, stage3 = universal_limits.for_stage_3(checkpoint, accepted)
        plan = Plan()
        universal_write.write(plan, tensor_parallel.coarsened(checkpoint), positions, path.name, stage3)
        advice = universal_launch.advice_for(checkpoint, degrees, stage3, path)
    checkpoint = checkpoint.noting(*reading.missing_note(checkpoint))
    if checkpoint.optimizer is None:
        checkpoint = checkpoint.noting("The source has no optimizer state, so only the weights are written.")
    result = writing.finish(plan, checkpoint, path, ("to-universal", degrees, qkv_layout, trim_vocab), options)
    return replace(result, flags=tuple(advice.flags), launch=tuple(advice.lines))
