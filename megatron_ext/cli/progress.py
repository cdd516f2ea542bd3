"""Progress with rate and time left: a bar on a terminal, plain lines in a job log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from megatron_ext.core.errors import size_text

Report = Callable[[int, int], None]
_LINE_SECONDS = 10
_QUIET_SECONDS = 1  # short work shows nothing


class _Meter:
    """Bytes that an earlier run wrote do not count towards the rate."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.started = time.monotonic()

    def describe(self, done: int, total: int) -> str:
        if self.first is None:
            self.first, self.started = done, time.monotonic()
        rate = (done - self.first) / max(time.monotonic() - self.started, 1e-6)
        left = f"{timedelta(seconds=round((total - done) / rate))} left" if rate else "starting"
        return (
            f"{100 * done // max(total, 1):3d}%  {size_text(done)} of {size_text(total)}, {size_text(rate)}/s, {left}"
        )


def _lines(label: str) -> Report:
    meter, due, shown = _Meter(), time.monotonic() + _QUIET_SECONDS, False

    def report(done: int, total: int) -> None:
        nonlocal due, shown
        text = meter.describe(done, total)
        if time.monotonic() >= due or (shown and done == total):
            print(f"{label}: {text}", file=sys.stderr, flush=True)
            due, shown = time.monotonic() + _LINE_SECONDS, True

    return report


def _bar(label: str, stack: ExitStack) -> Report:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    meter = _Meter()
    bar = Progress(
        TextColumn(label),
        BarColumn(20),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task("")
    stack.callback(bar.stop)

    def report(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total, description=meter.describe(done, total))
        bar.start()

    return report


@contextmanager
def shown(label: str, quiet: bool = False) -> Iterator[Report | None]:
    with ExitStack() as stack:
        yield None if quiet else _bar(label, stack) if sys.stderr.isatty() else _lines(label)
