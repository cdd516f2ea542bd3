"""A plan says where each value goes. This turns it round: what lies in given bytes of a target file."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.output import Output
from megatron_ext.core.placement import Block
from megatron_ext.core.plan import Job, Plan
from megatron_ext.core.tensors import Flat, Stripes
from megatron_ext.core.views import Storage

_NARROW_BYTES = 16 << 10


@dataclass(eq=False, slots=True)
class Shard:
    """One destination of a job: blocks of its value, which make up a row-major tensor."""

    job: Job
    blocks: Sequence[Block]
    tensor: Flat
    nbytes: int


class _Slot(NamedTuple):
    """Bytes of a storage that hold consecutive bytes of a shard.

    The ranks of stage 3 share their slots, so that these grow with the tensors and not with tensors times ranks. There
    each rank's slot holds the bytes after those of the rank before, as far as the shard has any.
    """

    start: int
    stop: int
    shard: Shard
    start_in_shard: int  # on rank 0


def extents_in(file: Output, start: int, stop: int) -> Iterator[tuple[int, int, Storage]]:
    """The index, byte offset and storage of each extent that, with its trailer, may have bytes in this range."""
    first = max(0, bisect_right(file.extents, start, key=itemgetter(0)) - 1)
    for index in range(first, len(file.extents)):
        byte_offset, storage = file.extents[index]
        if byte_offset >= stop:
            return
        yield index, byte_offset, storage


class Slots:
    """The slots of every storage of a plan's files."""

    def __init__(self, plan: Plan) -> None:
        self._slots: dict[Storage, list[_Slot]] = {}
        self._ranks: dict[Storage, int] = {}
        striped: dict[int, list[_Slot]] = {}  # by the id of their views
        for job in plan.jobs.values():
            for blocks, tensor in job.destinations:
                shard = Shard(job, blocks, tensor, tensor.numel * tensor.dtype.itemsize)
                if isinstance(tensor.line, Stripes) and _are_whole_storages(tensor.line, striped):
                    self._add_striped(shard, tensor.line, striped)
                else:
                    self._add_runs(shard)
        for slots in {id(slots): slots for slots in self._slots.values()}.values():
            slots.sort(key=lambda slot: (slot.start, -slot.start_in_shard))

    def _add_runs(self, shard: Shard) -> None:
        tensor = shard.tensor
        itemsize = tensor.dtype.itemsize
        for start, stop, view, offset in tensor.line.runs(tensor.offset, tensor.offset + tensor.numel):
            first_byte = (view.offset + offset) * itemsize
            slot = _Slot(first_byte, first_byte + (stop - start) * itemsize, shard, (start - tensor.offset) * itemsize)
            self._slots.setdefault(view.storage, []).append(slot)

    def _add_striped(self, shard: Shard, line: Stripes, striped: dict[int, list[_Slot]]) -> None:
        if id(line.views) not in striped:
            striped[id(line.views)] = []
            for rank, view in enumerate(line.views):
                self._slots[view.storage] = striped[id(line.views)]
                self._ranks[view.storage] = rank
        itemsize = shard.tensor.dtype.itemsize
        start = line.offset * itemsize
        slot = _Slot(start, start + line.width * itemsize, shard, -shard.tensor.offset * itemsize)
        striped[id(line.views)].append(slot)

    def origin_of(self, file: Output) -> Hashable | None:
        """Where in which job the file's largest storage starts. None if it has no tensor data."""
        largest = max((storage for _, storage in file.extents), key=attrgetter("nbytes"), default=None)
        if largest is None or largest not in self._slots:
            return None
        first = self._slots[largest][0]
        return id(first.shard.job), first.start_in_shard

    def stripe_of(self, storage: Storage) -> tuple[int, int] | None:
        """At stage 3, the id of the slots that a storage shares with other ranks', and its own rank."""
        if storage not in self._ranks:
            return None
        return id(self._slots[storage]), self._ranks[storage]

    def narrow_edges(self, storage: Storage, start: int, stop: int) -> list[list[int]]:
        """The edges of the narrow slots that lie wholly in these bytes. Those that touch are in one list."""
        slots = self._slots[storage]
        stretches: list[list[int]] = []
        for index in range(bisect_left(slots, start, key=attrgetter("start")), len(slots)):
            slot = slots[index]
            if slot.stop > stop:
                break
            if slot.stop - slot.start > _NARROW_BYTES:
                continue
            if not stretches or stretches[-1][-1] < slot.start:
                stretches.append([slot.start])
            if stretches[-1][-1] < slot.stop:  # padding shares its tensor's slot
                stretches[-1].append(slot.stop)
        return stretches

    def contents(
        self, storage: Storage, start: int, stop: int, ranks: int = 1
    ) -> Iterator[tuple[Shard, int, int, int]]:
        """What fills these bytes of a storage, in order: a shard, the start in that, and the start and stop here.

        With several `ranks`, each slot is followed by the next ranks', so all places are that many times as far.
        Raises unless each byte is filled exactly once.
        """
        slots = self._slots.get(storage, [])
        rank = self._ranks.get(storage, 0)
        position = start * ranks
        for index in range(bisect_right(slots, start, key=attrgetter("stop")), len(slots)):
            slot_start, slot_stop, shard, start_in_shard = slots[index]
            if slot_start >= stop:
                break
            # Where the shard would start if all of it lay here.
            shard_start = slot_start * ranks - start_in_shard - rank * (slot_stop - slot_start)
            first = max(start * ranks, slot_start * ranks, shard_start)
            last = min(stop * ranks, slot_stop * ranks, shard_start + shard.nbytes)
            if first >= last:
                continue
            if first != position:
                raise _not_filled_once(position)
            yield shard, first - shard_start, first, last
            position = last
        if position != stop * ranks:
            raise _not_filled_once(position)


def _are_whole_storages(line: Stripes, striped: dict[int, list[_Slot]]) -> bool:
    return id(line.views) in striped or all(view.numel == view.storage.numel for view in line.views)


def _not_filled_once(position: int) -> CheckpointError:
    return CheckpointError(f"The plan does not fill byte {position} of a storage exactly once. Report this bug.")
