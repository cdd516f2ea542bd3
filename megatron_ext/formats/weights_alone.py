"""What the formats share that hold a model's weights and no run. formats/protocol.py describes each method."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Location, ModelConfig
from megatron_ext.core.notes import Note
from megatron_ext.core.problems import Fault
from megatron_ext.formats.comparable import Comparable, RunState
from megatron_ext.formats.description import Description, Fit
from megatron_ext.formats.protocol import KeptRanks, Target
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder
from megatron_ext.transforms import tensor_parallel


class WeightsAlone:
    """Whole tensors under transformers' file names. A format adds `find`, `read`, `by_role` and `lay_out`."""

    options: Collection[str] = ()
    takes_several_models = False
    takes_roles = False

    def is_save(self, path: Path) -> bool:
        """No: no run saved it."""
        return False

    def portable(self, checkpoint: Checkpoint) -> Checkpoint:
        """It has nothing native."""
        return checkpoint

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """It takes the weights of any checkpoint as they are."""
        return True

    def kept_ranks(self, checkpoint: Checkpoint, target: Target) -> KeptRanks:
        """There are no ranks to keep, so every tensor must be one that can be made whole."""
        tensor_parallel.check(checkpoint, 1, "export")
        return KeptRanks()

    def tensor_files(self, location: Location) -> list[Path]:
        """The shards, without their index."""
        files, _ = weight_files.shard_files(location.folder)
        return [path for path in files if path.suffix != ".json"]

    def is_alike_on_all_ranks(self, path: Path) -> bool:
        """No: each shard has other tensors."""
        return False

    def other_engines(self, path: Path, tag: str | None, location: Location) -> list[Path]:
        """None: a folder holds one model."""
        return []

    def faults(self, checkpoint: Checkpoint) -> list[Fault]:
        """None: reading has checked the shards against their index."""
        return []

    def unchecked(self, checkpoint: Checkpoint) -> list[Note]:
        """Nothing that is particular to these files."""
        return []

    def describe(self, checkpoint: Checkpoint, gpus: int | None) -> Description:
        """Nothing says how to split the model, so each GPU would hold all of it."""
        nbytes = sum(parameter.numel * parameter.dtype().itemsize for parameter in checkpoint.parameters.values())
        fits = None
        if gpus is not None:
            fits = [Fit(tp=1, pp=1, dp=gpus, ep=1, bytes_per_gpu=nbytes, batch_divides=True)]
        return Description(
            model={"family": "plain"},
            valid_degrees={"tp": [1], "pp": [1], "ep": [1]},
            bytes_per_gpu=nbytes,
            fits=fits,
        )

    def comparable(self, checkpoint: Checkpoint) -> Comparable:
        """A file that the user named by itself is still described by the config.json beside it."""
        path = checkpoint.location.folder
        config_path = path.parent / model_folder.CONFIG
        if folders.is_file(path) and folders.is_file(config_path):
            checkpoint = replace(checkpoint, config=ModelConfig((config_path,), partial(read_json, config_path)))
        return Comparable(checkpoint)

    def run_state(self, checkpoint: Checkpoint) -> RunState:
        """Empty: no run saved it."""
        return RunState()
