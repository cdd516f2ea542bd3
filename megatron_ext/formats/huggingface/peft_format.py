"""The adapter folder that PeftModel.save_pretrained writes and from_pretrained loads."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from megatron_ext.containers import safetensors
from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.dtypes import DType, dtype_named, is_float
from megatron_ext.core.errors import CheckpointError, NotFoundError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind
from megatron_ext.core.plan import Plan, ResultKind
from megatron_ext.core.tensors import cast
from megatron_ext.formats.huggingface import export_hf, hf_files
from megatron_ext.formats.protocol import Format, Hints, LaidOut, Target
from megatron_ext.formats.weights_alone import WeightsAlone
from megatron_ext.options import ExportOptions
from megatron_ext.storage import folders
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.peft import config, names, saved_adapter

_CHANGED_BY_TRAINING = (".running_mean", ".running_var", ".num_batches_tracked")  # BatchNorm's, though it is frozen


class PeftFormat(WeightsAlone):
    """One adapter's tensors, with its adapter_config.json."""

    name = "peft"

    def find(self, path: Path, tag: str | None) -> Location:
        """Takes a folder that has both."""
        if not folders.is_file(path / config.CONFIG) or not folders.is_file(path / config.WEIGHTS):
            raise NotFoundError(f"{path} holds no adapter.")
        return Location(path / config.WEIGHTS)

    def read(self, path: Path, location: Location, hints: Hints) -> Checkpoint:
        """Reads the names and shapes of the tensors."""
        return model_folder.read(self.name, location.folder, hints.check_crc)

    def by_role(self, checkpoint: Checkpoint) -> Checkpoint:
        """Refuses, since an adapter is no whole model."""
        raise CheckpointError(f"{checkpoint.location.folder} is an adapter. Merge it into its base model first.")

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ExportOptions]) -> LaidOut:
        """Plans the folder, with all that the run has trained."""
        (checkpoint,) = checkpoints
        options = target.options
        adapter = names.chosen_adapter(checkpoint, options.get("adapter"))
        adapter_config = config.read(checkpoint, adapter, options.get("adapter_config"))
        entries = _entries(checkpoint, adapter_config, dtype_named(options["dtype"]))

        plan = Plan(replaces=_exported_adapter, markers=[config.CONFIG])
        views = {name: plan.shard(entry.value, entry.placement) for name, entry in entries.items()}
        plan.add(config.WEIGHTS, safetensors.archive(views))
        hf_files.write_json(plan, config.CONFIG, {**adapter_config.settings, "inference_mode": True})
        side_files = hf_files.gather(options.get("tokenizer"), None, export_hf.trainer_folder(checkpoint))
        hf_files.write(plan, side_files, {})

        others = set(names.adapters_in(checkpoint)) - {adapter}
        if others:
            checkpoint = checkpoint.noting(Note.of("other-adapters-left-out", adapters=sorted(others)))
        return LaidOut(plan, checkpoint.also_reading(adapter_config.path, *side_files.values()))


def _entries(checkpoint: Checkpoint, adapter: config.AdapterConfig, dtype: DType) -> dict[str, Entry]:
    """The adapter's own tensors, and those of the model that training has changed or resized, such as biases."""
    checkpoint = saved_adapter.with_frozen_matrices(checkpoint, adapter)
    _refuse_trained_outside(checkpoint)
    entries = {}
    for name, entry in model_folder.entries(checkpoint, dtype).items():
        addition = names.added(name)
        is_trained = checkpoint.parameters[checkpoint.aliases.get(name, name)].kind == Kind.TRAINABLE
        if addition is None:
            if is_trained or name.endswith(_CHANGED_BY_TRAINING):
                entries[names.in_file(name)] = entry
        elif addition.adapter == adapter.name:
            is_tied_delta = addition.part == names.TOKENS and name in checkpoint.aliases  # PEFT stores it once
            if not is_tied_delta:
                entries[addition.name_in_file] = entry
    for name, tensor in saved_adapter.frozen_weights(checkpoint, adapter.name, adapter).items():
        entries.setdefault(name, Entry.of(cast(tensor, dtype, name) if is_float(tensor.dtype) else tensor))
    return entries


def _refuse_trained_outside(checkpoint: Checkpoint) -> None:
    outside = names.outside_the_model(checkpoint.parameters)
    if trained := [name for name in outside if checkpoint.parameters[name].kind == Kind.TRAINABLE]:
        raise CheckpointError(
            f"{some(trained)} was trained too, and lies outside the PEFT model. Leave it out with --drop, or use "
            "--format safetensors."
        )


def _exported_adapter(files: Collection[str]) -> ResultKind:
    """What an adapter's folder replaces. A model's weights beside it would be loaded in place of the base's."""
    return ResultKind(
        "exported adapter",
        _holds_exported_adapter,
        own_files=model_folder.ADAPTER_FILES,
        shadows=model_folder.WEIGHT_FILES,
    )


def _holds_exported_adapter(folder: Path) -> bool:
    return folders.is_file(folder / config.CONFIG) and not folders.exists(folder / "latest")


FORMAT: Format = PeftFormat()
