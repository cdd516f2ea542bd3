"""Which names of a state_dict are one parameter. Only a torch file can record that, and FSDP's often do not."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from megatron_ext.core.dtypes import bits, is_float
from megatron_ext.core.tensors import Stored, Tensor
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.models import hf_ties

_SAMPLE_NUMEL = 256


def _sample(tensor: Tensor, reader: Reader) -> bytes | None:
    """None if all its values are the same, as those of two norms or biases that have not moved would be."""
    values = bits(tensor.sample(reader, [(0, min(tensor.numel, _SAMPLE_NUMEL))]))
    if not np.any(values != values[0]):
        middle = tensor.numel // 2  # an embedding's first row may be the padding token's, and zero
        values = bits(tensor.sample(reader, [(middle, min(tensor.numel, middle + _SAMPLE_NUMEL))]))
    return values.tobytes() if np.any(values != values[0]) else None


def _are_equal(a: Tensor, b: Tensor, reader: Reader) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return (
        not piecewise.sampled_gap([a, b], _SAMPLE_NUMEL, reader).count and not piecewise.whole_gap([a, b], reader).count
    )


def by_storage(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The first name of each tensor that a torch file has under several."""
    first_names: dict[Hashable, str] = {}
    aliases = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Stored) and tensor.numel:
            view = tensor.view
            first_name = first_names.setdefault((view.storage, view.offset, view.shape, view.strides), name)
            if first_name != name:
                aliases[name] = first_name
    return aliases


def by_config(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, str]:
    """The ties that transformers makes, where the second name was left out or holds the same values."""
    aliases = {}
    with Reader() as reader:
        for name, owner in hf_ties.ties(config, tensors).items():
            if owner in tensors and (name not in tensors or _are_equal(tensors[name], tensors[owner], reader)):
                aliases[name] = owner
    return aliases


def by_value(tensors: Mapping[str, Tensor], listed: Collection[str]) -> dict[str, str]:
    """Each tensor that the optimizer does not list, and that equals just one of those that it does, bit for bit."""
    unlisted = [name for name, tensor in tensors.items() if name not in listed and is_float(tensor.dtype)]
    kinds = {(tensors[name].shape, tensors[name].dtype) for name in unlisted if tensors[name].numel}

    aliases = {}
    with Reader() as reader:
        owners: dict[bytes | None, list[str]] = {}
        for name in listed:
            if (tensors[name].shape, tensors[name].dtype) in kinds:
                owners.setdefault(_sample(tensors[name], reader), []).append(name)
        owners.pop(None, None)
        owners_shapes = {tensors[name].shape for names in owners.values() for name in names}
        for name in unlisted:
            if tensors[name].shape not in owners_shapes:
                continue
            candidates = owners.get(_sample(tensors[name], reader), [])
            equal = [owner for owner in candidates if _are_equal(tensors[name], tensors[owner], reader)]
            if len(equal) == 1:
                aliases[name] = equal[0]
    return aliases
