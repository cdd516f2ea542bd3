"""Compares unpickled data by content."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from megatron_ext.containers.records import Global, Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.views import Storage, View

SameTensors = Callable[[View, View], bool]

# Under these keys any value is a secret. Under the next only text is, since most tokens and keys are counts.
_SECRET_KEY = re.compile(r"secret|passw|passphrase|pwd|credential|api[-_]?key", re.IGNORECASE)
_SECRET_TEXT_KEY = re.compile(r"token(?!iz)|key|auth|cookie|webhook|signature|dsn\b", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"://[^/\s]*@|\bhf_[A-Za-z0-9]{20}|(token|key|secret|password)=", re.IGNORECASE)
_SET_CLASSES = ("set", "frozenset")

# (path, what A has there, what B has there). A plain tuple, since there is one for every value of every rank.
_Pair = tuple[str, Any, Any]


def differences(a: Any, b: Any, same_tensors: SameTensors, path: str = "") -> Iterator[str]:
    """One line for each place where the two differ, with secrets hidden. Lists equal tuples; NaN equals NaN."""
    compared: dict[tuple[int, int], tuple[Any, Any]] = {}  # the objects are kept, so that no others get their ids
    pending: list[_Pair] = [(path, a, b)]
    while pending:
        path, a, b = pending.pop()
        if a is b:  # the ranks' files share what they have alike
            continue
        # What is shared is compared once. Plain values are shared by chance, and are reported at each place.
        if (id(a), id(b)) in compared and not isinstance(a, (str, int, float, type(None))):
            continue
        compared[id(a), id(b)] = (a, b)
        inner: list[_Pair] = []
        if (tensor_a := _as_tensor(a)) and (tensor_b := _as_tensor(b)):
            if not same_tensors(tensor_a, tensor_b):
                yield f"{path}: the tensors differ"
        elif isinstance(a, dict) and isinstance(b, dict):
            inner, unmatched = _match_entries(path, a, b)
            yield from unmatched
        elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
            inner = _match_items(path, a, b)
        elif isinstance(a, Record) and isinstance(b, Record):
            inner = _match_fields(path, a, b)
        elif _values_differ(a, b):
            yield f"{path}: {_brief(a, path)} against {_brief(b, path)}"
        pending.extend(reversed(inner))


def _as_tensor(value: Any) -> View | None:
    if isinstance(value, Storage):
        return View.of(value, (value.numel,))
    return as_view(value)


class _Keyed(NamedTuple):
    """A dict whose keys can be looked up in another file's."""

    entries: dict[Any, Any]
    object_keys: list[Any]  # keys that are objects equal nothing in another file, so `entries` has numbers for them


def _keyed(mapping: dict[Any, Any]) -> _Keyed:
    keyed = _Keyed({}, [])
    for key, value in mapping.items():
        if isinstance(key, (Record, View)):
            keyed.entries[f"<key {len(keyed.object_keys)}>"] = value
            keyed.object_keys.append(key)
        else:
            keyed.entries[key] = value
    return keyed


def _plainly_equal(a: Any, b: Any) -> bool:
    """Spares the millions of numbers in a client's state a path each."""
    return isinstance(a, (int, float, str)) and a == b


def _match_items(path: str, a: Sequence[Any], b: Sequence[Any]) -> list[_Pair]:
    pairs = []
    for index, (item_a, item_b) in enumerate(zip(a, b)):
        if not _plainly_equal(item_a, item_b):
            pairs.append((f"{path}[{index}]", item_a, item_b))
    return pairs


def _match_entries(path: str, a: dict[Any, Any], b: dict[Any, Any]) -> tuple[list[_Pair], list[str]]:
    """What both dicts have, to be compared next, and a line for each key that only one has."""
    entries_a, object_keys_a = _keyed(a)
    entries_b, object_keys_b = _keyed(b)
    pairs = [(f"{path} (a key)", key_a, key_b) for key_a, key_b in zip(object_keys_a, object_keys_b)]
    unmatched = []
    for key in entries_a | entries_b:
        place = f"{path}.{key}" if path else str(key)
        if key not in entries_b:
            unmatched.append(f"{place}: only in A")
        elif key not in entries_a:
            unmatched.append(f"{place}: only in B")
        elif not _plainly_equal(entries_a[key], entries_b[key]):
            pairs.append((place, entries_a[key], entries_b[key]))
    return pairs, unmatched


def _match_fields(path: str, a: Record, b: Record) -> list[_Pair]:
    return [
        (path, a.maker, b.maker),
        (path, a.state, b.state),
        (path, a.items, b.items),
        (path, a.entries, b.entries),
        (path, _comparable_args(a), _comparable_args(b)),
    ]


def _comparable_args(record: Record) -> Any:
    """A set is pickled in the order of its hashes, which changes from process to process."""
    is_set = isinstance(record.maker, Global) and record.maker.name in _SET_CLASSES
    if is_set and len(record.args) == 1 and isinstance(record.args[0], list):
        return sorted(record.args[0], key=_order_in_set)
    return record.args


def _order_in_set(item: Any) -> str:
    return repr(item) if isinstance(item, (str, int, float)) else ""


def _values_differ(a: Any, b: Any) -> bool:
    if _spelt_alike(a) == _spelt_alike(b):
        return False
    both_nan = a != a and b != b
    return not both_nan


def _spelt_alike(value: Any) -> Any:
    """NumPy 2 renamed its core module, and pickle protocol 2 has Python 2's name for the builtins."""
    if not isinstance(value, Global):
        return value
    module = value.module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
    return Global(module, value.name)


def _is_secret(value: Any, path: str) -> bool:
    if isinstance(value, str) and (_SECRET_TEXT_KEY.search(path) or _SECRET_TEXT.search(value)):
        return True
    return value is not None and _SECRET_KEY.search(path) is not None


def _brief(value: Any, path: str) -> str:
    """A few words for a value, which are safe in a job's log."""
    if _is_secret(value, path):
        return "(hidden)"
    if isinstance(value, Global):
        return str(value)[:120]
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)[:60]
    if isinstance(value, (list, tuple)):
        return f"a list of {len(value)}"
    if _as_tensor(value):
        return "a tensor"
    return f"a {type(value).__name__}"
