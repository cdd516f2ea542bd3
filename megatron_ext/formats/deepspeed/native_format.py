"""The save directory that engine.save_checkpoint writes, and that an unmodified trainer loads."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.errors import NotFoundError
from megatron_ext.formats.deepspeed import folder, native_read, neutral, nodes, save_directory
from megatron_ext.formats.deepspeed.common_format import DeepSpeedFormat
from megatron_ext.formats.deepspeed.layout import NATIVE, DeepSpeedCheckpoint, SaveLayout
from megatron_ext.formats.deepspeed.target import adopted, imported, retarget
from megatron_ext.formats.protocol import Format, Hints, KeptRanks, LaidOut, Target
from megatron_ext.options import ReshapeOptions


class NativeFormat(DeepSpeedFormat):
    """Files for each rank of one topology."""

    name = NATIVE
    options: Collection[str] = (
        *("tp", "pp", "dp", "ep", "zero_stage", "for_deepspeed", "dtype", "group_settings", "qkv_layout"),
        *("padded_vocab_size", "new_rows", "pp_partition_method", "pipeline_parts", "expert_group_size"),
        *("sub_group_size", "keep_fp32", "zero_init", "trainer", "add_zero_biases", "config"),
    )
    takes_several_models = True

    def find(self, path: Path, tag: str | None) -> Location:
        """Takes a tag folder, a save directory, a folder with one save or its parts below it, or a model file."""
        location = nodes.locate(path, tag) or folder.locate(path, tag)
        if folder.is_universal(location.folder):
            raise NotFoundError(f"{location.folder} is a universal checkpoint.")
        return location

    def read(self, path: Path, location: Location, hints: Hints) -> DeepSpeedCheckpoint:
        """Reads every rank's index, and checks that they make one save."""
        checkpoint = native_read.read(location, folder.list_save(location), hints)
        return neutral.checked_and_completed(checkpoint, path, hints.tag, location)

    def kept_ranks(self, checkpoint: DeepSpeedCheckpoint, target: Target[ReshapeOptions]) -> KeptRanks:
        """TP ranks are kept at the same TP. DP ranks are kept at the same topology, and only at stage 3."""
        topology = retarget.topology_for(checkpoint, target.options)
        stays_at_stage_3 = target.options.get("zero_stage") in (None, 3)  # only there has each DP rank a model file
        keeps_tp = topology.tp == checkpoint.topology.tp
        keeps_dp = topology == checkpoint.topology and stays_at_stage_3
        return KeptRanks(tp=keeps_tp, dp=keeps_dp)

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target) -> LaidOut:
        """Plans a save directory. A model that no run saved becomes the first save of a new run."""
        if isinstance(checkpoints[0].native, SaveLayout):
            return save_directory.lay_out(checkpoints, target)
        if checkpoints[0].architecture:
            return imported.lay_out(checkpoints[0], target)
        return adopted.lay_out(checkpoints[0], target)


FORMAT: Format = NativeFormat()
