"""Writes plain data, records and views as the protocol 2 pickle that every torch release reads."""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from megatron_ext.containers.records import Global, Record, Size
from megatron_ext.containers.torch_objects import ENCODE, ORDERED_DICT, SIZE, TENSOR_V2, TENSOR_V3
from megatron_ext.core.dtypes import STORAGE_CLASS, DType
from megatron_ext.core.views import Storage, View


def _text(value: str) -> bytes:
    raw = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(raw)) + raw


def _name(value: Global) -> bytes:
    return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode("utf-8", "replace")


# Most of a checkpoint's pickle is these few pieces, so they are made once.
_STORAGE_HEADS: dict[DType | None, bytes] = {
    dtype: _text("storage") + _name(Global("torch", name)) for dtype, name in STORAGE_CLASS.items()
}
_STORAGE_HEADS[None] = _text("storage") + _name(Global("torch.storage", "UntypedStorage"))
_CPU = _text("cpu")
_NO_HOOKS = _name(ORDERED_DICT) + pickle.EMPTY_TUPLE + pickle.REDUCE


def _is_untyped(storage: Storage) -> bool:
    return storage.untyped or storage.dtype not in STORAGE_CLASS


class _Pickler:
    def __init__(self) -> None:
        self.out = bytearray(pickle.PROTO + b"\x02")
        self.memo: dict[Any, int] = {}
        self.alive: list[Any] = []  # ids are memo keys, so the objects must outlive the memo
        self.storages: dict[Storage, int] = {}

    def save(self, value: Any) -> None:
        kind = type(value)
        if kind is int:
            self.integer(value)
        elif value is None:
            self.out += pickle.NONE
        elif kind is bool:
            self.out += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif isinstance(value, float):
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif kind is tuple and len(value) <= 16 and all(type(item) is int for item in value):
            self.marked(value, pickle.TUPLE)  # not remembered: whether two shapes are one object must not show
        elif kind is Storage:
            self.storage(value)
        elif not self.recall(value):
            self.shared(value)

    def integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += pickle.BININT1 + bytes([value])
        elif -(1 << 31) <= value < 1 << 31:
            self.out += pickle.BININT + struct.pack("<i", value)
        else:
            raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            short = len(raw) < 256
            self.out += (pickle.LONG1 if short else pickle.LONG4) + len(raw).to_bytes(1 if short else 4, "little")
            self.out += raw

    @staticmethod
    def key(value: Any) -> Any:
        return value if isinstance(value, (str, Global)) else id(value)

    def indexed(self, short: bytes, long: bytes, index: int) -> None:
        self.out += short + bytes([index]) if index < 256 else long + struct.pack("<I", index)

    def recall(self, value: Any) -> bool:
        index = self.memo.get(self.key(value))
        if index is not None:
            self.indexed(pickle.BINGET, pickle.LONG_BINGET, index)
        return index is not None

    def remember(self, value: Any) -> None:
        if self.key(value) in self.memo:  # written meanwhile, through a cycle: use that one
            self.out += pickle.POP
            self.recall(value)
        else:
            self.alive.append(value)
            self.indexed(pickle.BINPUT, pickle.LONG_BINPUT, self.memo.setdefault(self.key(value), len(self.memo)))

    def marked(self, values: Iterable[Any], close: bytes) -> None:
        self.out += pickle.MARK
        for value in values:
            self.save(value)
        self.out += close

    def call(self, maker: Any, args: Iterable[Any], operation: bytes = pickle.REDUCE) -> None:
        self.save(maker)
        self.marked(args, pickle.TUPLE)
        self.out += operation

    def storage(self, storage: Storage) -> None:
        key = str(self.storages.setdefault(storage, len(self.storages)))
        untyped = _is_untyped(storage)
        self.out += pickle.MARK + _STORAGE_HEADS[None if untyped else storage.dtype] + _text(key) + _CPU
        self.integer(storage.nbytes if untyped else storage.numel)
        self.out += pickle.TUPLE + pickle.BINPERSID

    def tensor(self, view: View) -> None:
        untyped = _is_untyped(view.storage)
        self.save(TENSOR_V3 if untyped else TENSOR_V2)
        self.marked((view.storage, view.offset, view.shape, view.strides, view.requires_grad), _NO_HOOKS)
        if untyped:
            self.save(Global("torch", view.dtype.name))
        self.out += pickle.TUPLE + pickle.REDUCE

    def shared(self, value: Any) -> None:
        """An object that may be referred to twice, or from inside itself."""
        items: list[Any] = []
        entries: dict[Any, Any] = {}
        state = None
        if isinstance(value, str):
            self.out += _text(value)
        elif isinstance(value, Global):
            if "." in value.name:  # a nested class: protocol 2 has no name for it
                outer, _, name = value.name.rpartition(".")
                self.call(Global("__builtin__", "getattr"), (Global(value.module, outer), name))
            else:
                self.out += _name(value)
        elif isinstance(value, bytes):
            self.call(ENCODE, (value.decode("latin1"), "latin1"))
        elif isinstance(value, Size):
            self.call(SIZE, (tuple(value),))
        elif isinstance(value, tuple):
            self.marked(value, pickle.TUPLE)
        elif isinstance(value, View):
            self.tensor(value)
        elif isinstance(value, list):
            self.out += pickle.EMPTY_LIST
            items = value
        elif isinstance(value, OrderedDict):
            self.call(ORDERED_DICT, ())
            entries, state = value, vars(value) or None
        elif isinstance(value, dict):
            self.out += pickle.EMPTY_DICT
            entries = value
        elif isinstance(value, Record):
            self.call(value.maker, value.args, pickle.NEWOBJ if value.new else pickle.REDUCE)
            items, entries, state = value.items, value.entries, value.state
        else:
            raise TypeError(f"cannot pickle a {type(value).__name__}")
        self.remember(value)
        if items:
            self.marked(items, pickle.APPENDS)
        if entries:
            self.marked((half for entry in entries.items() for half in entry), pickle.SETITEMS)
        if state is not None:
            self.save(state)
            self.out += pickle.BUILD


def dump(root: Any) -> tuple[bytes, list[Storage]]:
    """The pickle, and the storages that it refers to as '0', '1' and so on."""
    pickler = _Pickler()
    pickler.save(root)
    return bytes(pickler.out + pickle.STOP), list(pickler.storages)
