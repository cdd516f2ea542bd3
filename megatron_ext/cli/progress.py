"""Progress with rate and time left: a bar on a terminal, plain lines in a job log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from megatron_ext.core.errors import size_text

ReportProgress = Callable[[int, int], None]  # takes the bytes that are done, and the bytes in all

_QUIET_SECONDS = 1  # shorter work leaves no line in a log
_MEASURE_SECONDS = 1  # from then until the first line, so that it has a rate
_LINE_SECONDS = 10
_RATE_SECONDS = 120  # the rate is that of this last stretch


class _Meter:
    """rich's rate meter, which can also draw itself as a bar. Importing rich is slow, so it is made when needed."""

    def __init__(self, label: str, done_bytes: int, total_bytes: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._progress = Progress(
            TextColumn(label),
            BarColumn(20),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
            speed_estimate_period=_RATE_SECONDS,
        )
        # What is done already, as by an earlier run, does not count towards the rate.
        self._progress.add_task("", completed=done_bytes, total=total_bytes)
        (self._task,) = self._progress.tasks

    def update(self, done_bytes: int, total_bytes: int) -> None:
        self._progress.update(self._task.id, completed=done_bytes, total=total_bytes)

    def describe(self) -> str:
        """Such as ' 40%  2.0 GB of 5.0 GB, 1.0 GB/s, 0:00:03 left'."""
        done_bytes = int(self._task.completed)
        total_bytes = int(self._task.total or 0)
        percent = 100 * done_bytes // max(total_bytes, 1)
        rate = f"{size_text(self._task.speed or 0)}/s"

        seconds_left = self._task.time_remaining
        time_left = "starting" if seconds_left is None else f"{timedelta(seconds=seconds_left)} left"
        return f"{percent:3d}%  {size_text(done_bytes)} of {size_text(total_bytes)}, {rate}, {time_left}"

    def draw(self) -> None:
        self._progress.update(self._task.id, description=self.describe())
        self._progress.start()

    def erase(self) -> None:
        self._progress.stop()


class _Bar:
    """For a terminal: a bar that is gone when the work is."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._meter: _Meter | None = None

    def report(self, done_bytes: int, total_bytes: int) -> None:
        if self._meter is None:
            self._meter = _Meter(self._label, done_bytes, total_bytes)
        self._meter.update(done_bytes, total_bytes)
        self._meter.draw()

    def close(self) -> None:
        if self._meter is not None:
            self._meter.erase()


class _Lines:
    """For a job log: a line now and then, and a last one if there were any."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._meter: _Meter | None = None
        self._due = time.monotonic() + _QUIET_SECONDS
        self._has_printed = False

    def report(self, done_bytes: int, total_bytes: int) -> None:
        is_due = time.monotonic() >= self._due
        is_finished = done_bytes == total_bytes
        if self._meter is None:
            if is_due and not is_finished:
                self._meter = _Meter(self._label, done_bytes, total_bytes)
                self._due = time.monotonic() + _MEASURE_SECONDS
            return

        self._meter.update(done_bytes, total_bytes)
        if is_due or (is_finished and self._has_printed):
            print(f"{self._label}: {self._meter.describe()}", file=sys.stderr, flush=True)
            self._due = time.monotonic() + _LINE_SECONDS
            self._has_printed = True

    def close(self) -> None:
        """The lines stay."""


@contextmanager
def shown(label: str, quiet: bool = False) -> Iterator[ReportProgress | None]:
    """Gives a command's `progress` function, which writes to standard error. Any thread may call it."""
    if quiet:
        yield None
        return

    display = _Bar(label) if sys.stderr.isatty() else _Lines(label)
    lock = threading.Lock()

    def report(done_bytes: int, total_bytes: int) -> None:
        with lock:
            display.report(done_bytes, total_bytes)

    try:
        yield report
    finally:
        display.close()
