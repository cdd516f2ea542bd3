"""Which parameter lies where in the flat buffers of stages 0 to 2.

Where the files do not say, the order is rebuilt and then proved: a master rounded to 16 bits equals the
model's own tensor exactly.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from megatron_ext.core.dtypes import is_float
from megatron_ext.core.errors import DamagedError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.tensors import Chain, Flat, Stored, Tensor, cast
from megatron_ext.engine.measure import sampled_gap
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.zero.read import Buffer

Order = list[list[str]]  # the names in each buffer
SAMPLE = 1024  # elements at each end of a tensor, and wherever it passes to the next rank


def shuffled(names: Sequence[str], ranks: int) -> list[str]:
    """round_robin_gradients: positions 0, W, 2W... come first, then 1, W + 1... and so on."""
    return [name for first in range(min(ranks, len(names))) for name in names[first::ranks]]


def unshuffled(names: Sequence[str], ranks: int) -> list[str]:
    positions = [i for first in range(min(ranks, len(names))) for i in range(first, len(names), ranks)]
    return [name for _, name in sorted(zip(positions, names))]


def offsets(names: Sequence[str], shapes: Mapping[str, Shape], gaps: Sequence[int] = ()) -> list[int]:
    """Where each parameter starts, and last where the padding does."""
    result = [0]
    for index, name in enumerate(names):
        result.append(result[-1] + prod(shapes[name]) + (gaps[index] if index < len(gaps) else 0))
    return result


def agrees(master: Tensor, weight: Tensor, reader: Reader, starts: Sequence[int] = ()) -> bool:
    if master.shape != weight.shape or not is_float(weight.dtype):
        return False
    return not sampled_gap([cast(master, weight.dtype), weight], SAMPLE, reader, starts).count


@dataclass
class Evidence:
    """What is known of one rank's buffers."""

    buffers: list[Buffer]
    shapes: dict[str, Shape]
    weights: dict[str, Tensor]  # those that the masters must round to
    reader: Reader
    _known: dict[tuple[int, str, int], bool] = field(default_factory=dict)

    def agrees(self, index: int, name: str, offset: int) -> bool:
        if name in self.weights and (index, name, offset) not in self._known:
            views = self.buffers[index].views[MASTER]
            line = Chain(views)
            master = Flat(self.shapes[name], views[0].dtype, line, offset)
            starts = [start - offset for start in line.starts if offset < start < offset + master.numel]
            self._known[index, name, offset] = agrees(master, self.weights[name], self.reader, starts)
        return self._known.get((index, name, offset), True)

    def fits(self, order: Order) -> bool:
        names = [name for held in order for name in held]
        if len(order) != len(self.buffers) or len(set(names)) != len(names) or not set(names) <= set(self.shapes):
            return False
        rests = [b.numel - offsets(held, self.shapes, b.gaps)[-1] for b, held in zip(self.buffers, order)]
        return all(0 <= rest < buffer.slack for rest, buffer in zip(rests, self.buffers))

    def mismatches(self, order: Order) -> Iterator[str]:
        for index, held in enumerate(order):
            for name, offset in zip(held, offsets(held, self.shapes, self.buffers[index].gaps)):
                if not self.agrees(index, name, offset):
                    yield name

    def cut(self, names: Sequence[str]) -> Order:
        """The names, end to end, cut where the buffers end."""
        order: Order = []
        position = 0
        for buffer in self.buffers:
            order.append([])
            room = buffer.numel
            while position < len(names) and (numel := prod(self.shapes[names[position]])) <= room:
                order[-1].append(names[position])
                room, position = room - numel, position + 1
        return order

    def walk(self, pool: Sequence[str], by_views: bool) -> Order:
        """Follows each buffer for as long as exactly one weight can lie at the next offset.

        by_views: the weights were saved as views into one 16-bit buffer per group, at the same offsets.
        """
        left = {name: self.weights[name] for name in pool if name in self.weights and self.weights[name].numel}
        order: Order = []
        for index, buffer in enumerate(self.buffers):
            order.append([])
            offset = 0
            while offset < buffer.numel:
                options = [name for name, weight in left.items() if offset + weight.numel <= buffer.numel]
                if by_views:
                    options = [name for name in options if _is_view(left[name], offset, buffer)]
                found = [name for name in options if self.agrees(index, name, offset)]
                if by_views and not found and len(options) == 1 and offset:
                    found = options  # its place is certain; the caller reports its values
                if len(found) != 1:
                    break
                order[-1].append(found[0])
                offset += left.pop(found[0]).numel
        return order


def _is_view(weight: Tensor, offset: int, buffer: Buffer) -> bool:
    if not isinstance(weight, Stored):
        return False
    return weight.view.offset == offset and weight.view.storage.numel > buffer.numel - buffer.slack


def conventions(pool: Sequence[str], shapes: Mapping[str, Shape]) -> list[list[str]]:
    """The usual ways to group parameters, each as all groups end to end."""
    return [
        list(pool),
        sorted(pool, key=lambda name: (is_expert(name), len(shapes[name]) < 2)),
        sorted(pool, key=lambda name: (is_expert(name), len(shapes[name]) >= 2)),
        sorted(pool, key=is_expert),
    ]


def _candidates(evidence: Evidence, pools: Sequence[Sequence[str]], mapped: Order) -> Iterator[Order]:
    everything = list(dict.fromkeys(name for pool in pools for name in pool))
    yield evidence.walk(everything, by_views=True)
    yield mapped
    for pool in pools:
        for names in conventions(pool, evidence.shapes):
            order = evidence.cut(names)
            yield order
            yield [shuffled(held, len(b.views[MASTER])) for held, b in zip(order, evidence.buffers)]
    yield evidence.walk(everything, by_views=False)


def rebuild(evidence: Evidence, pools: Sequence[Sequence[str]], mapped: Order, label: str) -> Order:
    """`pools` are guesses at the rank's parameters, in the model's order. Only a proved order is returned."""
    fitting = []
    for order in _candidates(evidence, pools, mapped):
        if evidence.fits(order):
            if next(evidence.mismatches(order), None) is None:
                return order
            fitting.append(order)
    closest = min((list(evidence.mismatches(order)) for order in fitting), key=len, default=[])
    evidence.reader.check_touched()
    found = f"the masters of {some(closest)} disagree with the 16-bit weights" if closest else "no order fits its sizes"
    raise DamagedError(
        f"{label} does not record which parameter is where, and {found}. "
        "Restore the files from one save, or list the optimizer's groups in a --rules file."
    )
