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
from megatron_ext.engine.piecewise import read_checked

_PLAIN_MODULES = ("__builtin__", "builtins", "collections", "pathlib", "pathlib._local")
_PLAIN_CLASSES: dict[str, Callable[..., Any]] = {
    "set": set,
    "frozenset": frozenset,
    "Counter": collections.Counter,
    "PosixPath": pathlib.Path,
}


def to_torch(array: Array) -> torch.Tensor:
    """A tensor on the array's memory. It goes by way of bytes, since torch cannot convert numpy's bfloat16."""
    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(as_bytes(array)).view(dtype).view(array.shape)


def materialised(value: Any) -> Any:
    """What torch.load would have given for a value that we unpickled as data.

    Objects of any class that is not known to be harmless stay the inert records that they were read as.
    """
    return _Builder().build(value)


class _Builder:
    """Builds each object once, so that shared ones stay shared and a container may hold itself."""

    def __init__(self) -> None:
        self._built_by_id: dict[int, Any] = {}

    def build(self, value: Any) -> Any:
        if id(value) not in self._built_by_id:
            self._built_by_id[id(value)] = self._build_anew(value)
        return self._built_by_id[id(value)]

    def _build_anew(self, value: Any) -> Any:
        if view := as_view(value):
            return to_torch(_values_of(view))
        if _is_torch_dtype(value):
            return getattr(torch, value.name)
        if isinstance(value, dict):
            return self._build_dict(value)
        if isinstance(value, list):
            return self._build_list(value)
        if isinstance(value, Size):
            return torch.Size(value)
        if isinstance(value, tuple):
            return tuple(self.build(item) for item in value)
        if isinstance(value, Record) and isinstance(value.maker, Global):
            try:
                return self._build_instance(value, value.maker)
            except (TypeError, ValueError, AttributeError, IndexError):
                return value
        return value

    def _build_dict(self, saved: dict[Any, Any]) -> dict[Any, Any]:
        built = type(saved)()
        self._built_by_id[id(saved)] = built
        built.update({key: self.build(item) for key, item in saved.items()})
        return built

    def _build_list(self, saved: list[Any]) -> list[Any]:
        built: list[Any] = []
        self._built_by_id[id(saved)] = built
        built.extend([self.build(item) for item in saved])
        return built

    def _build_instance(self, record: Record, maker: Global) -> Any:
        if maker == Global("argparse", "Namespace"):
            return argparse.Namespace(**self.build(record.state or {}))
        if maker.module.startswith("numpy.") and maker.name == "scalar":
            return _numpy_scalar(record)
        if maker.module.startswith("numpy.") and maker.name == "_reconstruct":
            return _numpy_array(record)
        if maker.module in _PLAIN_MODULES and maker.name in _PLAIN_CLASSES:
            return _PLAIN_CLASSES[maker.name](*self.build(record.args))
        return record


def _is_torch_dtype(value: Any) -> bool:
    if not isinstance(value, Global) or value.module != "torch":
        return False
    return isinstance(vars(torch).get(value.name), torch.dtype)


def _values_of(view: View) -> Array:
    if view.storage.content is None:
        return read_checked(view)
    # A new generator state, which lies in no file.
    return np.frombuffer(view.storage.content, view.dtype).reshape(view.shape).copy()


def _numpy_dtype(record: Record) -> np.dtype[Any]:
    byte_order = record.state[1]
    type_code = record.args[0]
    return np.dtype(f"{byte_order}{type_code}")


def _numpy_scalar(record: Record) -> Any:
    dtype = _numpy_dtype(record.args[0])
    return np.frombuffer(record.args[1], dtype)[0]


def _numpy_array(record: Record) -> Array:
    _version, shape, dtype_record, is_fortran_order, content = record.state
    values = np.frombuffer(content, _numpy_dtype(dtype_record))
    return values.reshape(shape, order="F" if is_fortran_order else "C").copy()
