"""The data path: gather a window, checksum it, write it."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from megatron_ext.containers.checksums import Span, Spans
from megatron_ext.containers.reader import Descriptors, Reader, Stamp, adjacent, transfer
from megatron_ext.containers.records import Storage, View
from megatron_ext.dtypes import Array, as_bytes, bits
from megatron_ext.executor.resources import Resources
from megatron_ext.planner.windows import Batch, Window, divide

Sink = tuple[str, int]  # a target storage: path inside the target folder, and byte offset


@dataclass(frozen=True)
class Receipt:
    """What one batch wrote and read."""

    batch: int
    written: list[tuple[Sink, list[Span]]]
    read: list[tuple[Stamp, list[Span]]]


def _runs(view: View, data: Array) -> Iterator[tuple[Storage, int, Array]]:
    """Contiguous data as the runs of bytes that it becomes in the view's storage."""
    if view.contiguous:
        yield view.storage, view.offset * view.dtype.itemsize, as_bytes(data)
        return
    for index in range(view.shape[0]):
        offset = view.offset + index * view.strides[0]
        yield from _runs(View(view.storage, view.dtype, offset, view.shape[1:], view.strides[1:]), data[index, ...])


class _Worker:
    def __init__(self, folder: str, sinks: Mapping[Storage, Sink], resources: Resources) -> None:
        self.folder, self.sinks = folder, sinks
        self.reader = Reader(resources.scratch_bytes, resources.open_files)
        self.files = Descriptors(os.O_WRONLY, resources.open_files)
        self.written: Spans[Sink] = Spans()

    def move(self, windows: list[Window]) -> None:
        reader = self.reader
        reader.recycle()
        gathered = []
        for job, boxes in windows:
            arrays = {part: reader.scratch(box.shape, job.value[part].dtype) for part, box in boxes.items()}
            for part, box in boxes.items():
                job.value[part].gather(box, arrays[part], reader)
            gathered.append(arrays)
        reader.flush()
        runs: list[tuple[Storage, int, Array]] = []
        for window, arrays in zip(windows, gathered):
            for part, box, view in window.writes():
                data = arrays[part][box.within(window.boxes[part])]
                if not data.flags.c_contiguous:
                    data, strided = reader.scratch(data.shape, data.dtype), data
                    np.copyto(bits(data), bits(strided))
                runs.extend(_runs(view, data))
        for storage, start, buffers in adjacent(runs):
            path, byte_offset = sink = self.sinks[storage]
            self.written.add(sink, reader.span(start, buffers))
            transfer(os.pwritev, self.files[os.path.join(self.folder, path)], buffers, byte_offset + start)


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

    def work(lane: deque[Batch], ended: threading.Event) -> None:
        worker = _Worker(folder, sinks, resources)
        try:
            while batch := take(lane):
                for windows in batch.windows(resources.window_bytes):
                    if stop.is_set():
                        return
                    worker.move(windows)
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
            ended = threading.Event()
            threading.Thread(target=work, args=(lane, ended)).start()
            endings.append(ended)
        for ended in endings:
            ended.wait()
    finally:
        stop.set()
        for ended in endings:
            ended.wait()
    if errors:
        raise errors[0]
