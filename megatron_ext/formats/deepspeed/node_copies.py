"""The files that several nodes have of one save. The first node's are read, so the others' must agree with them.

Each copy is by another DP rank. They have the same weights, and may have buffers and client state of their own.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.containers.compare import differences
from megatron_ext.containers.state_dicts import views_of
from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.engine.piecewise import same_saved
from megatron_ext.formats.deepspeed import side_files
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.ranks import load_dict
from megatron_ext.formats.deepspeed.target import rank_state
from megatron_ext.formats.protocol import Hints
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json, same_bytes
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.wrappers import trainer_folder

# What all DP ranks have alike in a model file, besides their weights.
_COMMON_KEYS = (
    "global_steps",
    "global_samples",
    "skipped_steps",
    "iteration",
    "dp_world_size",
    "mp_world_size",
    "ds_version",
    "param_shapes",
    "lr_scheduler",
    "optimizer",
)
_OWN_TO_EACH_NODE = ("training_args.bin",)  # it records the process and the host


def check(location: Location, listing: Listing, hints: Hints) -> list[Loss]:
    """Refuses copies that are from two saves. Gives the loss of whatever else only a later node has."""
    if not location.other_nodes:
        return []
    model_files = {*listing.models.values(), *listing.stage3_models.values()}
    differing = []
    for copy, original in listing.copies.items():
        if original in model_files:
            differing += _check_model_file(original, copy, hints)
        else:
            _refuse_difference(original, copy, load_dict(original, hints), load_dict(copy, hints))
    for copy, original in side_files.copies(location).items():
        if not _side_files_agree(original, copy):
            differing.append(original.name)
    if not differing:
        return []
    return [Loss(LossName.RANK_STATE, Note.of("nodes-differ", names=list(dict.fromkeys(differing))))]


def _refuse_difference(original: Path, copy: Path, original_content: Any, copy_content: Any) -> None:
    for difference in differences(original_content, copy_content, same_saved):
        raise DamagedError(
            f"{original} and {copy} must agree, as two nodes' copies of one file, and do not ({difference}). "
            "Gather the folders of one save. If each is a save of its own, give one of them."
        )


def _check_model_file(original: Path, copy: Path, hints: Hints) -> list[str]:
    """Gives the buffers and the keys of client state in which the two differ."""
    first = load_dict(original, hints)
    second = load_dict(copy, hints)
    first_common, first_buffers = _common_and_buffers(first)
    second_common, second_buffers = _common_and_buffers(second)
    _refuse_difference(original, copy, first_common, second_common)

    differing = rank_state.differing_keys([first, second])
    for name, buffer in first_buffers.items():
        if any(differences(buffer, second_buffers.get(name), same_saved)):
            differing.append(name)
    return differing


def _common_and_buffers(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    common = {key: state.get(key) for key in _COMMON_KEYS}
    buffers = {}
    buffer_names = set(state.get("buffer_names") or ())
    if isinstance(state.get("module"), dict):
        for name, view in views_of(state["module"]).items():
            if name in buffer_names:
                buffers[name] = view
            else:
                common[f"module.{name}"] = view
    return common, buffers


def _side_files_agree(original: Path, copy: Path) -> bool:
    if original.name == trainer_folder.STATE_FILE:  # the rest of it has each node's own timings and rank
        _refuse_difference(original, copy, _trainer_step(original), _trainer_step(copy))
        return True
    if original.name in _OWN_TO_EACH_NODE:
        return True
    if model_folder.holds_weights(original):  # a further copy of the model, too large to be read here
        return folders.size_of(original) == folders.size_of(copy)
    if same_bytes(original, copy):
        return True
    if torch_read.zip_folder_name(original) is None or torch_read.zip_folder_name(copy) is None:
        return False
    return not any(differences(torch_read.load(original), torch_read.load(copy), same_saved))


def _trainer_step(path: Path) -> dict[str, Any]:
    return {"global_step": read_json(path, limits.TRAINER_STATE_BYTES).get("global_step")}
