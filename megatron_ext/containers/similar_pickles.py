"""Reads the pickles of many ranks' files, and runs only those parts of each that differ from the one before.

Each pickle makes a dict. A part is the operations that make one of its keys or values. If the next pickle has the
same bytes there, and they refer to the same earlier objects, they make the same object, and so the files share it.
Only its tensors are made anew, since those lie in the next file.
"""

from __future__ import annotations

import io
import pickle
import re
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from megatron_ext.containers import unpickle
from megatron_ext.containers.records import Global, Size, walk
from megatron_ext.containers.storages import Storages
from megatron_ext.core.errors import MalformedError
from megatron_ext.core.views import Storage, View

_PROTOCOL_2 = pickle.PROTO + b"\x02"  # torch's. Later ones number their memo implicitly, so no part can be skipped
# The number in "cuda:3", where the rest of a storage's id follows: a memo entry, the size, the tuple and BINPERSID.
_DEVICE_NUMBER = re.compile(rb":[1-9](?=(?:q.|r....)(?:K.|M..|J....)t(?:q.|r....)Q)", re.DOTALL)
_NEVER_HOLD_TENSORS = (str, Global, Size)
_MOST_TRACES = 20_000

_Places = dict[Any, "_Places | None"]  # the keys of nested dicts that lead to tensors, with None for a tensor


@dataclass
class _Part:
    """The operations that make one key or value, and all that running them does."""

    content: bytes
    value: Any
    borrowed: dict[int, Any]  # what they take from the memo of earlier parts
    remembered: dict[int, Any]  # what they add to the memo
    empty_records: list[bytes]  # the zip's records for its storages without elements
    storage_keys: dict[Storage, str]  # of its other storages
    places: _Places  # of the tensors in those


@dataclass
class _Trace:
    """What the operations have done that made one item of the stack so far."""

    start: int  # in the pickle
    memo_start: int
    fetched: set[int]  # indices of the memo
    storage_keys: dict[Storage, str]
    taken_over: list[_Part] = field(default_factory=list)
    is_run: bool = True  # whether any of the operations were run


def _places(tree: Any, seen_ids: set[int]) -> _Places | None:
    """Where the tensors with elements lie in nested dicts. None if one lies anywhere else."""
    if not isinstance(tree, dict) or id(tree) in seen_ids:
        return None
    seen_ids.add(id(tree))
    places: _Places = {}
    others = [list(tree), getattr(tree, "__dict__", None)]
    for key, value in tree.items():
        if isinstance(value, View):
            if value.storage.numel:
                places[key] = None
        elif (inner := _places(value, seen_ids)) is None:
            others.append(value)
        elif inner:
            places[key] = inner
    if any(isinstance(value, (View, Storage)) and _has_bytes(value) for value, _ in walk(others)):
        return None
    return places


def _has_bytes(value: View | Storage) -> bool:
    storage = value.storage if isinstance(value, View) else value
    return storage.numel > 0


def _moved(tree: Any, places: _Places, storages: dict[Storage, Storage]) -> Any:
    """A copy of nested dicts, whose tensors at these places lie in other storages."""
    moved = tree.copy()
    if isinstance(tree, OrderedDict):
        vars(moved).update(vars(tree))
    for key, inner in places.items():
        old = tree[key]
        if inner is None:
            moved[key] = View(storages[old.storage], old.dtype, old.offset, old.shape, old.strides, old.requires_grad)
        else:
            moved[key] = _moved(old, inner, storages)
    return moved


class _Resolver:
    """Notes which storages the operations refer to."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self.storage_keys: dict[Storage, str] = {}

    def __call__(self, identifier: Any) -> Storage:
        storage = self._storages.storage_for(identifier)
        self.storage_keys[storage] = identifier[2]
        return storage


class _Reading:
    """The reading of one pickle, with the help of the parts of an earlier one."""

    def __init__(self, pickled: bytes, storages: Storages, earlier_parts: list[_Part | None]) -> None:
        self._comparable = _DEVICE_NUMBER.sub(b":0", pickled)
        self._file = io.BytesIO(pickled)
        self._storages = storages
        self._earlier_parts = earlier_parts
        self._resolver = _Resolver(storages)
        self._machine = unpickle.Machine(self._file, self._resolver)
        self._traces: list[_Trace] = []
        self.parts: list[_Part | None] = []  # by their place on the stack. None for one that cannot be shared

    def load(self) -> Any:
        """The object that the pickle makes."""
        machine = self._machine
        machine.run(until_marks=1)
        items = machine.stack
        for _ in range(_MOST_TRACES):
            if machine.stack is not items or machine.has_stopped:
                break
            trace = _Trace(self._file.tell(), len(machine.memo), set(), {})
            machine.fetched = trace.fetched
            self._resolver.storage_keys = trace.storage_keys
            if part := self._take_over(len(items)):
                trace.taken_over.append(part)
                trace.is_run = False
            elif self._comparable[trace.start : trace.start + 1] == pickle.SETITEMS:
                self._make_parts(items)
                break
            else:
                machine.run(until_marks=1)
            self._add(trace, len(items))
        machine.fetched = set()
        self._resolver.storage_keys = {}
        return machine.result()

    def _take_over(self, place: int) -> _Part | None:
        """Does all that the earlier pickle's part did, if this one goes on with the same."""
        part = self._earlier_parts[place] if place < len(self._earlier_parts) else None
        if part is None or not self._comparable.startswith(part.content, self._file.tell()):
            return None
        memo = self._machine.memo
        for index, value in part.borrowed.items():
            own = memo.get(index)
            if own is not value and not (isinstance(value, (str, Global)) and own == value):
                return None
        value = part.value
        if part.places:
            moved = {old: self._storages.like(key, old) for old, key in part.storage_keys.items()}
            value = _moved(value, part.places, moved)
        self._storages.empty_records += part.empty_records
        self._file.seek(len(part.content), io.SEEK_CUR)
        self._machine.push_finished(value, part.remembered)
        return part

    def _add(self, trace: _Trace, stack_height: int) -> None:
        """An operation that does not raise the stack has used up items of it, or changed the last."""
        self._traces.append(trace)
        while len(self._traces) > max(1, stack_height):
            later = self._traces.pop()
            earlier = self._traces[-1]
            earlier.fetched |= later.fetched
            earlier.storage_keys |= later.storage_keys
            earlier.taken_over += later.taken_over
            earlier.is_run = True

    def _make_parts(self, items: list[Any]) -> None:
        memo = self._machine.memo
        entries = iter(memo.items())
        position = 0  # of `entries`
        stops = [(trace.start, trace.memo_start) for trace in self._traces[1:]] + [(self._file.tell(), len(memo))]
        for value, trace, (stop, memo_stop) in zip(items, self._traces, stops):
            if trace.taken_over:
                self.parts.append(None if trace.is_run else trace.taken_over[0])
                continue
            remembered = dict(islice(entries, trace.memo_start - position, memo_stop - position))
            position = memo_stop
            borrowed = {index: memo[index] for index in trace.fetched if index not in remembered}
            self.parts.append(_part(self._comparable[trace.start : stop], value, borrowed, remembered, trace))


def _part(content: bytes, value: Any, borrowed: dict[int, Any], memo: dict[int, Any], trace: _Trace) -> _Part | None:
    places: _Places | None = {}
    if trace.storage_keys:
        places = _places(value, set())
        # Should a later part refer to one of the others, the whole pickle is run after all.
        memo = {index: inner for index, inner in memo.items() if isinstance(inner, _NEVER_HOLD_TENSORS)}
    if places is None:
        return None
    empty_records = [Storages.record_name(key) for storage, key in trace.storage_keys.items() if not storage.numel]
    storage_keys = {storage: key for storage, key in trace.storage_keys.items() if storage.numel}
    return _Part(content, value, borrowed, memo, empty_records, storage_keys, places)


class SimilarPickles:
    """Loads pickles one after another. What they make may share objects, and so must not be changed."""

    def __init__(self) -> None:
        self._parts: list[_Part | None] = []

    def load(self, pickled: bytes, storages: Storages) -> Any:
        """The object that a pickle makes. Its storages are entered in `storages`."""
        if not pickled.startswith(_PROTOCOL_2):
            return unpickle.load(io.BytesIO(pickled), storages.storage_for)
        earlier_parts, self._parts = self._parts, []
        reading = _Reading(pickled, storages, earlier_parts)
        try:
            root = reading.load()
        except (MalformedError, LookupError, RecursionError):  # a plain reading tells whether the pickle is at fault
            storages.clear()
            if earlier_parts:
                return self.load(pickled, storages)
            return unpickle.load(io.BytesIO(pickled), storages.storage_for)
        self._parts = reading.parts
        return root
