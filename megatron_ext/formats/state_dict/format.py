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
from megatron_ext.formats.protocol import Format, Hints, LaidOut, Target
from megatron_ext.formats.weights_alone import WeightsAlone
from megatron_ext.options import ExportOptions
from megatron_ext.trainers import model_folder
from megatron_ext.transforms import tensor_parallel


def _with_best_state_alone(checkpoint: Checkpoint) -> Checkpoint:
    """Each parameter with only the state that is written: its master, or else its weight."""
    parameters = {}
    for name, parameter in checkpoint.parameters.items():
        parameters[name] = replace(parameter, states={parameter.best: parameter.states[parameter.best]})
    return replace(checkpoint, parameters=parameters)


class StateDictFormat(WeightsAlone):
    """Torch or safetensors files with no config.json."""

    name = "state_dict"

    def find(self, path: Path, tag: str | None) -> Location:
        """Takes one file, or a folder of shards."""
        if not weight_files.is_weights_path(path):
            raise NotFoundError(f"{path} holds no state_dict.")
        return Location(path)

    def read(self, path: Path, location: Location, hints: Hints) -> Checkpoint:
        """Reads the names and shapes of the tensors."""
        return model_folder.read(self.name, location.folder, hints.check_crc)

    def by_role(self, checkpoint: Checkpoint) -> Checkpoint:
        """Refuses, since only a config could tell the roles."""
        folder = checkpoint.location.folder
        raise CheckpointError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ExportOptions]) -> LaidOut:
        """Plans the weight files, with each tensor under the name that the source has for it."""
        (checkpoint,) = checkpoints
        options = target.options
        dtype = dtype_named(options["dtype"])
        weights = tensor_parallel.coarsened(_with_best_state_alone(checkpoint))
        plan = Plan()
        model_folder.lay_out(model_folder.entries(weights, dtype), options["format"], options["max_shard_size"], plan)
        return LaidOut(plan, checkpoint.noting(*model_folder.precision_note(checkpoint, dtype)))


FORMAT: Format = StateDictFormat()
