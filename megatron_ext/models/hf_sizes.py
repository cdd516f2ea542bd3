"""Compares the sizes that a config states with those of a model's tensors, for any class of transformers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from megatron_ext.core.geometry import Shape
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_rules import numberless
from megatron_ext.models.hf_table import Part, Size

IMPLIED_HEAD_SIZE = "the size of a head"  # stands as a key where head_dim has no default of its own
_NUMBER = re.compile(r"\.(\d{1,9})(?=\.)")


class Misfit(NamedTuple):
    """A size in which the tensors differ from the config."""

    part: Part
    size: Size
    stated: int
    found: int

    @property
    def name(self) -> str:
        """Of the tensor or the list of modules, with '#' for numbers."""
        return self.part.named(self.size.name)

    @property
    def is_list(self) -> bool:
        """Whether it is a number of layers or experts."""
        return self.size.name.endswith("#")


def measured(shapes: Mapping[str, Shape]) -> dict[tuple[str, int], set[int]]:
    """The sizes that occur, by numberless name and axis. A list of modules is as long as its last number says."""
    sizes: dict[tuple[str, int], set[int]] = defaultdict(set)
    lengths: dict[str, int] = defaultdict(int)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            sizes[numberless(name), axis].add(size)
        for number in _NUMBER.finditer(name):
            modules = numberless(name[: number.end()])
            lengths[modules] = max(lengths[modules], int(number[1]) + 1)
    return dict(sizes) | {(modules, 0): {length} for modules, length in lengths.items()}


def _value(config: Config, key: str) -> int | None:
    value = config.get(key)
    if key == "id2label" and isinstance(value, Mapping):
        return len(value)
    if key == "id2label" and config:
        return _value(config, "num_labels") or 2
    if key == IMPLIED_HEAD_SIZE:
        hidden, heads = _value(config, "hidden_size"), _value(config, "num_attention_heads")
        if hidden and heads:
            return _value(config, "head_dim") or hidden // heads
    return value if type(value) is int else None


def stated(config: Config, keys: str) -> int | None:
    """The product of a Size's keys. None if the config leaves one of them to its default."""
    product = 1
    for key in keys.split("*"):
        value = _value(config, key)
        if not value:
            return None
        product *= value
    return product


def misfits(parts: Sequence[Part], shapes: Mapping[str, Shape]) -> Iterator[Misfit]:
    """Each of the config's sizes that none of the tensors bears out which should. `shapes` are by names in memory."""
    sizes = measured(shapes)
    overridden = set()
    for part in parts:
        overridden |= {(part.named(path).removesuffix("."), keys) for path, keys in part.model_class.overridden}
        for keys, witnesses in groupby(part.model_class.sizes, key=lambda size: size.keys):
            expected = None if (part.path, keys) in overridden else stated(part.config, keys)
            found = {size: sizes.get((part.named(size.name), size.axis), set()) for size in witnesses}
            present = [size for size in found if found[size]]
            if expected and present and not any(expected in found[size] for size in present):
                yield Misfit(part, present[0], expected, max(found[present[0]]))
