"""Proves where a parameter lies: its master, rounded to 16 bits, equals the model's own tensor exactly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from megatron_ext.core.dtypes import is_float
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.tensors import Chain, Flat, Stored, Tensor, cast
from megatron_ext.engine.piecewise import sampled_gap
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.shards import Shapes
from megatron_ext.formats.deepspeed.zero.matching.orders import Order
from megatron_ext.formats.deepspeed.zero.order import offsets
from megatron_ext.formats.deepspeed.zero.saved_optimizer import Buffer

_SAMPLE_NUMEL = 1024  # at each end of a tensor, and wherever it passes to the next rank


def rounds_to(master: Tensor, weight: Tensor, reader: Reader, rank_starts: Sequence[int] = ()) -> bool:
    """Whether samples of a master round to the weight. `rank_starts` are where it passes to another rank."""
    if master.shape != weight.shape or not is_float(weight.dtype):
        return False
    gap = sampled_gap([cast(master, weight.dtype), weight], _SAMPLE_NUMEL, reader, rank_starts)
    return gap.count == 0


class Evidence:
    """Holds one rank's flat buffers against its weights. Each comparison is made once."""

    def __init__(self, buffers: list[Buffer], shapes: Shapes, weights: Mapping[str, Tensor], reader: Reader) -> None:
        self.buffers = buffers
        self.shapes = shapes
        self._weights = weights
        self._reader = reader
        self._verdicts: dict[tuple[int, str, int], bool] = {}

    def may_lie_at(self, name: str, buffer_index: int, offset: int) -> bool:
        """Whether the masters at an offset of a buffer round to this weight. True if there is no weight to tell."""
        if name not in self._weights:
            return True
        place = (buffer_index, name, offset)
        if place not in self._verdicts:
            views = self.buffers[buffer_index].views[MASTER]
            pieces = Chain(views)
            master = Flat(self.shapes[name], views[0].dtype, pieces, offset)
            rank_starts = [start - offset for start in pieces.starts if offset < start < offset + master.numel]
            self._verdicts[place] = rounds_to(master, self._weights[name], self._reader, rank_starts)
        return self._verdicts[place]

    def mismatches(self, order: Order) -> Iterator[str]:
        """The weights that disagree with the masters that an order gives them."""
        for buffer_index, names in enumerate(order):
            starts = offsets(names, self.shapes, self.buffers[buffer_index].gaps)
            for name, offset in zip(names, starts):
                if not self.may_lie_at(name, buffer_index, offset):
                    yield name

    def walk(self, pool: Sequence[str], *, by_views: bool) -> Order:
        """Follows each buffer for as long as exactly one weight of the pool can lie at the next offset.

        `by_views` takes it that the weights were saved as views into one 16-bit buffer for each group, at the
        offsets that their masters have.
        """
        unplaced = {}
        for name in pool:
            if name in self._weights and self._weights[name].numel:
                unplaced[name] = self._weights[name]

        order = []
        for buffer_index, buffer in enumerate(self.buffers):
            names = []
            offset = 0
            while offset < buffer.numel:
                next_name = self._only_weight_at(buffer_index, offset, unplaced, by_views)
                if next_name is None:
                    break
                names.append(next_name)
                offset += unplaced.pop(next_name).numel
            order.append(names)
        return order

    def _only_weight_at(
        self, buffer_index: int, offset: int, unplaced: Mapping[str, Tensor], by_views: bool
    ) -> str | None:
        buffer = self.buffers[buffer_index]
        room = buffer.numel - offset
        candidates = [name for name, weight in unplaced.items() if weight.numel <= room]
        if by_views:
            candidates = [name for name in candidates if _is_view_at(unplaced[name], offset, buffer)]

        agreeing = [name for name in candidates if self.may_lie_at(name, buffer_index, offset)]
        if len(agreeing) == 1:
            return agreeing[0]
        if by_views and len(candidates) == 1 and offset > 0:
            return candidates[0]  # its place is certain; the caller reports its values
        return None


def _is_view_at(weight: Tensor, offset: int, buffer: Buffer) -> bool:
    """Whether a weight was saved at this offset of a storage that is as long as the buffer."""
    if not isinstance(weight, Stored):
        return False
    return weight.view.offset == offset and weight.view.storage.numel > buffer.numel - buffer.padding_limit
