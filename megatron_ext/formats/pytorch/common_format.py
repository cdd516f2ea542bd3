"""What the two formats do alike. formats/protocol.py describes each method."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.containers.dcp import read as dcp
from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.problems import Fault, FaultKind
from megatron_ext.formats.comparable import Comparable, RunState
from megatron_ext.formats.description import Description, Fit
from megatron_ext.formats.protocol import Hints, KeptRanks, Target
from megatron_ext.formats.pytorch import finding, read, torchtitan, write
from megatron_ext.formats.pytorch.layout import GENERATORS, Form, TorchCheckpoint, TorchLayout
from megatron_ext.storage import folders
from megatron_ext.trainers import torch_optimizer
from megatron_ext.transforms import tensor_parallel


def _further_tensors(checkpoint: TorchCheckpoint) -> dict[str, Parameter]:
    tensors = checkpoint.native.further_tensors
    return {".".join(map(str, path)): Parameter.of_parts({WHOLE: tensor}) for path, tensor in tensors.items()}


class PyTorchFormat:
    """A model's state_dict and an optimizer's. A format adds its `forms`, its `options` and `lay_out`."""

    name: str
    forms: tuple[Form, ...]
    takes_several_models = False
    takes_roles = False

    def is_save(self, path: Path) -> bool:
        """By the names of its files."""
        return finding.form_of(path) in self.forms

    def find(self, path: Path, tag: str | None) -> Location:
        """Takes the save's own folder, or Lightning's file."""
        return finding.locate(path, tag, self.forms)

    def read(self, path: Path, location: Location, hints: Hints) -> TorchCheckpoint:
        """Reads the index, the optimizer's counts, and the tensors that may be tied."""
        return read.read(self.name, location, hints)

    def by_role(self, checkpoint: TorchCheckpoint) -> Checkpoint:
        """Gives torchtitan's Llama the names that transformers has. Any other model has those already, or its own."""
        if checkpoint.trainer == torchtitan.TRAINER:
            return torchtitan.as_transformers(checkpoint)
        return checkpoint

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Either format takes the other's as it is."""
        return isinstance(checkpoint.native, TorchLayout)

    def portable(self, checkpoint: TorchCheckpoint) -> Checkpoint:
        """The reader has filled in the neutral fields already."""
        if names := list(_further_tensors(checkpoint)):
            why = Note.of("further-tensors-left-out", names=names)
            checkpoint = checkpoint.losing(Loss(LossName.FROZEN_WEIGHTS, why))
        return checkpoint.without_native()

    def kept_ranks(self, checkpoint: Checkpoint, target: Target) -> KeptRanks:
        """Keeps none, since each tensor is saved once."""
        tensor_parallel.check(checkpoint, 1, "convert")
        return KeptRanks()

    def tensor_files(self, location: Location) -> list[Path]:
        """Those of the DCP folders, and the torch and safetensors files beside them."""
        if location.file:
            return [location.file]
        files = [path for path in folders.entries(location.folder) if path.suffix in weight_files.SUFFIXES]
        for folder in finding.dcp_folders(location):
            files += dcp.files_in(folder)
        return files

    def is_alike_on_all_ranks(self, path: Path) -> bool:
        """No: verl's differ in their shards."""
        return False

    def other_engines(self, path: Path, tag: str | None, location: Location) -> list[Path]:
        """None: a save is read for one model."""
        return []

    def faults(self, checkpoint: TorchCheckpoint) -> list[Fault]:
        """An optimizer from another save."""
        if checkpoint.optimizer and checkpoint.optimizer.conflict:
            return [Fault(FaultKind.STRUCTURE, str(checkpoint.location.folder), checkpoint.optimizer.conflict)]
        return []

    def unchecked(self, checkpoint: TorchCheckpoint) -> list[Note]:
        """Data files from another step of the same job."""
        return [Note.of("unchecked-data-files")] if checkpoint.native.form == Form.SHARDED else []

    def describe(self, checkpoint: TorchCheckpoint, gpus: int | None) -> Description:
        """The form of the save. It has whole tensors, which any number of GPUs can share out."""
        form = checkpoint.native.form
        fits = None
        if gpus is not None:
            divides = (checkpoint.progress.global_batch or gpus) % gpus == 0
            nbytes = write.bytes_per_gpu(checkpoint, gpus)
            fits = [Fit(tp=1, pp=1, dp=gpus, ep=1, bytes_per_gpu=nbytes, batch_divides=divides)]
        return Description(
            model={"family": "plain"},
            valid_degrees={"tp": [1], "pp": [1], "ep": [1]},
            bytes_per_gpu=write.bytes_per_gpu(checkpoint, 1 if form == Form.UNSHARDED else checkpoint.topology.dp),
            fits=fits,
            backend=form.value,
            consumed_samples=checkpoint.progress.samples,
            optimizer_step=max(torch_optimizer.step_counts(checkpoint).values(), default=None),
        )

    def comparable(self, checkpoint: TorchCheckpoint) -> Comparable:
        """With the sharded tensors that lie beside the model."""
        return Comparable(replace(checkpoint, parameters=checkpoint.parameters | _further_tensors(checkpoint)))

    def run_state(self, checkpoint: TorchCheckpoint) -> RunState:
        """An optimizer whose entries have no names is compared file by file."""
        state = replace(RunState.of_portable(checkpoint), keys_by_dp_rank=(GENERATORS,))
        if not checkpoint.unusable_optimizer:
            return state
        files = {path.name: path for path in checkpoint.native.optimizer_files}
        return replace(state, side_files={**state.side_files, **files})
