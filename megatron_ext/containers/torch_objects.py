"""The few pickled calls that we understand: those that make tensors, sizes, bytes and ordered dicts."""

from __future__ import annotations

from collections import OrderedDict
from math import prod
from typing import Any

from megatron_ext.containers.records import Global, Record, Size
from megatron_ext.core import limits
from megatron_ext.core.dtypes import BY_NAME
from megatron_ext.core.errors import MalformedError, over_limit
from megatron_ext.core.geometry import Shape, span_of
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
    """Whether an unpickled value can be a size or an offset."""
    return type(value) is int and 0 <= value < 1 << 62


def checked_shape(value: Any) -> Shape:
    """An unpickled value as a shape or as strides. Raises if it is neither."""
    if isinstance(value, (tuple, list)) and len(value) > limits.DIMENSIONS:
        raise over_limit("a shape", f"{limits.DIMENSIONS} dimensions")
    if not isinstance(value, (tuple, list)) or not all(map(is_count, value)):
        raise MalformedError("a shape is not a list of sizes")
    return tuple(value)


def is_too_large(shape: Shape) -> bool:
    """Whether a shape is over the limit. An empty tensor counts by its other dimensions."""
    return prod(max(size, 1) for size in shape) > limits.ELEMENTS


def _rebuilt_tensor(maker: Global, args: tuple[Any, ...]) -> View | None:
    """None for a tensor whose values we cannot tell from its bytes.

    The arguments are storage, offset, shape, strides, requires_grad and hooks, then v3's dtype, then any metadata.
    """
    if len(args) < 6 or not isinstance(args[0], Storage) or not is_count(args[1]):
        raise MalformedError("a tensor has no storage or a bad offset")
    storage, offset, shape, strides, requires_grad, _hooks, *further = args
    shape = checked_shape(shape)
    strides = checked_shape(strides)
    dtype = storage.dtype
    if maker == TENSOR_V3:
        if not further or not isinstance(further[0], Global) or further[0].name not in BY_NAME:
            return None
        dtype = BY_NAME[further.pop(0).name]
    span = span_of(shape, strides)
    overruns = span > 0 and (offset + span) * dtype.itemsize > storage.nbytes
    if len(shape) != len(strides) or overruns:
        raise MalformedError(
            f"a tensor of shape {list(shape)} at offset {offset} lies outside its storage of {storage.numel} elements"
        )
    if is_too_large(shape):
        raise over_limit(f"a tensor of shape {list(shape)}", f"{limits.ELEMENTS:,} elements")
    if any(further):  # metadata marks lazily negated or conjugated tensors, whose bytes are not their values
        return None
    return View(storage, dtype, offset, shape, strides, requires_grad is True)


def result_of_call(maker: Any, args: tuple[Any, ...]) -> Any:
    """What a pickle's call makes, without running anything. A call that we do not understand becomes a record."""
    if not isinstance(maker, Global):
        return Record(maker, args)
    if maker in (TENSOR_V2, TENSOR_V3):
        view = _rebuilt_tensor(maker, args)
        if view is not None:
            return view
    elif maker == ORDERED_DICT and not args:
        return OrderedDict()
    elif maker == SIZE and len(args) == 1:
        return Size(checked_shape(args[0]))
    elif maker == ENCODE and len(args) == 2 and isinstance(args[0], str) and args[1] == "latin1":
        return args[0].encode("latin1")
    return Record(maker, args)


def as_view(value: Any) -> View | None:
    """The tensor in `value`, also when it is a Parameter or carries attributes (stage 3's ds_id)."""
    if isinstance(value, Record) and value.args:
        if value.maker in _PARAMETERS:
            value = value.args[0]
        elif value.maker == _WITH_ATTRIBUTES and len(value.args) == 4:
            tensor_maker, _tensor_class, tensor_args, _attributes = value.args
            if isinstance(tensor_args, tuple):
                value = result_of_call(tensor_maker, tensor_args)
    return value if isinstance(value, View) else None
