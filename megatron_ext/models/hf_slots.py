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
from megatron_ext.core.geometry import with_dim
from megatron_ext.core.placement import Sliced
from megatron_ext.core.tensors import Same, Tensor, Transposed, Value, merge
from megatron_ext.engine.reader import Reader
from megatron_ext.models import roles, rotary
from megatron_ext.models.family import Family, TensorSpec
from megatron_ext.models.roles import Role, RoleTensor


@dataclass(frozen=True)
class Slot:
    """A transformers tensor, and the parts of a parameter that it holds."""

    name: str
    role: Role
    neutral_name: str  # the parameter's
    placement: Sliced  # in transformers' orientation
    transposed: bool

    def turned(self, parts: Value) -> Value:
        """Parts in our orientation as transformers has them, or the other way round."""
        if not self.transposed:
            return parts
        return {part: Transposed(tensor) for part, tensor in parts.items()}


def _slot(row: TensorSpec, tensor: RoleTensor, architecture: Architecture, family: Family) -> Slot:
    name = f"{family.module_name(row).format(tensor.layer, tensor.expert)}.{tensor.leaf}"

    parts = list(tensor.parts) if row.part is None else [row.part]
    rows_by_part = {part: tensor.parts[part][0] for part in parts}
    shape = with_dim(tensor.parts[parts[0]], 0, sum(rows_by_part.values()))
    sizes = tuple(rows_by_part.items())
    groups = architecture.heads if row.by_head else 1

    transposed = row.transposed and len(shape) == 2
    placement = Sliced(shape[::-1], 1, sizes, groups) if transposed else Sliced(shape, 0, sizes, groups)
    return Slot(name, row.role, tensor.name, placement, transposed)


def slots(architecture: Architecture, family: Family) -> Iterator[Slot]:
    """Every tensor that transformers saves of such a model, in the model's order."""
    rows_by_role = {role: family.rows_for(role) for role in family.roles}
    for tensor in roles.tensors(family.roles, architecture):
        for row in rows_by_role[tensor.role]:
            yield _slot(row, tensor, architecture, family)


def _holds_frequencies(tensor: Tensor, expected: Array) -> bool:
    if tensor.shape != expected.shape or not is_float(tensor.dtype):
        return False
    with Reader() as reader:
        saved = tensor.read(reader).astype(np.float64)
    # Published files often hold values that once passed through 16 bits.
    tolerance = max(epsilon(tensor.dtype), 2.0**-7)
    return bool(np.allclose(saved, expected, rtol=tolerance, atol=1e-7))


def check_frequencies(name: str, tensor: Tensor, architecture: Architecture) -> None:
    """Refuses rotary frequencies that do not follow from the settings, since they are dropped on that ground."""
    if not _holds_frequencies(tensor, rotary.frequencies(architecture)):
        raise CheckpointError(
            f"{name} does not follow from a rotary base of {architecture.rotary_base} over "
            f"{architecture.rotary_fraction} of each head. Correct those settings."
        )


def _spellings(slot: Slot, architecture: Architecture, family: Family) -> list[str]:
    """The names under which a file may hold the slot's tensor."""
    names = [slot.name, slot.name.removeprefix(family.prefix)]
    serves_as_head = slot.role == roles.HEAD or (slot.role == roles.EMBEDDING and architecture.tied)
    if serves_as_head:
        names += [f"{head}.weight" for head in family.heads]
    return list(dict.fromkeys(names))


def _one_tensor(slot: Slot, copies: list[Tensor], family: Family) -> Tensor:
    """The slot's tensor, from all that the file holds under its names. They are compared once they are read."""
    for copy in copies:
        if not is_float(copy.dtype):
            raise CheckpointError(f"{slot.name} is quantised ({copy.dtype.name}). Give the unquantised model.")
        if copy.shape != slot.placement.shape or copy.dtype != copies[0].dtype:
            raise CheckpointError(
                f"{slot.name} is {copy.dtype.name} {list(copy.shape)}, and the config calls for "
                f"{list(slot.placement.shape)}. Check that both are of one model."
            )
    if len(copies) == 1:
        return copies[0]
    head = f"{family.heads[0]}.weight"
    return Same(copies, f"The config ties {head} to {slot.name}, but they differ. Set tie_word_embeddings to false.")


def is_derived(name: str, family: Family) -> bool:
    """Whether it is a buffer that follows from the config."""
    return family.derived_buffers is not None and re.fullmatch(family.derived_buffers, name) is not None


def _refuse_leftovers(unused: Mapping[str, Tensor], architecture: Architecture, family: Family) -> None:
    """Only buffers that follow from the config may be left over."""
    leftovers = []
    for name, tensor in unused.items():
        if not is_derived(name, family):
            leftovers.append(name)
        elif name.endswith(rotary.BUFFER):
            check_frequencies(name, tensor, architecture)
    if leftovers:
        raise CheckpointError(
            f"{family.model_class} has no place for {some(leftovers)}, and nothing is dropped unasked."
        )


def read(tensors: Mapping[str, Tensor], architecture: Architecture, family: Family) -> dict[str, Value]:
    """A transformers model's parameters by neutral name. Every tensor must be used, or follow from the config."""
    unused = dict(tensors)
    values: dict[str, dict[str, Tensor]] = {}
    for slot in slots(architecture, family):
        names = [name for name in _spellings(slot, architecture, family) if name in unused]
        if not names:
            raise CheckpointError(f"The model has no {slot.name}, which its config calls for. It has {some(unused)}.")
        copies = [unused.pop(name) for name in names]
        parts = merge(slot.placement, [_one_tensor(slot, copies, family)])
        values.setdefault(slot.neutral_name, {}).update(slot.turned(parts))
    _refuse_leftovers(unused, architecture, family)
    return dict(values)


def entries(values: Mapping[str, Value], architecture: Architecture, family: Family) -> dict[str, Entry]:
    """The tensors to write under transformers' names, from parameters by neutral name. The family must fit them."""
    by_name = {}
    for slot in slots(architecture, family):
        value = values[slot.neutral_name]
        parts = {part: value[part] for part in slot.placement.parts}
        by_name[slot.name] = Entry(slot.turned(parts), slot.placement)
    return by_name
