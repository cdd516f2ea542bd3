"""Turns run state back into Python objects, building only those of a few harmless kinds."""

from __future__ import annotations

import argparse
import collections
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from megatron_ext.containers.records import Global, Record, Size
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.dtypes import Array, as_bytes
from megatron_ext.core.views import View
from megatron_ext.engine.measure import read_checked

_MAKERS: dict[str, Callable[..., Any]] = {
    "set": set,
    "frozenset": frozenset,
    "Counter": collections.Counter,
    "PosixPath": pathlib.Path,
}
_PLAIN_MODULES = ("__builtin__", "builtins", "collections", "pathlib", "pathlib._local")


def to_torch(array: Array) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(as_bytes(array)).view(dtype).view(array.shape)


def _values(view: View) -> Array:
    if view.storage.content is None:
        return read_checked(view)
    return np.frombuffer(view.storage.content, view.dtype).reshape(view.shape).copy()  # a new generator state


def _numpy(record: Record) -> Any:
    def dtype(saved: Record) -> np.dtype[Any]:
        return np.dtype(f"{saved.state[1]}{saved.args[0]}")

    if record.maker.name == "scalar":
        return np.frombuffer(record.args[1], dtype(record.args[0]))[0]
    _, shape, kind, fortran, content = record.state
    return np.frombuffer(content, dtype(kind)).reshape(shape, order="F" if fortran else "C").copy()


def materialised(value: Any, done: dict[int, Any] | None = None) -> Any:
    """Objects of any other class stay the inert records that they were read as."""
    done = {} if done is None else done
    if id(value) in done:
        return done[id(value)]
    result = value
    if view := as_view(value):
        result = to_torch(_values(view))
    elif isinstance(value, Global) and value.module == "torch" and isinstance(vars(torch).get(value.name), torch.dtype):
        result = getattr(torch, value.name)
    elif isinstance(value, dict):
        result = done[id(value)] = type(value)()
        result.update({key: materialised(inner, done) for key, inner in value.items()})
    elif isinstance(value, list):
        result = done[id(value)] = []
        result.extend([materialised(inner, done) for inner in value])
    elif isinstance(value, tuple):
        result = torch.Size(value) if isinstance(value, Size) else tuple(materialised(inner, done) for inner in value)
    elif isinstance(value, Record) and isinstance(maker := value.maker, Global):
        try:
            if maker == Global("argparse", "Namespace"):
                result = argparse.Namespace(**materialised(value.state or {}, done))
            elif maker.module.startswith("numpy.") and maker.name in ("scalar", "_reconstruct"):
                result = _numpy(value)
            elif maker.module in _PLAIN_MODULES and maker.name in _MAKERS:
                result = _MAKERS[maker.name](*materialised(value.args, done))
        except (TypeError, ValueError, AttributeError, IndexError):
            result = value
    done[id(value)] = result
    return result
