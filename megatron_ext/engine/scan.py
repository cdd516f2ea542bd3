"""The pass that only reads: it shares tensors out to threads, reports progress, and checks the CRCs of what was read.

Reading a storage works out the CRC of each span on the way, so that the check reads only what is left over.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, TypeVar

from megatron_ext.core.errors import DamagedError
from megatron_ext.engine import piecewise
from megatron_ext.engine.checksums import Spans
from megatron_ext.engine.reader import Reader, RecordedCrc
from megatron_ext.engine.resources import REQUESTS_AT_ONCE, given_cpus
from megatron_ext.engine.threads import in_threads
from megatron_ext.storage import buckets

Item = TypeVar("Item")
Finding = TypeVar("Finding")
ReportProgress = Callable[[int, int], None]  # is given the bytes that are done, and the bytes in all

_MOST_THREADS = 8
_BUNDLE_BYTES = 32 << 20
_MOST_IN_BUNDLE = 1024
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
        usual_threads = REQUESTS_AT_ONCE if buckets.are_in_use() else min(given_cpus(), _MOST_THREADS)
        self._threads = usual_threads if threads is None else threads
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

        def examine_and_report(items: list[Item]) -> list[Finding]:
            nonlocal done_bytes
            findings = []
            with self.reader() as reader:
                for item in items:
                    reader.recycle()
                    findings.append(examine(item, reader))
                    with self._lock:
                        done_bytes += nbytes_by_item[item]
                        if progress:
                            progress(done_bytes, total_bytes)
            return findings

        return list(chain.from_iterable(in_threads(examine_and_report, _bundles(nbytes_by_item), self._threads)))

    def check_crcs(self) -> None:
        """Raises if a storage that was read from is damaged."""
        for wrong in self.wrong_crcs(sorted(self._spans_read.by_key)):
            raise wrong.error

    def wrong_crcs(self, storages: Iterable[RecordedCrc]) -> list[WrongCrc]:
        """Every one of these storages that is damaged, whether it was read from or not."""
        spans_read = dict(self._spans_read.drain())

        def failures_among(bundle: list[RecordedCrc]) -> list[WrongCrc]:
            failures = []
            with Reader(open_files=1) as reader:
                for storage in bundle:
                    try:
                        reader.check(storage, spans_read.get(storage, ()))
                        self._sound.add(storage)
                    except DamagedError as error:
                        failures.append(WrongCrc(storage.path, error))
            return failures

        unchecked = {storage: storage.nbytes for storage in storages if storage not in self._sound}
        return list(chain.from_iterable(in_threads(failures_among, _bundles(unchecked), self._threads)))


def _bundles(nbytes_by_item: Mapping[Item, int]) -> Iterator[list[Item]]:
    """Small neighbours go to one reader together, which has their files open and may have read them ahead."""
    bundle: list[Item] = []
    bundle_bytes = 0
    for item, nbytes in nbytes_by_item.items():
        bundle.append(item)
        bundle_bytes += nbytes
        if bundle_bytes >= _BUNDLE_BYTES or len(bundle) == _MOST_IN_BUNDLE:
            yield bundle
            bundle = []
            bundle_bytes = 0
    if bundle:
        yield bundle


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
