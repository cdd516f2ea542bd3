"""The save directory that engine.save_checkpoint writes, and that an unmodified trainer loads."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.errors import NotFoundError
from megatron_ext.formats.deepspeed import (
    folder,
    native_read,
    neutral,
    roles,
    save_directory,
)
from megatron_ext.formats.deepspeed.layout import NATIVE, DeepSpeedCheckpoint, SaveLayout
from megatron_ext.formats.deepspeed.target import imported, retarget
from megatron_ext.formats.protocol import Hints, KeptRanks, LaidOut, Target
from megatron_ext.options import ReshapeOptions


class NativeFormat:
    name = NATIVE

    def find(self, path: Path, tag: str | None) -> Location:
        location = folder.locate(path, tag)
        if folder.is_universal(location.folder):
            raise NotFoundError(f"{location.folder} is a universal checkpoint.")
        return location

    def read(self, path: Path, location: Location, hints: Hints) -> DeepSpeedCheckpoint:
        checkpoint = native_read.read(location, folder.list_files(location.folder), hints)
        return neutral.checked(checkpoint, path, hints.tag, location)

    def by_role(self, checkpoint: DeepSpeedCheckpoint) -> Checkpoint:
        return roles.by_role(checkpoint)

    def kept_ranks(self, checkpoint: DeepSpeedCheckpoint, target: Target[ReshapeOptions]) -> KeptRanks:
        topology = retarget.topology_for(checkpoint, target.options)
        stays_at_stage_3 = target.options.get("zero_stage") in (None, 3)  # only there has each DP rank a model file
        return KeptRanks(
            tp=topology.tp == checkpoint.topology.tp, dp=topology == checkpoint.topology and stays_at_stage_3
        )

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target) -> LaidOut:
        if isinstance(checkpoints[0].native, SaveLayout):
            return save_directory.lay_out(checkpoints, target)
        return imported.lay_out(checkpoints[0], target)


FORMAT = NativeFormat()
