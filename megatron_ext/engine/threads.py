"""Shares work out to threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_threads(function: Callable[[Item], Outcome], items: Iterable[Item], workers: int) -> list[Outcome]:
    """The function's result for each item, in order. After a failure, no further item is begun."""
    if workers == 1:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and `inspect` needs no threads

    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
