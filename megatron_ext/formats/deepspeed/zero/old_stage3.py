"""Stage 3 up to 0.4.2, whose param_shapes lists the model and not the optimizer: frozen parameters too.

There are no 16-bit weights to check against. The evidence is the size of every buffer, and that these
releases leave the padding of each parameter zero. An order is accepted only if it is the only one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from math import prod

from megatron_ext.core.dtypes import bits
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.tensors import Chain, Flat
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.weights import Shapes
from megatron_ext.formats.deepspeed.zero import order
from megatron_ext.formats.deepspeed.zero.read import Buffer

_STATES = 20_000
Names = tuple[str, ...]


class _Search:
    def __init__(self, buffers: Sequence[Buffer], shapes: Shapes, reader: Reader) -> None:
        self.shapes, self.ranks = shapes, len(buffers[0].views[MASTER])
        last = Chain([buffer.views[MASTER][-1] for buffer in buffers])
        self.starts = last.starts

        @cache
        def is_zero(offset: int) -> bool:
            return not bits(Flat((1,), last.views[0].dtype, last, offset).read(reader)).any()

        self.is_zero = is_zero

    def after(self, names: Sequence[str], offset: int) -> int | None:
        """Where these parameters end if they can start at `offset` of the buffers, laid end to end."""
        for name in names:
            numel = prod(self.shapes[name])
            stop = offset - (-numel // self.ranks)
            if any(offset < start < stop for start in self.starts) or stop > self.starts[-1]:
                return None
            if numel % self.ranks and not self.is_zero(stop - 1):
                return None
            offset = stop
        return offset

    def without_any_layers(self, names: Sequence[str]) -> Iterator[Names]:
        """Up to two fitting orders, or two of any kind if there are too many to search."""
        paths: dict[int, list[Names]] = {0: [()]}
        left = sum(-(-prod(self.shapes[name]) // self.ranks) for name in names)
        for _, found in groupby(names, key=lambda name: name.rpartition(".")[0]):
            layer = tuple(found)
            left -= sum(-(-prod(self.shapes[name]) // self.ranks) for name in layer)
            following = {offset: own for offset, own in paths.items() if offset + left >= self.starts[-1]}
            for offset, own in paths.items():
                if (stop := self.after(layer, offset)) is not None:
                    following[stop] = [*following.get(stop, []), *(path + layer for path in own)][:2]
            paths = following
            if len(paths) > _STATES:
                yield from ((), ("",))
                return
        yield from paths.get(self.starts[-1], [])

    def without_one_module(self, names: Sequence[str]) -> Iterator[Names]:
        modules = {".".join(name.split(".")[:depth]) + "." for name in names for depth in range(1, name.count(".") + 1)}
        for module in sorted(modules):
            kept = tuple(name for name in names if not name.startswith(module))
            if self.after(kept, 0) == self.starts[-1]:
                yield kept


def find(buffers: Sequence[Buffer], shapes: Shapes, reader: Reader) -> Names | None:
    """The trained parameters, in the order of the buffers."""
    search, several = _Search(buffers, shapes, reader), len({buffer.group for buffer in buffers}) > 1
    orders = order.conventions(list(shapes), shapes)[1:3] if several else [list(shapes)]
    for method in (search.without_any_layers, search.without_one_module):
        found = {names for candidate in orders for names in method(candidate)}
        if len(found) == 1:
            return found.pop()
    return None
