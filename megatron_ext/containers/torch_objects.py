"""The few pickled calls that we understand: those that make tensors, sizes, bytes and ordered dicts."""

from __future__ import annotations

from collections import OrderedDict
from math import prod
from typing import Any

from megatron_ext.containers.records import Global, Record, Size
from megatron_ext.core import limits
from megatron_ext.core.dtypes import BY_NAME
from megatron_ext.core.errors import MalformedError
from megatron_ext.core.geometry import span_of
from megatron_ext.core.views import Storage, View

ORDERED_DICT = Global("collections", "OrderedDict")
SIZE = Global("torch", "Size")
ENCODE = Global("_codecs", "encode")
SET = Global("__builtin__", "set")
TENSOR_V2 = Global("torch._utils", "_rebuild_tensor_v2")
TENSOR_V3 = Global("torch._utils", "_rebuild_tensor_v3")
_PARAMETERS = (
    Global("torch._utils", "_rebuild_parameter"),
    Global("torch._utils", "_rebuild_parameter_with_state"),
)
_WITH_ATTRIBUTES = Global("torch._tensor", "_rebuild_from_type_v2")


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def checked_shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)) or len(value) > limits.DIMENSIONS or not all(map(is_count, value)):
        raise MalformedError(f"a shape is not a list of at most {limits.DIMENSIONS} sizes")
    return tuple(value)


def _view(maker: Global, args: tuple[Any, ...]) -> View | None:
    if len(args) < 6 or not isinstance(args[0], Storage) or not is_count(args[1]):
        raise MalformedError("a tensor has no storage or a bad offset")
    storage, offset, shape, strides = args[0], args[1], checked_shape(args[2]), checked_shape(args[3])
    dtype, extra = storage.dtype, args[6:]
    if maker == TENSOR_V3:
        if not extra or not isinstance(extra[0], Global) or extra[0].name not in BY_NAME:
            return None
        dtype, extra = BY_NAME[extra[0].name], extra[1:]
    span = span_of(shape, strides)
    if len(shape) != len(strides) or (span and (offset + span) * dtype.itemsize > storage.nbytes):
        raise MalformedError(
            f"a tensor of shape {list(shape)} at offset {offset} lies outside its storage of {storage.numel} elements"
        )
    if prod(max(size, 1) for size in shape) > limits.ELEMENTS:
        raise MalformedError(f"a tensor of shape {list(shape)} is over the limit of {limits.ELEMENTS} elements")
    # Metadata marks lazily negated or conjugated tensors, whose bytes are not their values.
    return None if any(extra) else View(storage, dtype, offset, shape, strides, args[4] is True)


def reduce(maker: Any, args: tuple[Any, ...]) -> Any:
    """The result of a pickle's call, without running anything."""
    if isinstance(maker, Global):
        if maker in (TENSOR_V2, TENSOR_V3):
            return _view(maker, args) or Record(maker, args)
        if maker == ORDERED_DICT and not args:
            return OrderedDict()
        if maker == SIZE and len(args) == 1:
            return Size(checked_shape(args[0]))
        if maker == ENCODE and len(args) == 2 and isinstance(args[0], str) and args[1] == "latin1":
            return args[0].encode("latin1")
    return Record(maker, args)


def as_view(value: Any) -> View | None:
    """The tensor in `value`, also when it is a Parameter or carries attributes (stage 3's ds_id)."""
    if isinstance(value, Record) and value.args:
        if value.maker in _PARAMETERS:
            value = value.args[0]
        elif value.maker == _WITH_ATTRIBUTES and len(value.args) == 4 and isinstance(value.args[2], tuple):
            value = reduce(value.args[0], value.args[2])
    return value if isinstance(value, View) else None
