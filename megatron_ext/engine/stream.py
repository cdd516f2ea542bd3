"""The data path: gather a window, checksum it, write it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

from megatron_ext.core.dtypes import Array
from megatron_ext.core.plan import Plan
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.checksums import Span, Spans
from megatron_ext.engine.journal import Extent, Receipt
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.resources import Resources
from megatron_ext.engine.schedule import Piece, Transfer
from megatron_ext.engine.windows import Batch, Window, divide
from megatron_ext.storage.store import open_store


def stream(
    batches: list[Batch], plan: Plan, data: Path, resources: Resources, after_batch: Callable[[Batch, Receipt], None]
) -> None:
    """Writes the batches into the plan's files under `data`, on threads. Each thread calls `after_batch` itself."""
    extents = _extents(plan)
    queues = _Queues(batches, resources.workers)
    stop = threading.Event()
    errors: list[BaseException] = []

    def work(writer: _Writer, thread_index: int, ended: threading.Event) -> None:
        try:
            with closing(writer):
                while batch := queues.take(thread_index):
                    for load in batch.loads(resources.window_bytes):
                        if stop.is_set():
                            return
                        writer.write_load(load)
                    after_batch(batch, writer.take_receipt(batch))
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            ended.set()

    # Events, because Thread.join can take a live thread for ended after a signal has interrupted it.
    endings = []
    try:
        for thread_index in range(min(resources.workers, len(batches))):
            writer = _Writer(data, extents, resources)
            ended = threading.Event()
            threading.Thread(target=work, args=(writer, thread_index, ended)).start()
            endings.append(ended)
        for ended in endings:
            ended.wait()
    finally:
        stop.set()
        for ended in endings:
            ended.wait()
    if errors:
        raise errors[0]


def _extents(plan: Plan) -> dict[Storage, Extent]:
    extents = {}
    for name, file in plan.files.items():
        for byte_offset, storage in file.extents:
            extents[storage] = Extent(name, byte_offset)
    return extents


class _Queues:
    """Each thread has consecutive batches of its own, and then helps with the end of the longest queue."""

    def __init__(self, batches: list[Batch], thread_count: int) -> None:
        self._queues = [deque(share) for share in divide(batches, thread_count)]
        self._lock = threading.Lock()

    def take(self, thread_index: int) -> Batch | None:
        with self._lock:
            if own_queue := self._queues[thread_index]:
                return own_queue.popleft()
            if longest_queue := max(self._queues, key=len):
                return longest_queue.pop()
            return None


class _Writer:
    """One thread's way from the source files to the target files."""

    def __init__(self, data: Path, extents: Mapping[Storage, Extent], resources: Resources) -> None:
        self._data = str(data)
        self._extents = extents
        self._reader = Reader(resources.scratch_bytes, resources.open_files)
        self._store = open_store(resources.open_files)
        self._written: Spans[Extent] = Spans()

    def close(self) -> None:
        self._reader.close()
        self._store.close()  # network file systems report failed writes here

    def write_load(self, windows: list[Window]) -> None:
        """Reads, checksums and writes windows that fit the reader's memory together."""
        self._reader.recycle()
        writes: list[Piece] = []
        for window in windows:
            writes += self._gather(window)
        schedule = self._reader.take_schedule()
        schedule.writes = writes
        schedule.run(self._reader, self)

    def _gather(self, window: Window) -> Iterator[Piece]:
        """Queues the filling of the window's arrays, and gives the pieces of them that are to be written."""
        reader = self._reader
        arrays = {}
        for part, box in window.boxes.items():
            tensor = window.job.value[part]
            arrays[part] = reader.scratch(box.shape, tensor.dtype)
            tensor.gather(box, arrays[part], reader)
        for part, box, target in window.writes():
            values = arrays[part][box.within(window.boxes[part])]
            if not values.flags.c_contiguous:
                contiguous = reader.scratch(values.shape, values.dtype)
                reader.copy(contiguous, values)
                values = contiguous
            yield from _pieces(target, values)

    def write(self, transfer: Transfer, span: Span) -> None:
        extent = self._extents[transfer.storage]
        path = f"{self._data}/{extent.file_name}"
        self._store.put(path, extent.byte_offset + transfer.start, transfer.nbytes, transfer.buffers)
        self._written.add(extent, span)

    def take_receipt(self, batch: Batch) -> Receipt:
        """All that was written and read since the last receipt."""
        return Receipt(batch.index, self._written.drain(), self._reader.spans.drain())


def _pieces(target: View, values: Array) -> Iterator[Piece]:
    """Contiguous values as the runs of bytes that they become in the target's storage."""
    if target.contiguous:
        yield Piece(target.storage, target.offset * target.dtype.itemsize, values)
        return
    for index in range(target.shape[0]):
        offset = target.offset + index * target.strides[0]
        row = View(target.storage, target.dtype, offset, target.shape[1:], target.strides[1:])
        yield from _pieces(row, values[index, ...])
