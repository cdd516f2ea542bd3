"""The pass that only reads: it shares tensors out to threads, reports progress, and checks the CRCs of what was read.

Reading a storage works out the CRC of each span on the way, so that the check reads only what is left over.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from megatron_ext.core.errors import DamagedError
from megatron_ext.engine import piecewise
from megatron_ext.engine.checksums import Span, Spans
from megatron_ext.engine.reader import Reader, RecordedCrc
from megatron_ext.engine.resources import given_cpus
from megatron_ext.engine.threads import in_threads

Item = TypeVar("Item")
Finding = TypeVar("Finding")
ReportProgress = Callable[[int, int], None]  # is given the bytes that are done, and the bytes in all

_MOST_THREADS = 8
_SCRATCH_BYTES = 32 * piecewise.WINDOW  # for each thread: two windows, and their casts
_SAMPLING_SCRATCH_BYTES = 8 * piecewise.WINDOW


class WrongCrc(NamedTuple):
    """A storage that failed its check."""

    path: str
    error: DamagedError


class Scan:
    """One pass over tensors. What it has read can be trusted only after `check_crcs` or `wrong_crcs`."""

    def __init__(self, threads: int | None = None, sound: set[RecordedCrc] | None = None) -> None:
        """Scans of the same files may share the set of `sound` storages, so that each is checked only once."""
        self._threads = min(given_cpus(), _MOST_THREADS) if threads is None else threads
        self._sound = set() if sound is None else sound
        self._spans_read: Spans[RecordedCrc] = Spans()
        self._lock = threading.Lock()

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        """A reader for the calling thread. What it reads becomes part of the scan."""
        with Reader(_SCRATCH_BYTES) as reader:
            yield reader
        with self._lock:
            for storage, spans in reader.spans.drain():
                self._spans_read.extend(storage, spans)

    def each(
        self,
        examine: Callable[[Item, Reader], Finding],
        nbytes_by_item: Mapping[Item, int],
        progress: ReportProgress | None = None,
    ) -> list[Finding]:
        """Examines every item, several at a time. The findings are in the items' order."""
        total_bytes = sum(nbytes_by_item.values())
        done_bytes = 0

        def examine_and_report(item: Item) -> Finding:
            nonlocal done_bytes
            with self.reader() as reader:
                finding = examine(item, reader)
            with self._lock:
                done_bytes += nbytes_by_item[item]
                if progress:
                    progress(done_bytes, total_bytes)
            return finding

        return in_threads(examine_and_report, nbytes_by_item, self._threads)

    def check_crcs(self) -> None:
        """Raises if a storage that was read from is damaged."""
        spans_read = dict(self._spans_read.drain())

        def check(storage: RecordedCrc) -> None:
            self._check(storage, spans_read[storage])

        in_threads(check, sorted(spans_read), self._threads)

    def wrong_crcs(self, storages: Iterable[RecordedCrc]) -> list[WrongCrc]:
        """Every one of these storages that is damaged, whether it was read from or not."""
        spans_read = dict(self._spans_read.drain())

        def failure_of(storage: RecordedCrc) -> WrongCrc | None:
            try:
                self._check(storage, spans_read.get(storage, ()))
            except DamagedError as error:
                return WrongCrc(storage.path, error)
            return None

        failures = in_threads(failure_of, storages, self._threads)
        return [failure for failure in failures if failure is not None]

    def _check(self, storage: RecordedCrc, spans_read: Iterable[Span]) -> None:
        if storage in self._sound:
            return
        with Reader(open_files=1) as reader:
            reader.check(storage, spans_read)
        self._sound.add(storage)


def find_in_samples(examine: Callable[[Item, Reader], Finding | None], items: Iterable[Item]) -> list[Finding]:
    """A quick scan, for `examine` to find what is odd in samples of each item.

    Checking a CRC would read all of a storage. So only those behind the first finding are checked: damage is the
    better explanation, if there is any.
    """
    findings: list[Finding] = []
    with Reader(_SAMPLING_SCRATCH_BYTES) as reader:
        for item in items:
            reader.spans.drain()
            finding = examine(item, reader)
            if finding is None:
                continue
            if not findings:
                reader.check_touched()
            findings.append(finding)
    return findings
