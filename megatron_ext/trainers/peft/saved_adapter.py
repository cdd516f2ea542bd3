"""The frozen weights that only the adapter file beside a Trainer checkpoint holds.

The DeepSpeed save leaves frozen weights out. But PEFT puts the embedding and the head into its own file if the
vocabulary was resized, or if the embedding has an adapter, and their new rows exist nowhere else.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Edited
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Tensor, cast
from megatron_ext.engine import piecewise
from megatron_ext.engine.scan import Scan
from megatron_ext.storage import folders
from megatron_ext.trainers.peft import config, names


def frozen_weights(checkpoint: Checkpoint, adapter: str) -> dict[str, Tensor]:
    """By their names in the file. Under stage 3 the file may hold empty placeholders, which are left out."""
    folder = config.saved_folder(checkpoint, adapter)
    if folder is None or not folders.is_file(folder / config.WEIGHTS):
        return {}
    trained = set()
    for name in checkpoint.state_dict_names():
        addition = names.added(name)
        if addition:
            trained.add(addition.name_in_file)
        elif checkpoint.parameters[checkpoint.aliases.get(name, name)].kind == Kind.TRAINABLE:
            trained.add(names.in_file(name))

    tensors, _ = weight_files.read(folder / config.WEIGHTS)
    frozen = {}
    for name, tensor in tensors.items():
        is_pefts_own = ".lora_" in name or f".{names.SAVED_MODULE}." in name
        if name not in trained and not is_pefts_own and len(tensor.shape) > 0 and tensor.numel:
            frozen[name] = tensor
    return frozen


def of_all_adapters(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The `frozen_weights` in any adapter's file."""
    tensors: dict[str, Tensor] = {}
    for adapter in names.adapters_in(checkpoint):
        tensors |= frozen_weights(checkpoint, adapter)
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
            parameters[owner] = Parameter(Kind.FROZEN, Opaque((tensor.shape,)), {WEIGHT: Replicas.of({WHOLE: tensor})})
    return replace(checkpoint, parameters=parameters)
