"""The universal checkpoint: one folder of whole tensors, which DeepSpeed cuts for any topology as it loads."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from megatron_ext.core import losses
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError, NotFoundError
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import folder, neutral
from megatron_ext.formats.deepspeed.common_format import DeepSpeedFormat
from megatron_ext.formats.deepspeed.layout import UNIVERSAL, DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import adopted, regroup, retarget
from megatron_ext.formats.deepspeed.universal import (
    for_loader,
    launch_advice,
    loader_limits,
    optimizer_groups,
    read_folder,
    wrapper_files,
    write_folder,
)
from megatron_ext.formats.protocol import Format, Hints, KeptRanks, LaidOut, Target
from megatron_ext.options import UniversalOptions
from megatron_ext.trainers.wrappers import trainer_folder
from megatron_ext.transforms import tensor_parallel, whole_model


def _groups_by_position(checkpoint: DeepSpeedCheckpoint) -> list[list[Group]]:
    """The groups that a job may have at each position of its optimizer: on the source's stages, or on a single one."""
    stages = list(checkpoint.groups)
    if checkpoint.topology.pp > 1 and (make_groups := regroup.scheme(checkpoint)):
        stages.append(make_groups(list(checkpoint.parameters)))
    return optimizer_groups.by_position(stages)


class UniversalFormat(DeepSpeedFormat):
    """A file for each state of each parameter, under zero/."""

    name = UNIVERSAL
    options: Collection[str] = ("tp", "ep", "qkv_layout", "trim_vocab")
    takes_several_models = False

    def find(self, path: Path, tag: str | None) -> Location:
        """Takes the folder itself, or a save directory that leads to it."""
        location = folder.locate(path, tag)
        if not folder.is_universal(location.folder):
            raise NotFoundError(f"{location.folder} is no universal checkpoint.")
        return location

    def read(self, path: Path, location: Location, hints: Hints) -> DeepSpeedCheckpoint:
        """Reads the index of every file, and checks that they make one save."""
        checkpoint = read_folder.read(location, folder.list_files(location.folder), hints)
        return neutral.checked_and_completed(checkpoint, path, hints.tag, location)

    def kept_ranks(self, checkpoint: DeepSpeedCheckpoint, target: Target[UniversalOptions]) -> KeptRanks:
        """Keeps none, since each tensor is saved once. Refuses what DeepSpeed's loader could not take."""
        loader_limits.refuse_unwritable(checkpoint)
        for_loader.degrees_for(checkpoint, target.options.get("tp"), target.options.get("ep"))
        return KeptRanks()

    def lay_out(self, checkpoints: Sequence[DeepSpeedCheckpoint], target: Target[UniversalOptions]) -> LaidOut:
        """Plans the folder for one model."""
        (checkpoint,) = checkpoints
        options = target.options
        trainer_folder.check(checkpoint, trusting=bool(options.get("trust")))
        if checkpoint.architecture and not self.is_own(checkpoint):
            raise CheckpointError(
                "A universal checkpoint is made from one of DeepSpeed's. Use 'convert --to deepspeed', and then this."
            )
        if not self.is_own(checkpoint):
            checkpoint = adopted.for_any_adam(adopted.as_save(checkpoint, {"tp": options.get("tp")}))
            loader_limits.refuse_unwritable(checkpoint)

        # Bring the tensors into the form that the loader expects.
        degrees = for_loader.degrees_for(checkpoint, options.get("tp"), options.get("ep"))
        checkpoint = retarget.for_universal(checkpoint, options.get("qkv_layout"))
        checkpoint = for_loader.with_all_moments(checkpoint)
        checkpoint = for_loader.at_degrees(checkpoint, degrees, options.get("trim_vocab", False))

        # Find what the format cannot hold.
        loader_limits.refuse_mixed_steps(checkpoint)
        positions = _groups_by_position(checkpoint)
        checkpoint = checkpoint.losing(*loader_limits.losses(checkpoint, positions, degrees))
        accepted_losses = losses.accepted_names(options.get("accept_loss"))
        checkpoint, stage3 = loader_limits.for_stage_3(checkpoint, accepted_losses)

        plan = Plan()
        write_folder.write(plan, tensor_parallel.coarsened(checkpoint), positions, target.path.name, stage3)
        checkpoint = wrapper_files.write(plan, checkpoint, target.path)
        checkpoint = checkpoint.noting(*whole_model.missing_note(checkpoint))
        if checkpoint.optimizer is None:
            checkpoint = checkpoint.noting(Note.of("only-weights-made-universal"))
        advice = launch_advice.advice_for(checkpoint, degrees, stage3, target.path)
        return LaidOut(plan, checkpoint, advice)


FORMAT: Format = UniversalFormat()
