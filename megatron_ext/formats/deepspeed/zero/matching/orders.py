"""Orders in which parameters may lie in flat buffers, judged by their sizes alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from megatron_ext.core.geometry import Shape
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.zero.order import offsets
from megatron_ext.formats.deepspeed.zero.saved_optimizer import Buffer

Order = list[list[str]]  # the names in each buffer


def fits(order: Order, buffers: Sequence[Buffer], shapes: Mapping[str, Shape]) -> bool:
    """Whether an order has known parameters, each once, that fill every buffer up to its padding."""
    all_names = [name for names in order for name in names]
    if len(order) != len(buffers) or len(set(all_names)) != len(all_names):
        return False
    if not all(name in shapes for name in all_names):
        return False
    for buffer, names in zip(buffers, order):
        padding = buffer.numel - offsets(names, shapes, buffer.gaps)[-1]
        if not 0 <= padding < buffer.padding_limit:
            return False
    return True


def cut(names: Sequence[str], buffers: Sequence[Buffer], shapes: Mapping[str, Shape]) -> Order:
    """Lays the parameters end to end, and starts the next buffer whenever one does not fit."""
    order = []
    position = 0
    for buffer in buffers:
        start = position
        room = buffer.numel
        while position < len(names):
            numel = prod(shapes[names[position]])
            if numel > room:
                break
            room -= numel
            position += 1
        order.append(list(names[start:position]))
    return order


def matrices_first(names: Sequence[str], shapes: Mapping[str, Shape]) -> list[str]:
    """The groups, end to end, of a trainer that decays its matrices and lists them first. Experts come last."""
    return sorted(names, key=lambda name: (is_expert(name), len(shapes[name]) < 2))


def vectors_first(names: Sequence[str], shapes: Mapping[str, Shape]) -> list[str]:
    """The same for a trainer that lists its undecayed vectors first."""
    return sorted(names, key=lambda name: (is_expert(name), len(shapes[name]) >= 2))


def usual_groupings(names: Sequence[str], shapes: Mapping[str, Shape]) -> list[list[str]]:
    """The usual ways to group a model's parameters, each as all groups end to end."""
    experts_last = sorted(names, key=is_expert)
    return [list(names), matrices_first(names, shapes), vectors_first(names, shapes), experts_last]
