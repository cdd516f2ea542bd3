"""The data path: make some pages of the target whole in memory, checksum them, and write them."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Protocol

import numpy as np

from megatron_ext.core.output import Content, Output
from megatron_ext.core.plan import Plan
from megatron_ext.engine import ranges, stripes
from megatron_ext.engine.checksums import Span, Spans
from megatron_ext.engine.journal import Receipt
from megatron_ext.engine.ranges import Batch, Range
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.resources import Resources
from megatron_ext.engine.schedule import Checksums
from megatron_ext.engine.slots import Slots, extents_in
from megatron_ext.engine.threads import on_threads
from megatron_ext.storage.store import open_store

_ALIGNMENT_BYTES = 64
_NO_SPAN = Span(0, 0, 0)


class Sink(Protocol):
    """What takes the bytes of the target's files: see `Store`."""

    def put(self, path: str, byte_offset: int, nbytes: int, buffers: Sequence[memoryview]) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Pass:
    """One pass over the plan's files under `data`. The first leaves the late pages out, and the second writes them."""

    plan: Plan
    slots: Slots
    data: Path
    left_out: Mapping[str, Sequence[Range]] = field(default_factory=dict)  # by file
    crcs: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by file, of each extent, if they are known
    sink: Sink | None = None  # for all threads. By default each has a store of its own


def stream(
    batches: list[Batch], its_pass: Pass, resources: Resources, after_batch: Callable[[Batch, Receipt], None]
) -> None:
    """Writes the batches, on threads. Each thread calls `after_batch` itself."""
    queues = _Queues(batches, resources.workers)

    def work(thread_index: int, stop: threading.Event) -> None:
        with closing(_Writer(its_pass, resources)) as writer:
            while batch := queues.take(thread_index):
                for load in batch.loads(its_pass.plan, resources.window_bytes):
                    if stop.is_set():
                        return
                    writer.write_load(load)
                after_batch(batch, writer.take_receipt(batch))

    on_threads(work, min(resources.workers, len(batches)))


class _Queues:
    """Each thread has consecutive batches of its own, and then helps with the end of the longest queue."""

    def __init__(self, batches: list[Batch], thread_count: int) -> None:
        self._queues = [deque(share) for share in ranges.divide(batches, thread_count)]
        self._lock = threading.Lock()

    def take(self, thread_index: int) -> Batch | None:
        with self._lock:
            if own_queue := self._queues[thread_index]:
                return own_queue.popleft()
            if longest_queue := max(self._queues, key=len):
                return longest_queue.pop()
            return None


@dataclass(slots=True)
class _Pages:
    """A part of a range, and the memory in which it is made."""

    name: str
    file: Output
    start: int
    stop: int
    memory: memoryview

    def memory_of(self, start: int, stop: int) -> memoryview:
        """That for these bytes of the file."""
        return self.memory[start - self.start : stop - self.start]

    def overlap(self, byte_offset: int, nbytes: int) -> tuple[int, int]:
        """The start and stop of those of these bytes that lie here. If there are none, the two are equal."""
        start = max(self.start, byte_offset)
        return start, max(start, min(self.stop, byte_offset + nbytes))

    def fill(self, byte_offset: int, content: Content) -> None:
        """Takes its part of content that lies at this byte of the file."""
        start, stop = self.overlap(byte_offset, len(content))
        if start < stop:
            self.memory_of(start, stop)[:] = memoryview(content)[start - byte_offset : stop - byte_offset]


class _Writer:
    """One thread's way from the source files to the target files. It is given the parts of each range in order."""

    def __init__(self, its_pass: Pass, resources: Resources) -> None:
        self._pass = its_pass
        self._reader = Reader(resources.scratch_bytes, resources.open_files)
        self._store = its_pass.sink or open_store(resources.open_files)
        self._memory = np.empty(max(resources.window_bytes, ranges.PAGE_BYTES), np.uint8).data
        self._written: Spans[str] = Spans()
        self._storages: dict[str, dict[int, Span]] = {}  # what this batch has of each extent, by file and index
        self._last_tail = ("", b"")  # the file's name, and its tail

    def close(self) -> None:
        self._reader.close()
        self._store.close()  # network file systems report failed writes here

    def write_load(self, load: list[Range]) -> None:
        """Makes and writes parts of ranges that fit the memory together."""
        all_pages = self._in_memory(load)
        self._reader.recycle()
        wanted = [part for pages in all_pages for part in _storage_parts(pages)]
        stripes.fill(wanted, self._pass.slots, self._reader)
        checksums = self._reader.take_schedule().run(self._reader)
        for pages in all_pages:
            _fill_head(pages)
            self._fill_trailers(pages, checksums)
            for start, stop in self._not_left_out(pages):
                memory = pages.memory_of(start, stop)
                self._written.add(pages.name, Span(start, stop, checksums.crc_of(memory)))
                self._store.put(f"{self._pass.data}/{pages.name}", start, len(memory), [memory])

    def _in_memory(self, load: list[Range]) -> list[_Pages]:
        aligned_sizes = [part.nbytes + -part.nbytes % _ALIGNMENT_BYTES for part in load]
        if sum(aligned_sizes) > len(self._memory):
            self._memory = np.empty(sum(aligned_sizes), np.uint8).data
        all_pages = []
        position = 0
        for (name, start, stop), nbytes in zip(load, aligned_sizes):
            memory = self._memory[position : position + stop - start]
            all_pages.append(_Pages(name, self._pass.plan.files[name], start, stop, memory))
            position += nbytes
        return all_pages

    def _fill_trailers(self, pages: _Pages, checksums: Checksums) -> None:
        """A CRC that is not known yet comes out wrong, in pages that are left out."""
        trailers = pages.file.trailers
        if trailers is None:
            return
        known_crcs = self._pass.crcs.get(pages.name)
        spans = self._storages.setdefault(pages.name, {})
        for index, byte_offset, storage in extents_in(pages.file, pages.start, pages.stop):
            start, stop = pages.overlap(byte_offset, storage.nbytes)
            span = spans.get(index, Span(start - byte_offset, start - byte_offset, 0))
            if start < stop:
                crc = checksums.crc_of(pages.memory_of(start, stop), span.crc)
                span = spans[index] = Span(span.start, stop - byte_offset, crc)
            if byte_offset + storage.nbytes < pages.stop:
                crc = known_crcs[index] if known_crcs else span.crc
                pages.fill(byte_offset + storage.nbytes, trailers.after(index, crc))

        if pages.stop > trailers.tail_offset and pages.name not in self._pass.left_out:
            if self._last_tail[0] != pages.name:
                crcs = known_crcs or [spans.get(index, _NO_SPAN).crc for index in range(len(pages.file.extents))]
                self._last_tail = (pages.name, trailers.tail(crcs))
            pages.fill(trailers.tail_offset, self._last_tail[1])

    def _not_left_out(self, pages: _Pages) -> Iterator[tuple[int, int]]:
        left_out = self._pass.left_out.get(pages.name, ())
        position = pages.start
        for index in range(bisect_right(left_out, position, key=attrgetter("stop")), len(left_out)):
            if left_out[index].start >= pages.stop:
                break
            if position < left_out[index].start:
                yield position, left_out[index].start
            position = left_out[index].stop
        if position < pages.stop:
            yield position, pages.stop

    def take_receipt(self, batch: Batch) -> Receipt:
        """All that was written and read since the last receipt."""
        storages = [
            (name, list(spans.items())) for name, spans in self._storages.items() if name in self._pass.left_out
        ]
        self._storages = {}
        return Receipt(batch.index, self._written.drain(), storages, self._reader.spans.drain())


def _storage_parts(pages: _Pages) -> Iterator[stripes.StoragePart]:
    """The tensor data in the pages."""
    for _, byte_offset, storage in extents_in(pages.file, pages.start, pages.stop):
        start, stop = pages.overlap(byte_offset, storage.nbytes)
        if start < stop:
            yield stripes.StoragePart(storage, start - byte_offset, pages.memory_of(start, stop))


def _fill_head(pages: _Pages) -> None:
    if pages.file.extents and pages.start >= pages.file.extents[0][0]:
        return
    position = 0
    for content in pages.file.head:
        pages.fill(position, content)
        position += len(content)
