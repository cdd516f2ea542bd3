"""Writes plain data, records and views as the protocol 2 pickle that every torch release reads."""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from megatron_ext.containers.records import Global, Record, Size
from megatron_ext.containers.torch_objects import ENCODE, ORDERED_DICT, SIZE, TENSOR_V2, TENSOR_V3
from megatron_ext.core import limits
from megatron_ext.core.dtypes import STORAGE_CLASS
from megatron_ext.core.views import Storage, View


def _text(value: str) -> bytes:
    raw = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(raw)) + raw


def _global(value: Global) -> bytes:
    return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode("utf-8", "replace")


def _long_integer(value: int) -> bytes:
    raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(raw) < 256:
        return pickle.LONG1 + bytes([len(raw)]) + raw
    return pickle.LONG4 + struct.pack("<I", len(raw)) + raw


# Most of a checkpoint's pickle is these few pieces, so they are made once.
_TYPED_STORAGE = {dtype: _text("storage") + _global(Global("torch", name)) for dtype, name in STORAGE_CLASS.items()}
_UNTYPED_STORAGE = _text("storage") + _global(Global("torch.storage", "UntypedStorage"))
_CPU = _text("cpu")
_NO_HOOKS = _global(ORDERED_DICT) + pickle.EMPTY_TUPLE + pickle.REDUCE


def _is_untyped(storage: Storage) -> bool:
    return storage.untyped or storage.dtype not in STORAGE_CLASS


def _is_shape(value: tuple[Any, ...]) -> bool:
    return len(value) <= limits.DIMENSIONS and all(type(item) is int for item in value)


def _memo_key(value: Any) -> Any:
    """Equal names are written once. Anything else is written once only if it is the same object."""
    if isinstance(value, (str, Global)):
        return value
    return id(value)


class _Pickler:
    """Appends the operations that make each value to `out`."""

    def __init__(self) -> None:
        self.out = bytearray(pickle.PROTO + b"\x02")
        self.memo: dict[Any, int] = {}  # the index by which the pickle refers to an object that it has made already
        self.kept_alive: list[Any] = []  # ids are memo keys, so the objects must outlive the memo
        self.storage_numbers: dict[Storage, int] = {}

    def save(self, value: Any) -> None:
        kind = type(value)
        if kind is int:
            self.save_integer(value)
        elif value is None:
            self.out += pickle.NONE
        elif kind is bool:
            self.out += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif isinstance(value, float):
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif kind is tuple and _is_shape(value):
            self.save_marked(value, pickle.TUPLE)  # not remembered: whether two shapes are one object must not show
        elif kind is Storage:
            self.save_storage(value)
        elif (index := self.memo.get(_memo_key(value))) is not None:
            self.memo_operation(pickle.BINGET, pickle.LONG_BINGET, index)
        else:
            self.save_object(value)

    def save_integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += pickle.BININT1 + bytes([value])
        elif -(1 << 31) <= value < 1 << 31:
            self.out += pickle.BININT + struct.pack("<i", value)
        else:
            self.out += _long_integer(value)

    def save_marked(self, values: Iterable[Any], ending: bytes) -> None:
        """A mark, the values, and the operation that takes them."""
        self.out += pickle.MARK
        for value in values:
            self.save(value)
        self.out += ending

    def save_call(self, maker: Any, args: Iterable[Any], operation: bytes = pickle.REDUCE) -> None:
        self.save(maker)
        self.save_marked(args, pickle.TUPLE)
        self.out += operation

    def save_storage(self, storage: Storage) -> None:
        """torch's id of a storage: ("storage", class, key, device, size)."""
        key = _text(str(self.storage_numbers.setdefault(storage, len(self.storage_numbers))))
        if _is_untyped(storage):
            self.out += pickle.MARK + _UNTYPED_STORAGE + key + _CPU
            self.save_integer(storage.nbytes)
        else:
            self.out += pickle.MARK + _TYPED_STORAGE[storage.dtype] + key + _CPU
            self.save_integer(storage.numel)
        self.out += pickle.TUPLE + pickle.BINPERSID

    def save_tensor(self, view: View) -> None:
        """torch's call that rebuilds a tensor. In an untyped storage, the dtype is a further argument."""
        is_untyped = _is_untyped(view.storage)
        self.save(TENSOR_V3 if is_untyped else TENSOR_V2)
        self.save_marked((view.storage, view.offset, view.shape, view.strides, view.requires_grad), _NO_HOOKS)
        if is_untyped:
            self.save(Global("torch", view.dtype.name))
        self.out += pickle.TUPLE + pickle.REDUCE

    def save_global(self, value: Global) -> None:
        outer, dot, name = value.name.rpartition(".")
        if dot:  # a nested class: protocol 2 has no name for it
            self.save_call(Global("__builtin__", "getattr"), (Global(value.module, outer), name))
        else:
            self.out += _global(value)

    def save_object(self, value: Any) -> None:
        """An object that may be referred to twice. It is remembered before it is filled, so it may hold itself."""
        self.save_empty(value)
        self.remember(value)
        if isinstance(value, (list, dict, Record)):
            self.save_content(value)

    def save_empty(self, value: Any) -> None:
        """A list, dict or record without its content, or all of anything else."""
        if isinstance(value, str):
            self.out += _text(value)
        elif isinstance(value, Global):
            self.save_global(value)
        elif isinstance(value, bytes):
            self.save_call(ENCODE, (value.decode("latin1"), "latin1"))
        elif isinstance(value, Size):
            self.save_call(SIZE, (tuple(value),))
        elif isinstance(value, tuple):
            self.save_marked(value, pickle.TUPLE)
        elif isinstance(value, View):
            self.save_tensor(value)
        elif isinstance(value, list):
            self.out += pickle.EMPTY_LIST
        elif isinstance(value, OrderedDict):
            self.save_call(ORDERED_DICT, ())
        elif isinstance(value, dict):
            self.out += pickle.EMPTY_DICT
        elif isinstance(value, Record):
            self.save_call(value.maker, value.args, pickle.NEWOBJ if value.new else pickle.REDUCE)
        else:
            raise TypeError(f"cannot pickle a {type(value).__name__}")

    def save_content(self, value: list[Any] | dict[Any, Any] | Record) -> None:
        if isinstance(value, list):
            self.save_items(value)
        elif isinstance(value, dict):
            self.save_entries(value)
            if isinstance(value, OrderedDict) and vars(value):
                self.save_state(vars(value))
        else:
            self.save_items(value.items)
            self.save_entries(value.entries)
            if value.state is not None:
                self.save_state(value.state)

    def save_items(self, items: list[Any]) -> None:
        if items:
            self.save_marked(items, pickle.APPENDS)

    def save_entries(self, entries: dict[Any, Any]) -> None:
        if entries:
            self.save_marked(chain.from_iterable(entries.items()), pickle.SETITEMS)

    def save_state(self, state: Any) -> None:
        self.save(state)
        self.out += pickle.BUILD

    def remember(self, value: Any) -> None:
        """Puts the object that has just been made into the memo."""
        key = _memo_key(value)
        if key in self.memo:  # written meanwhile, through a cycle: use that one
            self.out += pickle.POP
            self.memo_operation(pickle.BINGET, pickle.LONG_BINGET, self.memo[key])
            return
        index = len(self.memo)
        self.memo[key] = index
        self.kept_alive.append(value)
        self.memo_operation(pickle.BINPUT, pickle.LONG_BINPUT, index)

    def memo_operation(self, short_form: bytes, long_form: bytes, index: int) -> None:
        if index < 256:
            self.out += short_form + bytes([index])
        else:
            self.out += long_form + struct.pack("<I", index)


class Pickled(NamedTuple):
    """A pickle, and the tensor data that belongs beside it."""

    content: bytes
    storages: list[Storage]  # the pickle refers to them as '0', '1' and so on


def dump(root: Any) -> Pickled:
    """Pickles an object as torch.save would, with a View in place of each tensor."""
    pickler = _Pickler()
    pickler.save(root)
    return Pickled(bytes(pickler.out + pickle.STOP), list(pickler.storage_numbers))
