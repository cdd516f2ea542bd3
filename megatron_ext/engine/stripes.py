"""Finds the runs of shards that fill parts of target storages.

At stage 3 a small tensor has a few bytes in every rank's storage. Where a load has the same part of several ranks'
storages, such tensors are gathered once for all of them and then dealt out, so the work follows tensors plus ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatron_ext.core.dtypes import UINT8, Array
from megatron_ext.core.views import Storage
from megatron_ext.engine import gathering
from megatron_ext.engine.reader import Reader
from megatron_ext.engine.slots import Shard, Slots

_Runs = dict[Shard, list[gathering.Run]]


class StoragePart(NamedTuple):
    """Memory for the bytes of a target storage from `start` on."""

    storage: Storage
    start: int
    memory: memoryview

    @property
    def stop(self) -> int:
        """The byte of the storage at which it ends."""
        return self.start + len(self.memory)

    def between(self, start: int, stop: int) -> StoragePart:
        """Only these bytes of the storage."""
        return StoragePart(self.storage, start, self.memory[start - self.start : stop - self.start])


def fill(parts: Sequence[StoragePart], slots: Slots, reader: Reader) -> None:
    """Queues all that fills the parts."""
    runs: _Runs = {}
    deals: list[Callable[[], None]] = []
    for on_ranks in _on_consecutive_ranks(parts, slots):
        first = on_ranks[0]
        position = first.start
        stretches = slots.narrow_edges(first.storage, first.start, first.stop) if len(on_ranks) > 1 else []
        for edges in stretches:
            _add_each(on_ranks, position, edges[0], slots, runs)
            position = edges[-1]
            by_tensor = reader.scratch((len(on_ranks) * (edges[-1] - edges[0]),), UINT8)
            _add(first.storage, edges[0], by_tensor.data, len(on_ranks), slots, runs)
            deals.append(partial(_deal_out, by_tensor, edges, on_ranks))
        _add_each(on_ranks, position, first.stop, slots, runs)
    gathering.gather(runs, reader)
    for deal in deals:
        reader.then(deal, (), ())


def _on_consecutive_ranks(parts: Sequence[StoragePart], slots: Slots) -> Iterator[list[StoragePart]]:
    """Each part by itself, but for the same bytes of the stripes of consecutive ranks."""
    striped: dict[tuple[int, int, int], dict[int, StoragePart]] = {}
    for part in parts:
        if stripe := slots.stripe_of(part.storage):
            slots_id, rank = stripe
            striped.setdefault((slots_id, part.start, part.stop), {})[rank] = part
        else:
            yield [part]
    for by_rank in striped.values():
        group = []
        for rank in sorted(by_rank):
            group.append(by_rank[rank])
            if rank + 1 not in by_rank:
                yield group
                group = []


def _add_each(parts: Sequence[StoragePart], start: int, stop: int, slots: Slots, runs: _Runs) -> None:
    if start < stop:
        for part in parts:
            _add(*part.between(start, stop), 1, slots, runs)


def _add(storage: Storage, start: int, memory: memoryview, ranks: int, slots: Slots, runs: _Runs) -> None:
    origin = start * ranks
    for shard, start_in_shard, first, last in slots.contents(storage, start, start + len(memory) // ranks, ranks):
        runs.setdefault(shard, []).append((start_in_shard, memory[first - origin : last - origin]))


def _deal_out(by_tensor: Array, edges: list[int], parts: Sequence[StoragePart]) -> None:
    """`by_tensor` has all ranks' stripes of one tensor, then of the next. Each rank gets its own of all tensors."""
    ranks = len(parts)
    tensors = [by_tensor[ranks * (start - edges[0]) : ranks * (stop - edges[0])] for start, stop in pairwise(edges)]
    by_rank = np.concatenate([tensor.reshape(ranks, -1) for tensor in tensors], axis=1)
    for part, row in zip(parts, by_rank):
        part.between(edges[0], edges[-1]).memory[:] = row.data
