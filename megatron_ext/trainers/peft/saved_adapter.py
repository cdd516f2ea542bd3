"""The frozen weights that only the adapter file beside a Trainer checkpoint holds.

The DeepSpeed save leaves frozen weights out. But PEFT puts the embedding and the head into its own file if the
vocabulary was resized, or if the embedding has an adapter, and their new rows exist nowhere else.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Edited
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Tensor, cast
from megatron_ext.engine import piecewise
from megatron_ext.engine.scan import Scan
from megatron_ext.storage import folders
from megatron_ext.trainers.peft import config, names
from megatron_ext.trainers.peft.config import AdapterConfig

_OTHER_MATRIX = {
    "lora_A": "lora_B",
    "lora_B": "lora_A",
    "lora_embedding_A": "lora_embedding_B",
    "lora_embedding_B": "lora_embedding_A",
}


def _in_file(checkpoint: Checkpoint, adapter: str, given: AdapterConfig | None) -> dict[str, Tensor]:
    """The tensors of the file beside the checkpoint, or else beside the `given` config.

    Under stage 3 it may hold empty placeholders, which are left out.
    """
    folder = config.saved_folder(checkpoint, adapter)
    if folder is None and given and given.name == adapter:
        folder = given.path.parent
    if folder is None or not folders.is_file(folder / config.WEIGHTS):
        return {}
    tensors, _ = weight_files.read(folder / config.WEIGHTS)
    return {name: tensor for name, tensor in tensors.items() if tensor.shape and tensor.numel}


def _frozen(tensor: Tensor) -> Parameter:
    return Parameter(Kind.FROZEN, Opaque((tensor.shape,)), {WEIGHT: Replicas.of({WHOLE: tensor})})


def with_frozen_matrices(checkpoint: Checkpoint, adapter: AdapterConfig) -> Checkpoint:
    """With the other matrix of each pair of which the job trains only one, as LoRA-FA and MiCA do."""
    in_file = _in_file(checkpoint, adapter.name, adapter)
    parameters = dict(checkpoint.parameters)
    for name in checkpoint.parameters:
        addition = names.added(name)
        if addition is None or addition.adapter != adapter.name or addition.part not in _OTHER_MATRIX:
            continue
        other = addition._replace(part=_OTHER_MATRIX[addition.part])
        other_name = name.replace(f".{addition.part}.", f".{other.part}.")
        if other_name in parameters or addition.rest == ".bias":
            continue
        if other.name_in_file not in in_file:
            raise CheckpointError(
                f"The adapter's {other_name} was frozen, and never saved. "
                f"Nor is it in an {config.WEIGHTS} beside the {config.CONFIG}. Put the job's own there."
            )
        parameters[other_name] = _frozen(in_file[other.name_in_file])
    return replace(checkpoint, parameters=parameters)


def frozen_weights(checkpoint: Checkpoint, adapter: str, given: AdapterConfig | None) -> dict[str, Tensor]:
    """The model's own, by their names in the file."""
    trained = set()
    for name in checkpoint.state_dict_names():
        addition = names.added(name)
        if addition:
            trained.add(addition.name_in_file)
        elif checkpoint.parameters[checkpoint.aliases.get(name, name)].kind == Kind.TRAINABLE:
            trained.add(names.in_file(name))

    frozen = {}
    for name, tensor in _in_file(checkpoint, adapter, given).items():
        is_pefts_own = ".lora_" in name or f".{names.SAVED_MODULE}." in name
        if name not in trained and not is_pefts_own:
            frozen[name] = tensor
    return frozen


def of_all_adapters(checkpoint: Checkpoint, given: AdapterConfig | None = None) -> dict[str, Tensor]:
    """The `frozen_weights` in any adapter's file."""
    tensors: dict[str, Tensor] = {}
    for adapter in names.adapters_in(checkpoint):
        tensors |= frozen_weights(checkpoint, adapter, given)
    return tensors


def after_edit(checkpoint: Checkpoint, unedited: Checkpoint) -> Checkpoint:
    """An edit of the model leaves the adapter's file behind. That is a loss if it holds frozen weights."""
    if checkpoint.edited != Edited.MODEL:
        return checkpoint
    saved = {names.in_file(name) for name in unedited.state_dict_names()}
    only_there = [name for name in of_all_adapters(unedited) if name not in saved]
    if not only_there:
        return checkpoint
    return checkpoint.losing(Loss(LossName.FROZEN_WEIGHTS, Note.of("frozen-only-in-adapter-file", names=only_there)))


def _is_changed(from_base: Tensor, saved: Tensor) -> bool:
    """Whether the job did more to the base's weight than round it."""
    if from_base.shape != saved.shape:
        return True
    scan = Scan(threads=1)
    with scan.reader() as reader:
        return piecewise.whole_gap([cast(from_base, saved.dtype), saved], reader).count > 0


def with_changed_weights(checkpoint: Checkpoint, saved: Mapping[str, Tensor]) -> Checkpoint:
    """With the `saved` weights in the place of those from the base, where the job has resized or set them."""
    parameters = dict(checkpoint.parameters)
    for name in checkpoint.state_dict_names():
        tensor = saved.get(names.in_file(name))
        owner = checkpoint.aliases.get(name, name)
        if tensor is None or parameters[owner].kind != Kind.FROZEN or not parameters[owner].holds_numbers:
            continue
        if _is_changed(parameters[owner].whole(WEIGHT), tensor):
            parameters[owner] = _frozen(tensor)
    return replace(checkpoint, parameters=parameters)
