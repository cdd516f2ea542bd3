"""A transformers state_dict to logical parameters and back. One list of slots serves both ways."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.dtypes import Array, epsilon, is_float
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Shape, with_dim
from megatron_ext.core.placement import Sliced
from megatron_ext.core.tensors import Same, Tensor, Transposed, Value, merge
from megatron_ext.engine.reader import Reader
from megatron_ext.models.huggingface import Family, Module

EMBEDDING = "embedding.word_embeddings.weight"


@dataclass(frozen=True)
class Slot:
    """A transformers tensor, and the parts of a parameter that it holds."""

    name: str
    neutral: str
    placement: Sliced  # in transformers' orientation
    transposed: bool


def _slot(module: Module, name: str, neutral: str, parts: Mapping[str, Shape], heads: int) -> Slot:
    shapes = [parts[part] for part in module.parts]
    dim = int(module.transposed and len(shapes[0]) == 2)
    whole = with_dim(shapes[0], 0, sum(shape[0] for shape in shapes))
    sizes = tuple((part, shape[0]) for part, shape in zip(module.parts, shapes))
    return Slot(
        name, neutral, Sliced(whole[::-1] if dim else whole, dim, sizes, heads if module.by_head else 1), bool(dim)
    )


def slots(architecture: Architecture, family: Family) -> Iterator[Slot]:
    for neutral, parts in architecture.tensors().items():
        path, _, leaf = neutral.rpartition(".")
        layer = path.split(".")[1] if path.startswith("layers.") else ""
        if path == "head":
            yield _slot(Module("", ""), f"{family.heads[0]}.{leaf}", neutral, parts, 1)
        for module in family.modules:
            if module.canonical.format(layer) == path:
                yield _slot(
                    module, f"{family.prefix}{module.name.format(layer)}.{leaf}", neutral, parts, architecture.heads
                )


def frequencies(architecture: Architecture) -> Array:
    """The rotary inv_freq buffer."""
    width = int(architecture.head_dim * architecture.rotary_fraction)
    return np.asarray(1 / np.float32(architecture.rotary_base) ** (np.arange(0, width, 2, dtype=np.float32) / width))


def check_frequencies(name: str, tensor: Tensor, architecture: Architecture) -> None:
    """The buffer is dropped because it follows from the settings. That must be so."""
    expected = frequencies(architecture)
    with Reader() as reader:
        fits = tensor.shape == expected.shape and is_float(tensor.dtype)
        # Published files often hold values that once passed through 16 bits.
        tolerance = max(epsilon(tensor.dtype), 2.0**-7) if fits else 0
        if not fits or not np.allclose(tensor.read(reader).astype(np.float64), expected, tolerance, 1e-7):
            raise CheckpointError(
                f"{name} does not follow from a rotary base of {architecture.rotary_base} over "
                f"{architecture.rotary_fraction} of each head. Correct those settings."
            )


def read(tensors: Mapping[str, Tensor], architecture: Architecture, family: Family) -> dict[str, Value]:
    """By neutral name. Every tensor must be used, or follow from the config."""
    left = dict(tensors)
    values: dict[str, dict[str, Tensor]] = {}
    heads = [f"{head}.weight" for head in family.heads]
    for slot in slots(architecture, family):
        spellings = [slot.name, slot.name.removeprefix(family.prefix)]
        spellings += heads if slot.neutral == "head.weight" or (slot.neutral == EMBEDDING and architecture.tied) else []
        copies = [left.pop(name) for name in dict.fromkeys(spellings) if name in left]
        if not copies:
            raise CheckpointError(f"The model has no {slot.name}, which its config calls for. It has {some(left)}.")
        for copy in copies:
            if not is_float(copy.dtype):
                raise CheckpointError(f"{slot.name} is quantised ({copy.dtype.name}). Give the unquantised model.")
            if (copy.shape, copy.dtype) != (slot.placement.shape, copies[0].dtype):
                raise CheckpointError(
                    f"{slot.name} is {copy.dtype.name} {list(copy.shape)}, and the config calls for "
                    f"{list(slot.placement.shape)}. Check that both are of one model."
                )
        complaint = f"The config ties {heads[0]} to {slot.name}, but they differ. Set tie_word_embeddings to false."
        parts = merge(slot.placement, [copies[0] if len(copies) == 1 else Same(copies, complaint)])
        values.setdefault(slot.neutral, {}).update(
            {p: Transposed(t) if slot.transposed else t for p, t in parts.items()}
        )
    for name in [name for name in left if re.fullmatch(family.derived, name)]:
        if name.endswith("inv_freq"):
            check_frequencies(name, left[name], architecture)
        del left[name]
    if left:
        raise CheckpointError(f"{family.architecture} has no place for {some(left)}, and nothing is dropped unasked.")
    return dict(values)


def entries(values: Mapping[str, Value], architecture: Architecture, family: Family) -> dict[str, Entry]:
    found = {}
    for slot in slots(architecture, family):
        parts = {part: values[slot.neutral][part] for part in slot.placement.parts}
        found[slot.name] = Entry({p: Transposed(t) if slot.transposed else t for p, t in parts.items()}, slot.placement)
    return found
