"""A model's weights under their own names, in one file or in shards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.dtypes import dtype_named
from megatron_ext.core.errors import CheckpointError, NotFoundError
from megatron_ext.core.plan import Plan
from megatron_ext.formats.protocol import Hints, KeptRanks, LaidOut, Target
from megatron_ext.options import ExportOptions
from megatron_ext.trainers import model_folder
from megatron_ext.transforms import tensor_parallel


class StateDictFormat:
    name = "state_dict"

    def find(self, path: Path, tag: str | None) -> Location:
        if not weight_files.is_one(path):
            raise NotFoundError(f"{path} holds no state_dict.")
        return Location(path)

    def read(self, path: Path, location: Location, hints: Hints) -> Checkpoint:
        return model_folder.read(self.name, location.folder, hints.check_crc)

    def by_role(self, checkpoint: Checkpoint) -> Checkpoint:
        folder = checkpoint.location.folder
        raise CheckpointError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")

    def kept_ranks(self, checkpoint: Checkpoint, target: Target[ExportOptions]) -> KeptRanks:
        tensor_parallel.check(checkpoint, 1, "export")
        return KeptRanks()

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ExportOptions]) -> LaidOut:
        (checkpoint,) = checkpoints
        options, plan = target.options, Plan()
        dtype = dtype_named(options["dtype"])
        values = {name: replace(p, states={p.best: p.states[p.best]}) for name, p in checkpoint.parameters.items()}
        entries = model_folder.entries(tensor_parallel.coarsened(replace(checkpoint, parameters=values)), dtype)
        model_folder.lay_out(entries, options["format"], options["max_shard_size"], plan)
        return LaidOut(plan, checkpoint.noting(*model_folder.precision_note(checkpoint, dtype)))


FORMAT = StateDictFormat()
