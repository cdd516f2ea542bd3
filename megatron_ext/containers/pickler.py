"""Writes plain data, records and views as the protocol 2 pickle that every torch release reads."""

from __future__ import annotations

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from megatron_ext.containers import unpickle
from megatron_ext.containers.records import Global, Record, Size
from megatron_ext.containers.storages import Storages
from megatron_ext.containers.torch_objects import ENCODE, ORDERED_DICT, SIZE, TENSOR_V2, TENSOR_V3
from megatron_ext.core import limits
from megatron_ext.core.dtypes import STORAGE_CLASS
from megatron_ext.core.errors import CheckpointError, UnsupportedError, over_limit
from megatron_ext.core.views import Storage, View

_LONG_PART_BYTES = 4 << 10
_MOST_KEPT_PARTS = 16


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
        self.fetched: dict[Any, int] = {}  # the entries of the memo and of `storage_numbers` that were used
        self.text_bytes = 0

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
            self.fetched[_memo_key(value)] = index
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
        self.fetched[storage] = self.storage_numbers.setdefault(storage, len(self.storage_numbers))
        key = _text(str(self.fetched[storage]))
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
            text = _text(value)
            self.out += text
            self.text_bytes += len(text) - 1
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


class LazyDict(NamedTuple):
    """A dict whose entries are made while it is pickled. For `dump_tree`."""

    entries: Iterator[tuple[Any, Any]]


class _TreePickler(_Pickler):
    """Remembers only names, so that any other object can go as soon as it is written."""

    def remember(self, value: Any) -> None:
        if isinstance(value, (str, Global)):
            super().remember(value)

    def save_object(self, value: Any) -> None:
        if not isinstance(value, LazyDict):
            super().save_object(value)
            return
        self.out += pickle.EMPTY_DICT
        for key, item in value.entries:
            self.save(key)
            self.save(item)
            self.out += pickle.SETITEM


def dump_tree(root: Any) -> bytes:
    """A bare pickle of very many objects, among which are no tensors and no cycles."""
    pickler = _TreePickler()
    pickler.save(root)
    return bytes(pickler.out + pickle.STOP)


class Pickled(NamedTuple):
    """A pickle, and the tensor data that belongs beside it."""

    content: bytes
    storages: list[Storage]  # the pickle refers to them as '0', '1' and so on


def _finished(pickler: _Pickler) -> Pickled:
    """Refuses a pickle that could not be read again."""
    pickler.out += pickle.STOP
    pickled = Pickled(bytes(pickler.out), list(pickler.storage_numbers))
    try:
        if len(pickled.content) > limits.PICKLE_BYTES:
            raise over_limit("its pickle", f"{limits.PICKLE_BYTES >> 30} GiB")
        if len(pickled.storages) > limits.TENSORS_PER_FILE:
            raise over_limit("it", f"{limits.TENSORS_PER_FILE:,} tensors")
        if len(pickled.content) - pickler.text_bytes > limits.PICKLE_OPERATIONS:  # else it has too few to pass a limit
            unpickle.load(io.BytesIO(pickled.content), Storages("").storage_for)
    except UnsupportedError as error:
        raise CheckpointError(
            f"A file of the result could not be read again: {error}. Choose a layout with more files, or drop tensors."
        ) from error
    return pickled


def dump(root: Any) -> Pickled:
    """Pickles an object as torch.save would, with a View in place of each tensor."""
    pickler = _Pickler()
    pickler.save(root)
    return _finished(pickler)


class _Part(NamedTuple):
    """The operations that make one value of a dict, and what pickling them has added."""

    content: bytes
    text_bytes: int
    borrowed: dict[Any, int]  # the earlier objects and storages that they refer to
    memo: dict[Any, int]
    storage_numbers: dict[Storage, int]
    kept_alive: list[Any]


class SimilarDumps:
    """Pickles dicts that have large values in common, each of which is pickled once. The bytes are those of `dump`."""

    def __init__(self) -> None:
        # By the value's id, and the numbers of objects and storages before it.
        self._parts: dict[tuple[int, int, int], _Part] = {}

    def dump(self, root: dict[str, Any]) -> Pickled:
        """Its values must not be changed afterwards."""
        pickler = _Pickler()
        pickler.save_empty(root)
        pickler.remember(root)
        pickler.out += pickle.MARK
        for key, value in root.items():
            pickler.save(key)
            self._save(value, pickler)
        pickler.out += pickle.SETITEMS
        return _finished(pickler)

    def _save(self, value: Any, pickler: _Pickler) -> None:
        place = (id(value), len(pickler.memo), len(pickler.storage_numbers))
        part = self._parts.pop(place, None)
        if part and _fits(part, pickler):
            pickler.out += part.content
            pickler.text_bytes += part.text_bytes
            pickler.memo.update(part.memo)
            pickler.kept_alive.append(part.kept_alive)
            pickler.storage_numbers.update(part.storage_numbers)
        else:
            part = _saved_as_part(value, pickler)
        if part:
            self._parts[place] = part
        if len(self._parts) > _MOST_KEPT_PARTS:
            del self._parts[next(iter(self._parts))]


def _fits(part: _Part, pickler: _Pickler) -> bool:
    """Whether pickling its value now would give the same bytes."""
    for key, number in part.borrowed.items():
        numbers: dict[Any, int] = pickler.storage_numbers if isinstance(key, Storage) else pickler.memo
        if numbers.get(key) != number:
            return False
    has_new_objects = pickler.memo.keys().isdisjoint(part.memo.keys())
    return has_new_objects and pickler.storage_numbers.keys().isdisjoint(part.storage_numbers.keys())


def _saved_as_part(value: Any, pickler: _Pickler) -> _Part | None:
    """Pickles the value. Gives nothing for a short one, which is quicker to pickle again."""
    start = len(pickler.out)
    text_bytes = pickler.text_bytes
    objects = len(pickler.memo)
    storages = len(pickler.storage_numbers)
    pickler.fetched = {}
    pickler.save(value)
    if len(pickler.out) - start < _LONG_PART_BYTES:
        return None
    memo = dict(islice(pickler.memo.items(), objects, None))
    numbers = dict(islice(pickler.storage_numbers.items(), storages, None))
    borrowed = {key: number for key, number in pickler.fetched.items() if key not in memo and key not in numbers}
    content = bytes(memoryview(pickler.out)[start:])
    return _Part(content, pickler.text_bytes - text_bytes, borrowed, memo, numbers, pickler.kept_alive)
