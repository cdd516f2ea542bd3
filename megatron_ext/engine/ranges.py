"""Cuts the target's files into aligned ranges. Each has one writer, who writes each of its pages once and whole.

NFS can lose one of two writes to a page, and an object store takes a file only in large parts.

A CRC follows its data, so the writer of a range knows the CRC of all that begins in it. The few pages with any other
CRC are *late*: the range's writer leaves them out, and whoever publishes writes them.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_ext.core.output import Output
from megatron_ext.core.plan import Plan
from megatron_ext.engine.slots import Slots, extents_in

PAGE_BYTES = 64 << 10  # the largest page in use, which is ARM's
RANGE_BYTES = 8 << 20
BATCH_BYTES = 64 << 20
_PAGES_PER_SMALL_WRITE = 4
_WIDE_ITEM_BYTES = 4


class Range(NamedTuple):
    """Consecutive pages of one target file. Only the file's last page may be short."""

    name: str  # the file's path inside the target folder
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        """Its size."""
        return self.stop - self.start


@dataclass
class Batch:
    """Ranges that one thread writes, and that one line of the journal records."""

    index: int
    rows: list[Sequence[Range]] = field(default_factory=list)  # the ranges of a row are made from the same source bytes
    nbytes: int = 0

    def file_names(self) -> set[str]:
        """The files that it has ranges of."""
        return {file_range.name for row in self.rows for file_range in row}

    def loads(self, plan: Plan, window_bytes: int) -> Iterator[list[Range]]:
        """The batch in loads that fit a window. A row's ranges advance side by side, and small ones go together."""
        load: list[Range] = []
        load_bytes = 0
        for row in self.rows:
            widening = _widening(plan.files[row[0].name], row[0])
            for parts in _side_by_side(row, window_bytes // widening):
                parts_bytes = widening * nbytes_of(parts)
                if load and load_bytes + parts_bytes > window_bytes:
                    yield load
                    load = []
                    load_bytes = 0
                load += parts
                load_bytes += parts_bytes
        if load:
            yield load


def _widening(file: Output, file_range: Range) -> int:
    """How much more memory than its size a range may take. Narrow types may be cast from float32."""
    itemsizes = [storage.dtype.itemsize for _, _, storage in extents_in(file, file_range.start, file_range.stop)]
    return _WIDE_ITEM_BYTES // min([_WIDE_ITEM_BYTES, *itemsizes])


def _side_by_side(row: Sequence[Range], most_bytes: int) -> Iterator[list[Range]]:
    """The same pages of as many of the ranges as fit, from their first pages to their last."""
    most_pages = max(1, most_bytes // PAGE_BYTES)
    pages_of_each = min(most_pages, max(_PAGES_PER_SMALL_WRITE, most_pages // len(row)))
    step_bytes = pages_of_each * PAGE_BYTES
    longest_bytes = max(file_range.nbytes for file_range in row)
    count = max(1, most_bytes // max(1, min(step_bytes, longest_bytes)))
    for first in range(0, len(row), count):
        for distance in range(0, longest_bytes, step_bytes):
            parts = []
            for name, start, stop in row[first : first + count]:
                if start + distance < stop:
                    parts.append(Range(name, start + distance, min(stop, start + distance + step_bytes)))
            if parts:
                yield parts


def late_ranges(name: str, file: Output) -> list[Range]:
    """The pages of a file that hold a CRC of bytes in an earlier range, in order."""
    if file.trailers is None or file.nbytes <= RANGE_BYTES:
        return []
    offsets = [*(byte_offset for byte_offset, _ in file.extents), file.trailers.tail_offset]
    places = []
    for edge in range(RANGE_BYTES, file.trailers.tail_offset, RANGE_BYTES):
        index = bisect_left(offsets, edge) - 1  # the last extent that begins before the edge
        if index >= 0:
            byte_offset, storage = file.extents[index]
            places.append((byte_offset + storage.nbytes, offsets[index + 1]))
    places.append((file.trailers.tail_offset, file.nbytes))

    late: list[Range] = []
    for start, stop in places:
        start -= start % PAGE_BYTES
        stop = min(file.nbytes, stop + -stop % PAGE_BYTES)
        if late and start <= late[-1].stop:
            start = late.pop().start
        late.append(Range(name, start, stop))
    return late


def batches(plan: Plan, slots: Slots) -> list[Batch]:
    """All ranges of a plan, in batches. Files that start with the same source bytes, as TP ranks' do, go side by side.

    The cut depends on the plan alone, so any number of ranks and threads can continue a run.
    """
    siblings: dict[Hashable, list[str]] = {}
    for name, file in plan.files.items():
        siblings.setdefault(slots.origin_of(file) or name, []).append(name)
    rows: list[Sequence[Range]] = []
    for names in siblings.values():
        rows += _rows({name: plan.files[name].nbytes for name in names})
    return in_batches(rows)


def _rows(nbytes_by_name: dict[str, int]) -> Iterator[list[Range]]:
    """The first range of each file, then the second, and so on. An empty file has one, so that it has a writer."""
    longest_bytes = max(1, *nbytes_by_name.values())
    names = list(nbytes_by_name)
    count = max(1, BATCH_BYTES // min(RANGE_BYTES, longest_bytes))
    for first in range(0, len(names), count):
        for start in range(0, longest_bytes, RANGE_BYTES):
            row = []
            for name in names[first : first + count]:
                if start == 0 or start < nbytes_by_name[name]:
                    row.append(Range(name, start, min(nbytes_by_name[name], start + RANGE_BYTES)))
            if row:
                yield row


def in_batches(rows: Iterable[Sequence[Range]]) -> list[Batch]:
    """Consecutive rows, in batches of about BATCH_BYTES."""
    result: list[Batch] = []
    for row in rows:
        row_bytes = nbytes_of(row)
        if not result or result[-1].nbytes + row_bytes > BATCH_BYTES:
            result.append(Batch(len(result)))
        result[-1].rows.append(row)
        result[-1].nbytes += row_bytes
    return result


def nbytes_of(items: Iterable[Batch] | Iterable[Range]) -> int:
    """Their bytes together."""
    return sum(item.nbytes for item in items)


def divide(all_batches: list[Batch], count: int) -> list[list[Batch]]:
    """`count` shares of consecutive batches with about the same bytes. Neighbours share files, so shares rarely do.

    A batch goes to the share in which its middle byte falls.
    """
    total_bytes = max(1, nbytes_of(all_batches))
    shares: list[list[Batch]] = [[] for _ in range(count)]
    bytes_before = 0
    for batch in all_batches:
        share = (2 * bytes_before + batch.nbytes) * count // (2 * total_bytes)
        shares[min(share, count - 1)].append(batch)
        bytes_before += batch.nbytes
    return shares
