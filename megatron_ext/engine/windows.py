"""Cuts a plan into batches, the unit of sharing and resuming, and batches into windows that fit a buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from megatron_ext.core.geometry import Box, bands
from megatron_ext.core.plan import Job, Plan, dtype_of
from megatron_ext.core.tensors import seams_through
from megatron_ext.core.views import View

BATCH_BYTES = 64 << 20


class Write(NamedTuple):
    """A box of one part of a job's value, and the place in the target that wants it."""

    part: str
    box: Box
    target: View


class Window(NamedTuple):
    """One box of each part of a job's value."""

    job: Job
    boxes: dict[str, Box]

    @property
    def numel(self) -> int:
        """The elements of all parts together."""
        return sum(box.numel for box in self.boxes.values())

    def writes(self) -> Iterator[Write]:
        """Every piece of the window that the target wants."""
        for blocks, shard in self.job.destinations:
            for block in blocks:
                box = self.boxes.get(block.part)
                if box is None:
                    continue
                overlap = block.box.intersect(box)
                if overlap is None:
                    continue
                overlap_in_shard = overlap.moved(block.box.start, block.origin)
                for piece, view in shard.pieces(overlap_in_shard):
                    yield Write(block.part, piece.moved(block.origin, block.box.start), view)


@dataclass
class Batch:
    """Consecutive regions of a plan's jobs, which one thread writes and one line of the journal records."""

    index: int
    regions: list[Window] = field(default_factory=list)
    nbytes: int = 0  # written

    def loads(self, window_bytes: int) -> Iterator[list[Window]]:
        """The batch in windows, grouped into loads of at most `window_bytes`, so that small ones travel together."""
        load: list[Window] = []
        load_bytes = 0
        for region in self.regions:
            element_bytes = _element_bytes(region.job)
            for window in _windows(region, max(1, window_bytes // element_bytes)):
                nbytes = window.numel * element_bytes
                if load and load_bytes + nbytes > window_bytes:
                    yield load
                    load = []
                    load_bytes = 0
                load.append(window)
                load_bytes += nbytes
        if load:
            yield load


def _element_bytes(job: Job) -> int:
    """What one element takes in memory. Narrow types count as four, since they may be cast from float32."""
    return max(4, dtype_of(job.value).itemsize)


def _windows(region: Window, most_elements: int) -> Iterator[Window]:
    for tile in _tiles(region):
        for boxes in bands(tile, most_elements):
            yield Window(region.job, boxes)


def _tiles(region: Window) -> Iterator[dict[str, Box]]:
    """A matrix, cut at the edges of shards and storages so that most windows are written just as they were read.

    Any other region stays whole.
    """
    part, box = next(iter(region.boxes.items()))
    if len(region.boxes) > 1 or len(box.start) != 2:
        yield region.boxes
        return
    row_edges = _edges(box, 0, _row_seams(region.job, part))
    column_edges = _edges(box, 1, _column_seams(region.job, part))
    for top, bottom in pairwise(row_edges):
        for left, right in pairwise(column_edges):
            yield {part: Box((top, left), (bottom, right))}


def _edges(box: Box, dim: int, seams: set[int]) -> list[int]:
    start = box.start[dim]
    stop = box.stop[dim]
    inside = sorted(seam for seam in seams if start < seam < stop)
    return [start, *inside, stop]


def _row_seams(job: Job, part: str) -> set[int]:
    """Where the source or the target has an edge."""
    seams = job.value[part].seams(0)
    for blocks, shard in job.destinations:
        moves = [(block.box, block.origin) for block in blocks if block.part == part]
        seams.update(seams_through(shard, moves, 0))
    return seams


def _column_seams(job: Job, part: str) -> set[int]:
    """Only where both sides have an edge, since any other cut would scatter the reads or the writes."""
    seams = job.value[part].seams(1)
    for blocks, _ in job.destinations:
        for block in blocks:
            if seams and block.part == part:
                seams = {seam for seam in seams if not block.box.start[1] < seam < block.box.stop[1]}
    return seams


def batches(plan: Plan, batch_bytes: int) -> list[Batch]:
    """Cuts a plan into batches that write about `batch_bytes` each.

    The cut depends on the plan alone, so any number of ranks and threads can continue a run.
    """
    result = [Batch(0)]
    for job in plan.jobs.values():
        whole = Window(job, {part: Box.whole(tensor.shape) for part, tensor in job.value.items()})
        job_numel = whole.numel
        job_bytes = job.nbytes
        for boxes in bands(whole.boxes, max(1, batch_bytes * job_numel // job_bytes)):
            region = Window(job, boxes)
            region_bytes = region.numel * job_bytes // job_numel
            if result[-1].regions and result[-1].nbytes + region_bytes > batch_bytes:
                result.append(Batch(len(result)))
            result[-1].regions.append(region)
            result[-1].nbytes += region_bytes
    return result


def nbytes_of(some_batches: Iterable[Batch]) -> int:
    """The bytes that the batches write."""
    return sum(batch.nbytes for batch in some_batches)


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
