"""Reads `.metadata` as data. A large model has half a million chunks, so they are kept in arrays."""

from __future__ import annotations

import io
import pickle
from array import array
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from megatron_ext.containers import unpickle
from megatron_ext.containers.records import Global, Record
from megatron_ext.containers.torch_objects import checked_shape, is_count, is_too_large
from megatron_ext.core import limits
from megatron_ext.core.dtypes import BY_NAME, Array, DType
from megatron_ext.core.errors import MalformedError, UnsupportedError, over_limit
from megatron_ext.core.geometry import Shape

KeyPath = tuple[str | int, ...]  # where a value lay in the nested dict that was saved. An int is a place in a list

_SCANNED_BYTES = 1 << 22  # at a time
_FREED_OBJECT_BYTES = 600  # what the machine has counted for an object that we keep in a few bytes
_SAVE_PLANS = ("SavePlan", "MCoreSavePlan", "WriteItem", "TensorWriteData")  # Megatron-Core adds them. No loader looks


class Place(NamedTuple):
    """Where an item lies."""

    file_number: int  # in `Index.file_names`
    byte_offset: int
    nbytes: int


@dataclass(frozen=True)
class TensorEntry:
    """A tensor and its chunks. Each array has a row for each chunk."""

    dtype: DType
    shape: Shape
    starts: Array
    sizes: Array
    places: Array  # with the fields of a Place


@dataclass(frozen=True)
class Index:
    """All that `.metadata` says."""

    tensors: dict[str, TensorEntry]
    blobs: dict[str, Place]
    paths: dict[str, KeyPath]  # keys contain dots, so only these tell how to split one. A writer may leave them out
    file_names: list[str]
    places: Array  # of every item, with the fields of a Place


class _Tiling(NamedTuple):
    """A tensor's entry, until the places of its chunks are known."""

    dtype: DType
    shape: Shape
    starts: Array
    sizes: Array


def _fetched_memo_indices(pickled: bytes) -> set[int]:
    """Every index at which the pickle may read its memo: the bytes after any that looks like such an operation."""
    content = np.frombuffer(pickled, np.uint8)
    fetched = set(range(256))
    for start in range(0, len(content) - 4, _SCANNED_BYTES):
        block = content[start : start + _SCANNED_BYTES + 4]
        operations = np.flatnonzero(block[:-4] == pickle.LONG_BINGET[0])
        indices = block[operations[:, None] + np.arange(1, 5)].view("<u4")
        fetched.update(np.unique(indices[indices < len(content)]).tolist())
    return fetched


def _plain(value: Any) -> Any:
    """What an object was turned into, also if the pickle refers to it a second time."""
    return value.state if isinstance(value, Record) else value


def _no_storage(identifier: Any) -> None:
    raise MalformedError("it refers to tensor data")


class _IndexMachine(unpickle.Machine):
    """Turns each of torch's objects into a few numbers as soon as it is whole, and remembers only what is used again.

    A key of `storage_data` becomes its row in `key_names` and `key_starts`, and a value its row in `places`.
    """

    most_operations = limits.INDEX_OPERATIONS

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled), _no_storage)
        self._used_again = _fetched_memo_indices(pickled)
        self._memo_length = 0
        self._shared: dict[Any, Any] = {}  # one object for all equal names and offsets
        self.key_names: list[str] = []
        self.key_starts: list[Shape | None] = []
        self.places = array("q")
        self.file_numbers: dict[str, int] = {}

    def memoize(self) -> None:
        if self._memo_length in self._used_again:
            self.memo[self._memo_length] = self.stack[-1]
        self._memo_length += 1

    def set_state(self) -> None:
        super().set_state()
        record = self.stack[-1]
        if not isinstance(record, Record) or not isinstance(record.maker, Global):
            return
        kind = record.maker.name
        if kind == "ChunkStorageMetadata":
            record.state = (record.state["offsets"], record.state["sizes"])
        elif kind == "MetadataIndex":
            record.state = self._key_row(record.state)
        elif kind == "_StorageInfo":
            record.state = self._place_row(record.state)
        elif kind == "TensorStorageMetadata":
            record.state = _tiling(record.state)
        elif kind in _SAVE_PLANS:
            record.state = None
        else:
            return
        self.stack[-1] = record.state
        self.object_bytes -= _FREED_OBJECT_BYTES

    def _key_row(self, fields: dict[str, Any]) -> int:
        name = fields["fqn"]
        start = fields.get("offset")
        if not isinstance(name, str):
            raise MalformedError("an item has no name")
        if start is not None:
            start = checked_shape(start)
        self.key_names.append(self._shared.setdefault(name, name))
        self.key_starts.append(self._shared.setdefault(start, start))
        return len(self.key_names) - 1

    def _place_row(self, fields: dict[str, Any]) -> int:
        file_name = fields["relative_path"]
        if not isinstance(file_name, str) or not is_count(fields["offset"]) or not is_count(fields["length"]):
            raise MalformedError("an item has no proper place")
        if fields.get("transform_descriptors"):
            raise UnsupportedError("its items are compressed", "Load it with torch, and save it without extensions.")
        file_number = self.file_numbers.setdefault(file_name, len(self.file_numbers))
        self.places.extend((file_number, fields["offset"], fields["length"]))
        return len(self.places) // len(Place._fields) - 1

    methods: ClassVar = {
        **unpickle.Machine.methods,
        "MEMOIZE": unpickle.Method(memoize),
        "BUILD": unpickle.Method(set_state),
    }


def _dtype_in(properties: Any) -> DType:
    """torch pickles a tensor's properties as a tuple that starts with the dtype and, before 2.2, as a dict."""
    state = _plain(properties)
    dtype = state["dtype"] if isinstance(state, dict) else state[0]
    if not isinstance(dtype, Global):
        raise MalformedError("a tensor has no dtype")
    if dtype.name not in BY_NAME:
        raise UnsupportedError(f"tensors of type {dtype} are not supported", "Save them in another type.")
    return BY_NAME[dtype.name]


def _tiling(fields: dict[str, Any]) -> _Tiling:
    shape = checked_shape(fields["size"])
    if is_too_large(shape):
        raise over_limit(f"a tensor of shape {list(shape)}", f"{limits.ELEMENTS:,} elements")
    numbers = array("q")
    for chunk in fields["chunks"]:
        start, size = map(checked_shape, _plain(chunk))
        if not len(start) == len(size) == len(shape):
            raise MalformedError("a chunk has other dimensions than its tensor")
        numbers.extend(start + size)
    chunks = np.array(numbers, np.int64).reshape(len(fields["chunks"]), 2, len(shape))
    return _Tiling(_dtype_in(fields["properties"]), shape, starts=chunks[:, 0], sizes=chunks[:, 1])


def _paths(planner_data: Any) -> dict[str, KeyPath]:
    """Other planners than torch's own may keep anything there."""
    if not isinstance(planner_data, dict):
        return {}
    paths = {}
    for key, path in planner_data.items():
        is_path = isinstance(path, tuple) and all(isinstance(step, (str, int)) for step in path)
        if is_path and 0 < len(path) <= limits.NESTING and key == ".".join(map(str, path)):
            paths[key] = path
    return paths


def _index(fields: dict[str, Any], machine: _IndexMachine) -> Index:
    places = np.array(machine.places, np.int64).reshape(-1, len(Place._fields))
    rows: dict[str, dict[Shape | None, int]] = {}  # of `places`, by an entry's key and a chunk's start
    for key, place in fields["storage_data"].items():
        key_row = _plain(key)
        rows.setdefault(machine.key_names[key_row], {})[machine.key_starts[key_row]] = _plain(place)

    tensors = {}
    blobs = {}
    for key, entry in fields["state_dict_metadata"].items():
        entry = _plain(entry)
        rows_by_start = rows.pop(key, {})
        starts = list(map(tuple, entry.starts.tolist())) if isinstance(entry, _Tiling) else [None]
        if not isinstance(key, str) or not all(start in rows_by_start for start in starts):
            raise MalformedError(f"it does not say where all of {str(key)[:200]} lies")
        its_places = places[[rows_by_start[start] for start in starts]]
        if isinstance(entry, _Tiling):
            tensors[key] = TensorEntry(*entry, its_places)
        else:
            blobs[key] = Place(*its_places[0].tolist())

    for name in machine.file_numbers:
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            raise MalformedError(f"it names {name[:200]!r}, which is no file in its folder")
    return Index(tensors, blobs, _paths(fields.get("planner_data")), list(machine.file_numbers), places)


def parse(pickled: bytes) -> Index:
    """The index in the bytes of a `.metadata`. Raises MalformedError if they hold none."""
    machine = _IndexMachine(pickled)
    try:
        machine.run()
        return _index(machine.stack[-1].state, machine)
    except (AttributeError, LookupError, TypeError) as error:
        raise MalformedError("it is no index of a distributed checkpoint") from error
