"""Compares unpickled data by content."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from megatron_ext.containers.records import Global, Record, Storage, View
from megatron_ext.containers.torch_objects import as_view

SameTensors = Callable[[View, View], bool]


def _tensor(value: Any) -> View | None:
    return View.of(value, (value.numel,)) if isinstance(value, Storage) else as_view(value)


def _brief(value: Any) -> str:
    simple = value is None or isinstance(value, (str, int, float))
    if isinstance(value, Global):
        return str(value)[:120]
    return repr(value)[:60] if simple else "a tensor" if _tensor(value) else f"a {type(value).__name__}"


def _spelt_alike(value: Any) -> Any:
    """NumPy 2 renamed its core module."""
    return Global(value.module.replace("numpy._core", "numpy.core"), value.name) if isinstance(value, Global) else value


def differences(a: Any, b: Any, same_tensors: SameTensors, path: str = "") -> Iterator[str]:
    """One line for each place where the two differ. Lists equal tuples; NaN equals NaN."""
    seen: dict[tuple[int, int], tuple[Any, Any]] = {}
    pending = [(path, a, b)]
    while pending:
        path, a, b = pending.pop()
        if (id(a), id(b)) in seen and not isinstance(a, (str, int, float, type(None))):
            continue
        seen[id(a), id(b)] = (a, b)
        inner: list[tuple[str, Any, Any]] = []
        if (left := _tensor(a)) and (right := _tensor(b)):
            if not same_tensors(left, right):
                yield f"{path}: the tensors differ"
        elif isinstance(a, dict) and isinstance(b, dict):
            for key in (*a, *(key for key in b if key not in a)):
                place = f"{path}.{key}" if path else str(key)
                if key in a and key in b:
                    inner.append((place, a[key], b[key]))
                else:
                    yield f"{place}: only in {'A' if key in a else 'B'}"
        elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
            inner = [(f"{path}[{index}]", x, y) for index, (x, y) in enumerate(zip(a, b))]
        elif isinstance(a, Record) and isinstance(b, Record):
            inner = [(path, getattr(a, f), getattr(b, f)) for f in ("maker", "args", "state", "items", "entries")]
        elif _spelt_alike(a) != _spelt_alike(b) and (a == a or b == b):
            yield f"{path}: {_brief(a)} against {_brief(b)}"
        pending.extend(reversed(inner))
