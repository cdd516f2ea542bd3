"""Every format, by name. A format's code is imported only once it is needed."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.errors import NotFoundError, well_formed
from megatron_ext.formats.protocol import Format, Hints

NATIVE, UNIVERSAL, HUGGING_FACE, STATE_DICT = "native", "universal", "huggingface", "state_dict"

# Each module has a FORMAT. A source is offered to them in this order.
_MODULES = {
    NATIVE: "deepspeed.native_format",
    UNIVERSAL: "deepspeed.universal_format",
    HUGGING_FACE: "huggingface.format",
    STATE_DICT: "state_dict.format",
}


def named(name: str) -> Format:
    """The format of this name."""
    found: Format = import_module(f"megatron_ext.formats.{_MODULES[name]}").FORMAT
    return found


def find(path: Path, tag: str | None) -> tuple[Format, Location]:
    """The format of what `path` leads to, and where it lies. If none knows it, the first one's complaint is raised."""
    complaints = []
    for name in _MODULES:
        try:
            return named(name), named(name).find(path, tag)
        except NotFoundError as complaint:
            complaints.append(complaint)
    raise complaints[0]


def read(path: Path, hints: Hints) -> Checkpoint:
    """Opens a checkpoint in whichever format it is."""
    source_format, location = find(path, hints.tag)
    with well_formed(location.folder):
        checkpoint = source_format.read(path, location, hints)
    return checkpoint.noting(location.note) if location.note else checkpoint
