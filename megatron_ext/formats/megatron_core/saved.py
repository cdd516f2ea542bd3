"""What the files of one iteration hold, whichever of the two containers they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.tensors import Tensor
from megatron_ext.formats.megatron_core.buffers import Buffer, BufferPlace
from megatron_ext.formats.megatron_core.layout import Args, Objects, Sharding

Copies = list[list[Tensor]]  # of a whole tensor: for each stage that holds it, those of its TP ranks


@dataclass
class Saved:
    """Tensors are whole, and go by the names in trainers/megatron/core_names.py."""

    common: dict[str, Any]
    args: Args
    files: list[Path]
    weights: dict[str, Copies] = field(default_factory=dict)
    stacks_layers: bool = True
    objects: Objects = field(default_factory=dict)
    generators: Objects = field(default_factory=dict)

    sharding: Sharding | None = None
    optimizers: list[dict[str, Any]] = field(default_factory=list)  # what each saved besides its tensors
    states: dict[str, dict[str, Copies]] = field(default_factory=dict)  # by parameter, where the files name them
    buffers: dict[BufferPlace, Buffer] = field(default_factory=dict)  # where they do not
    unusable: Note | None = None  # why the optimizer's tensors cannot be read


def args_in(common: dict[str, Any], given: Args) -> dict[str, Any]:
    """The run's arguments, with the user's on top."""
    saved = common.get("args")
    saved = saved.state if isinstance(saved, Record) else saved
    args = {**(saved or {}), **given}
    if "num_key_value_heads" in given:
        args |= {"group_query_attention": True, "num_query_groups": given["num_key_value_heads"]}
    if "num_attention_heads" not in args:
        raise CheckpointError(
            "The checkpoint has no 'args', as one of NeMo or Megatron-Bridge has not. Give the model's settings with "
            "--arg, starting with --arg num_attention_heads=N."
        )
    return args


def optimizers_in(entry: Any) -> Iterator[dict[str, Any]]:
    """Those of the common state's 'optimizer'. Several are in a list, or under their numbers."""
    if isinstance(entry, dict) and entry and all(type(key) is int for key in entry):
        entry = list(entry.values())
    for optimizer in entry if isinstance(entry, list) else [entry]:
        if isinstance(optimizer, dict):
            yield optimizer
