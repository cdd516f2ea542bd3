"""Cuts a plan into batches, the unit of sharing and resuming, and batches into windows that fit a buffer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import NamedTuple

from megatron_ext.core.geometry import Box, bands
from megatron_ext.core.plan import Job, Plan, dtype_of
from megatron_ext.core.tensors import seams_through
from megatron_ext.core.views import View

BATCH_BYTES = 64 << 20


class Window(NamedTuple):
    """One box of each part of a job's value."""

    job: Job
    boxes: dict[str, Box]

    @property
    def numel(self) -> int:
        return sum(box.numel for box in self.boxes.values())

    def writes(self) -> Iterator[tuple[str, Box, View]]:
        """(part, box of it, where it goes) for every piece of the window that the target wants."""
        for blocks, target in self.job.destinations:
            for block in blocks:
                box = self.boxes.get(block.part)
                if box is not None and (piece := block.box.intersect(box)):
                    for held, view in target.pieces(piece.moved(block.box.start, block.origin)):
                        yield block.part, held.moved(block.origin, block.box.start), view


def _width(job: Job) -> int:
    """Bytes per element in memory. Narrow types count as four, since they may be cast from float32."""
    return max(4, dtype_of(job.value).itemsize)


def _tiles(region: Window) -> list[dict[str, Box]]:
    """A matrix, cut at the edges of shards and storages so that most windows are written just as they were read.

    Columns are cut only where both sides have an edge, since any other cut would scatter the reads or the writes.
    """
    job, (part, box), *others = region.job, *region.boxes.items()
    if others or len(box.start) != 2:
        return [region.boxes]
    tensor = job.value[part]
    rows, wanted = tensor.seams(0), []
    for blocks, target in job.destinations:
        moves = [(block.box, block.origin) for block in blocks if block.part == part]
        rows.update(seams_through(target, moves, 0))
        wanted += [held for held, _ in moves]
    columns = {at for at in tensor.seams(1) if not any(block.start[1] < at < block.stop[1] for block in wanted)}
    edges = (
        [start, *sorted(at for at in cuts if start < at < stop), stop]
        for start, stop, cuts in zip(box.start, box.stop, (rows, columns))
    )
    return [
        {part: Box((top, left), (bottom, right))} for (top, bottom), (left, right) in product(*map(pairwise, edges))
    ]


@dataclass
class Batch:
    index: int
    regions: list[Window] = field(default_factory=list)
    nbytes: int = 0  # written

    def windows(self, window_bytes: int, load_bytes: int) -> Iterator[list[Window]]:
        """Windows of at most window_bytes. Small ones travel together, up to load_bytes in all."""
        load: list[Window] = []
        nbytes = 0
        for region in self.regions:
            width = _width(region.job)
            for boxes in (band for tile in _tiles(region) for band in bands(tile, max(1, window_bytes // width))):
                window = Window(region.job, boxes)
                more = window.numel * width
                if load and nbytes + more > load_bytes:
                    yield load
                    load, nbytes = [], 0
                load.append(window)
                nbytes += more
        if load:
            yield load


def batches(plan: Plan, batch_bytes: int) -> list[Batch]:
    """Depends on the plan alone, so any number of ranks and threads can continue a run."""
    result = [Batch(0)]
    for job in plan.jobs.values():
        whole = Window(job, {part: Box.whole(tensor.shape) for part, tensor in job.value.items()})
        numel, nbytes = whole.numel, job.nbytes
        for boxes in bands(whole.boxes, max(1, batch_bytes * numel // nbytes)):
            region = Window(job, boxes)
            share = region.numel * nbytes // numel
            if result[-1].regions and result[-1].nbytes + share > batch_bytes:
                result.append(Batch(len(result)))
            result[-1].regions.append(region)
            result[-1].nbytes += share
    return result


def divide(todo: list[Batch], count: int) -> list[list[Batch]]:
    """`count` runs of consecutive batches with about the same bytes. Neighbours share files, so runs do not."""
    total = sum(batch.nbytes for batch in todo) or 1
    shares: list[list[Batch]] = [[] for _ in range(count)]
    before = 0
    for batch in todo:
        shares[min(count - 1, (2 * before + batch.nbytes) * count // (2 * total))].append(batch)
        before += batch.nbytes
    return shares
