"""Every format, by name. A format's code is imported only once it is needed."""

from __future__ import annotations

import contextvars
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.errors import CheckpointError, DamagedError, NotFoundError, some, well_formed
from megatron_ext.core.notes import Note
from megatron_ext.formats import search
from megatron_ext.formats.protocol import Format, Hints
from megatron_ext.storage import folders
from megatron_ext.storage.destination import UNFINISHED
from megatron_ext.storage.remote import RemotePath
from megatron_ext.trainers.wrappers import recognition

NATIVE = "native"
UNIVERSAL = "universal"
MEGATRON_CORE = "megatron-core"
DCP = "dcp"
TORCH = "torch"
HUGGING_FACE = "huggingface"
STATE_DICT = "state_dict"
PEFT = "peft"

# Each module has a FORMAT. A source is offered to them in this order.
_MODULES = {
    NATIVE: "deepspeed.native_format",
    UNIVERSAL: "deepspeed.universal_format",
    MEGATRON_CORE: "megatron_core.format",
    DCP: "pytorch.dcp_format",
    TORCH: "pytorch.torch_format",
    HUGGING_FACE: "huggingface.format",
    STATE_DICT: "state_dict.format",
    PEFT: "huggingface.peft_format",
}


def named(name: str) -> Format:
    """The format of this name."""
    module = import_module(f"megatron_ext.formats.{_MODULES[name]}")
    its_format: Format = module.FORMAT
    return its_format


def format_of(checkpoint: Checkpoint) -> Format:
    """The format that read this checkpoint."""
    return named(checkpoint.format)


def format_to_resume(checkpoint: Checkpoint) -> Format:
    """The format in which the trainer that saved this checkpoint loads one for a given topology."""
    return named(NATIVE) if checkpoint.format == UNIVERSAL else format_of(checkpoint)


def format_of_trainer(trainer: str) -> Format:
    """The format that one of the Megatron trainers loads."""
    return named(MEGATRON_CORE if trainer == MEGATRON_CORE else NATIVE)


def is_save(path: Path) -> bool:
    """Whether a run saved this, in any format."""
    return any(named(name).is_save(path) for name in _MODULES)


def _as_given(path: Path, tag: str | None) -> tuple[Format, Location]:
    """Asks first the formats whose save the path or its tag is. If none knows it, the first complaint is raised."""
    places = [path] if tag is None else [path, path / tag]
    if not named(NATIVE).is_save(path):
        for name in _MODULES:
            if any(map(named(name).is_save, places)):
                with suppress(NotFoundError):
                    return named(name), named(name).find(path, tag)
    complaints = []
    for name in _MODULES:
        try:
            return named(name), named(name).find(path, tag)
        except NotFoundError as complaint:
            complaints.append(complaint)
    raise complaints[0]


def find(path: Path, tag: str | None) -> tuple[Format, Location]:
    """The format of what `path` leads to, and where it lies. That may be the only or the newest save below it."""
    if tag is not None or is_save(path):
        return _as_given(path, tag)
    saves = search.saves_below(path, is_save)
    by_deepspeed = list(filter(named(NATIVE).is_save, saves))
    is_final_model = not by_deepspeed and weight_files.is_weights_path(path)  # as Trainer leaves it beside its saves
    if by_deepspeed == saves or is_final_model:  # DeepSpeed's may be the parts of one save, from several nodes
        return _as_given(path, tag)

    saves = recognition.newest(saves)
    if len(saves) > 1:
        raise CheckpointError(f"{path} holds {some(save.relative_to(path) for save in saves)}. Give one of them.")
    its_format, location = _as_given(saves[0], None)
    return its_format, replace(location, note=Note.of("save-chosen-without-latest", path=path, folder=saves[0]))


def _refuse_unfinished(location: Location) -> None:
    """In a bucket, a result grows under its own name."""
    if isinstance(location.folder, RemotePath):
        for folder in (location.folder, location.folder.parent):
            if folders.exists(folder / UNFINISHED):
                raise DamagedError(f"{folder} is still being written. If that command was stopped, run it again.")


def read(path: Path, hints: Hints) -> Checkpoint:
    """Opens a checkpoint in whichever format it is."""
    # The markers that lead to it are not among its files, since a running job may move on to its next save. So they
    # are read in an empty context, in which storage keeps no record of first reads.
    source_format, location = contextvars.Context().run(find, path, hints.tag)
    _refuse_unfinished(location)
    with well_formed(location.folder):
        checkpoint = source_format.read(path, location, hints)
    if location.note:
        return checkpoint.noting(location.note)
    return checkpoint
