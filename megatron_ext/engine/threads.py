"""Shares work out to threads, or to as many of them as the system's limits let start."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def on_threads(work: Callable[[int, threading.Event], None], count: int) -> None:
    """Calls `work` on up to `count` threads, with the thread's index and an event that asks it to stop.

    Any one call must be able to do all the work. The first failure stops all, and is raised.
    """
    stop = threading.Event()
    errors: list[BaseException] = []

    def run(index: int, ended: threading.Event) -> None:
        try:
            work(index, stop)
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            ended.set()

    # Events, because Thread.join can take a live thread for ended after a signal has interrupted it.
    endings = []
    try:
        for index in range(count):
            ended = threading.Event()
            try:
                threading.Thread(target=run, args=(index, ended)).start()
            except RuntimeError:  # 'ulimit -u' or 'ulimit -v' allows no more
                break
            endings.append(ended)
        if count and not endings:
            work(0, stop)
        for ended in endings:
            ended.wait()
    finally:
        stop.set()
        for ended in endings:
            ended.wait()
    if errors:
        raise errors[0]


def in_threads(function: Callable[[Item], Outcome], items: Iterable[Item], workers: int) -> list[Outcome]:
    """The function's result for each item, in order. After a failure, no further item is begun."""
    if workers == 1:
        return list(map(function, items))
    queue = deque(enumerate(items))
    outcomes: dict[int, Outcome] = {}
    errors: dict[int, Exception] = {}

    def work(thread_index: int, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                index, item = queue.popleft()
            except IndexError:
                return
            try:
                outcomes[index] = function(item)
            except Exception as error:
                errors[index] = error
                stop.set()

    on_threads(work, min(workers, len(queue)))
    if errors:
        raise errors[min(errors)]  # the same one however the threads ran
    return [outcomes[index] for index in range(len(outcomes))]
