"""The data path: gather a window, checksum it, write it."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from megatron_ext.core.dtypes import Array
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.checksums import Span, Spans
from megatron_ext.engine.read_schedule import Agenda, Loop, Piece
from megatron_ext.engine.reader import Reader, Stamp
from megatron_ext.engine.resources import Resources
from megatron_ext.engine.windows import Batch, Window, divide
from megatron_ext.storage.descriptors import Descriptors, transfer

Sink = tuple[str, int]  # a target storage: path inside the target folder, and byte offset
_AHEAD = 16


@dataclass(frozen=True)
class Receipt:
    """What one batch wrote and read."""

    batch: int
    written: list[tuple[Sink, list[Span]]]
    read: list[tuple[Stamp, list[Span]]]


def _runs(view: View, data: Array) -> Iterator[Piece]:
    """Contiguous data as the runs of bytes that it becomes in the view's storage."""
    if view.contiguous:
        yield Piece(view.storage, view.offset * view.dtype.itemsize, data)
        return
    for index in range(view.shape[0]):
        offset = view.offset + index * view.strides[0]
        yield from _runs(View(view.storage, view.dtype, offset, view.shape[1:], view.strides[1:]), data[index, ...])


class _Worker:
    """One thread's access to the target files."""

    def __init__(self, folder: str, sinks: Mapping[Storage, Sink], resources: Resources) -> None:
        self.folder, self.sinks, self.resources = folder, sinks, resources
        self.reader = Reader(resources.scratch_bytes, resources.open_files)
        self.files = Descriptors(os.O_WRONLY, resources.open_files)
        self.written: Spans[Sink] = Spans()

    def loops(self, batch: Batch) -> Iterator[Loop]:
        """Each must be run before the next is asked for.

        Those that depend on nothing in memory are made several at a time, because moving data evicts the
        interpreter from the processor's cache.
        """
        window_bytes, burst_bytes = self.resources.window_bytes, self.resources.burst_bytes
        ready: list[Loop] = []
        for windows in batch.windows(window_bytes, burst_bytes or window_bytes):
            agenda = self._agenda(windows)
            if burst_bytes and (loops := agenda.in_bursts(self.reader, self, burst_bytes)):
                ready += loops
            else:
                yield Loop(agenda, self.reader, self)
            if len(ready) >= _AHEAD or self.reader.spilled:  # the arena is the only memory that they may hold
                yield from ready
                ready = []
        yield from ready

    def _agenda(self, windows: list[Window]) -> Agenda:
        reader = self.reader
        reader.recycle()
        writes: list[Piece] = []
        for window in windows:
            job, boxes = window
            arrays = {part: reader.scratch(box.shape, job.value[part].dtype) for part, box in boxes.items()}
            for part, box in boxes.items():
                job.value[part].gather(box, arrays[part], reader)
            for part, box, view in window.writes():
                data = arrays[part][box.within(boxes[part])]
                if not data.flags.c_contiguous:
                    data, strided = reader.scratch(data.shape, data.dtype), data
                    reader.copy(data, strided)
                writes.extend(_runs(view, data))
        return reader.take()._replace(writes=writes)

    def locate(self, storage: Storage) -> tuple[str, int]:
        path, byte_offset = self.sinks[storage]
        return f"{self.folder}/{path}", byte_offset

    def move(self, path: str, byte_offset: int, nbytes: int, buffers: list[memoryview]) -> None:
        transfer(os.pwritev, self.files[path], buffers, byte_offset, nbytes)

    def wants_crc(self, storage: Storage) -> bool:
        return True

    def note(self, storage: Storage, span: Span) -> None:
        self.written.add(self.sinks[storage], span)


def stream(
    todo: list[Batch],
    folder: str,
    sinks: Mapping[Storage, Sink],
    resources: Resources,
    record: Callable[[Batch, Receipt], None],
) -> None:
    """Runs the batches on threads. Each thread has a run of its own, then helps with the end of the longest."""
    lanes = [deque(share) for share in divide(todo, resources.workers)]
    lock, stop = threading.Lock(), threading.Event()
    errors: list[BaseException] = []

    def take(lane: deque[Batch]) -> Batch | None:
        with lock:
            longest = max(lanes, key=len)
            return lane.popleft() if lane else longest.pop() if longest else None

    def work(worker: _Worker, lane: deque[Batch], ended: threading.Event) -> None:
        try:
            while batch := take(lane):
                for loop in worker.loops(batch):
                    if stop.is_set():
                        return
                    loop.run()
                record(batch, Receipt(batch.index, worker.written.drain(), worker.reader.spans.drain()))
            worker.files.close()  # network file systems report failed writes here
        except BaseException as error:
            errors.append(error)
            stop.set()
        finally:
            try:
                worker.reader.files.close()
                worker.files.close()
            finally:
                ended.set()

    # Events, because Thread.join can take a live thread for ended after a signal has interrupted it.
    endings = []
    try:
        for lane in lanes[: len(todo)]:
            worker, ended = _Worker(folder, sinks, resources), threading.Event()
            threading.Thread(target=work, args=(worker, lane, ended)).start()
            endings.append(ended)
        for ended in endings:
            ended.wait()
    finally:
        stop.set()
        for ended in endings:
            ended.wait()
    if errors:
        raise errors[0]
