"""Every format, by name. A format's code is imported only once it is needed."""

from __future__ import annotations

import contextvars
from importlib import import_module
from pathlib import Path

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.errors import NotFoundError, well_formed
from megatron_ext.formats.protocol import Format, Hints

NATIVE = "native"
UNIVERSAL = "universal"
HUGGING_FACE = "huggingface"
STATE_DICT = "state_dict"
PEFT = "peft"

# Each module has a FORMAT. A source is offered to them in this order.
_MODULES = {
    NATIVE: "deepspeed.native_format",
    UNIVERSAL: "deepspeed.universal_format",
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


def find(path: Path, tag: str | None) -> tuple[Format, Location]:
    """The format of what `path` leads to, and where it lies. If none knows it, the first one's complaint is raised."""
    complaints = []
    for name in _MODULES:
        candidate = named(name)
        try:
            return candidate, candidate.find(path, tag)
        except NotFoundError as complaint:
            complaints.append(complaint)
    raise complaints[0]


def read(path: Path, hints: Hints) -> Checkpoint:
    """Opens a checkpoint in whichever format it is."""
    # The markers that lead to it are not among its files, since a running job may move on to its next save. So they
    # are read in an empty context, in which storage keeps no record of first reads.
    source_format, location = contextvars.Context().run(find, path, hints.tag)
    with well_formed(location.folder):
        checkpoint = source_format.read(path, location, hints)
    if location.note:
        return checkpoint.noting(location.note)
    return checkpoint
