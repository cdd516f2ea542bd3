"""Compares unpickled data by content."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from megatron_ext.containers.records import Global, Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.views import Storage, View

SameTensors = Callable[[View, View], bool]
_Branch = tuple[str, Any, Any]  # a path, and what each side has there

# Under these keys any value is a secret. Under the next only text is, since most tokens and keys are counts.
_SECRET_KEY = re.compile(r"secret|passw|passphrase|pwd|credential|api[-_]?key", re.IGNORECASE)
_SECRET_TEXT_KEY = re.compile(r"token(?!iz)|key|auth|cookie|webhook|signature|dsn\b", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"://[^/\s]*@|\bhf_[A-Za-z0-9]{20}|(token|key|secret|password)=", re.IGNORECASE)
_SETS = ("set", "frozenset")


def _tensor(value: Any) -> View | None:
    return View.of(value, (value.numel,)) if isinstance(value, Storage) else as_view(value)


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
    return "a tensor" if _tensor(value) else f"a {type(value).__name__}"


def _spelt_alike(value: Any) -> Any:
    """NumPy 2 renamed its core module, and pickle protocol 2 has Python 2's name for the builtins."""
    if not isinstance(value, Global):
        return value
    return Global(value.module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), value.name)


def _comparable_keys(mapping: dict[Any, Any]) -> tuple[dict[Any, Any], list[Any]]:
    """The entries by key, and the keys that are objects. Those equal nothing in another file, so they get numbers."""
    entries: dict[Any, Any] = {}
    objects: list[Any] = []
    for key, value in mapping.items():
        if isinstance(key, (Record, View)):
            entries[f"<key {len(objects)}>"] = value
            objects.append(key)
        else:
            entries[key] = value
    return entries, objects


def _arguments(record: Record) -> Any:
    """A set is pickled in the order of its hashes, which changes from process to process."""
    is_set = isinstance(record.maker, Global) and record.maker.name in _SETS
    if not is_set or len(record.args) != 1 or not isinstance(record.args[0], list):
        return record.args
    return sorted(record.args[0], key=lambda item: repr(item) if isinstance(item, (str, int, float)) else "")


def differences(a: Any, b: Any, same_tensors: SameTensors, path: str = "") -> Iterator[str]:
    """One line for each place where the two differ, with secrets hidden. Lists equal tuples; NaN equals NaN."""
    seen: dict[tuple[int, int], tuple[Any, Any]] = {}
    pending: list[_Branch] = [(path, a, b)]
    while pending:
        path, a, b = pending.pop()
        if (id(a), id(b)) in seen and not isinstance(a, (str, int, float, type(None))):
            continue
        seen[id(a), id(b)] = (a, b)
        inner: list[_Branch] = []
        if (left := _tensor(a)) and (right := _tensor(b)):
            if not same_tensors(left, right):
                yield f"{path}: the tensors differ"
        elif isinstance(a, dict) and isinstance(b, dict):
            (a, objects_a), (b, objects_b) = _comparable_keys(a), _comparable_keys(b)
            inner = [(f"{path} (a key)", x, y) for x, y in zip(objects_a, objects_b)]
            for key in {**a, **b}:
                place = f"{path}.{key}" if path else str(key)
                if key in a and key in b:
                    inner.append((place, a[key], b[key]))
                else:
                    yield f"{place}: only in {'A' if key in a else 'B'}"
        elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
            inner = [(f"{path}[{index}]", x, y) for index, (x, y) in enumerate(zip(a, b))]
        elif isinstance(a, Record) and isinstance(b, Record):
            inner = [(path, getattr(a, f), getattr(b, f)) for f in ("maker", "state", "items", "entries")]
            inner.append((path, _arguments(a), _arguments(b)))
        elif _spelt_alike(a) != _spelt_alike(b) and (a == a or b == b):
            yield f"{path}: {_brief(a, path)} against {_brief(b, path)}"
        pending.extend(reversed(inner))
