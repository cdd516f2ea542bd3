"""Stage 3 up to 0.4.2, whose param_shapes lists the model and not the optimizer: frozen parameters too.

There are no 16-bit weights to check against. The evidence is the size of every buffer, and that these
releases leave the padding of each parameter zero. An order is accepted only if it is the only one.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from math import prod

from megatron_ext.core.dtypes import bits
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.tensors import Chain, Flat
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.shards import Shapes
from megatron_ext.formats.deepspeed.stage3_weights import partition_numel
from megatron_ext.formats.deepspeed.zero.matching import orders
from megatron_ext.formats.deepspeed.zero.saved_optimizer import Buffer

_MOST_OFFSETS = 20_000  # that the search follows at once

_Names = tuple[str, ...]


def trained_names(buffers: Sequence[Buffer], shapes: Shapes, reader: Reader) -> _Names:
    """The trained parameters, in the order of the buffers. Empty unless exactly one choice of them fits."""
    search = _Search(buffers, shapes, reader)
    names = list(shapes)
    groupings = [names]
    if len({buffer.group for buffer in buffers}) > 1:
        groupings = [orders.matrices_first(names, shapes), orders.vectors_first(names, shapes)]

    for fitting_choices in (search.with_any_layers_frozen, search.with_one_module_frozen):
        choices: set[_Names] = set()
        try:
            for grouping in groupings:
                choices.update(fitting_choices(grouping))
        except _TooManyChoicesError:
            continue
        if len(choices) == 1:
            return choices.pop()
    return ()


class _TooManyChoicesError(Exception):
    """The search was given up, so no choice is proved to be the only one."""


class _Search:
    """Tries choices of parameters on the last rank's pieces, laid end to end. The padding is there."""

    def __init__(self, buffers: Sequence[Buffer], shapes: Shapes, reader: Reader) -> None:
        self._shapes = shapes
        self._ranks = buffers[0].piece_count
        self._pieces = Chain([buffer.views[MASTER][-1] for buffer in buffers])
        self._numel = self._pieces.starts[-1]
        self._reader = reader
        self._is_zero_at: dict[int, bool] = {}

    def with_any_layers_frozen(self, names: Sequence[str]) -> list[_Names]:
        """Up to two choices that fit, in which each layer is trained whole or not at all."""
        choices_ending_at: dict[int, list[_Names]] = {0: [()]}
        numel_to_come = self._stripes_numel(names)
        for _, layer_names in groupby(names, key=lambda name: name.rpartition(".")[0]):
            layer = tuple(layer_names)
            numel_to_come -= self._stripes_numel(layer)
            choices_ending_at = self._with_or_without(layer, choices_ending_at, numel_to_come)
            if len(choices_ending_at) > _MOST_OFFSETS:
                raise _TooManyChoicesError
        return choices_ending_at.get(self._numel, [])

    def _with_or_without(
        self, layer: _Names, choices_ending_at: dict[int, list[_Names]], numel_to_come: int
    ) -> dict[int, list[_Names]]:
        """Extends each choice by one layer in both ways. Two that end at one offset are enough to show a doubt."""
        extended = {}
        for offset, choices in choices_ending_at.items():
            if offset + numel_to_come >= self._numel:  # later layers can still fill the buffers without this one
                extended[offset] = choices
        for offset, choices in choices_ending_at.items():
            end = self._end_of(layer, offset)
            if end is not None:
                with_layer = [choice + layer for choice in choices]
                extended[end] = (extended.get(end, []) + with_layer)[:2]
        return extended

    def with_one_module_frozen(self, names: Sequence[str]) -> list[_Names]:
        """Every choice that fits, in which one module with all that is in it is left out."""
        choices = []
        for prefix in _module_prefixes(names):
            trained = tuple(name for name in names if not name.startswith(prefix))
            if self._end_of(trained, 0) == self._numel:
                choices.append(trained)
        return choices

    def _stripes_numel(self, names: Sequence[str]) -> int:
        return sum(partition_numel(self._shapes[name], self._ranks) for name in names)

    def _end_of(self, names: Sequence[str], offset: int) -> int | None:
        """Where these parameters end if they start at `offset`. None if they cannot lie there."""
        for name in names:
            shape = self._shapes[name]
            end = offset + partition_numel(shape, self._ranks)
            spans_two_buffers = any(offset < start < end for start in self._pieces.starts)
            if spans_two_buffers or end > self._numel:
                return None
            is_padded = prod(shape) % self._ranks != 0
            if is_padded and not self._is_zero(end - 1):
                return None
            offset = end
        return offset

    def _is_zero(self, offset: int) -> bool:
        if offset not in self._is_zero_at:
            element = Flat((1,), self._pieces.views[0].dtype, self._pieces, offset)
            self._is_zero_at[offset] = not bits(element.read(self._reader)).any()
        return self._is_zero_at[offset]


def _module_prefixes(names: Sequence[str]) -> list[str]:
    """'a.' and 'a.b.' for 'a.b.weight'."""
    prefixes = set()
    for name in names:
        parts = name.split(".")
        for depth in range(1, len(parts)):
            prefixes.add(".".join(parts[:depth]) + ".")
    return sorted(prefixes)
