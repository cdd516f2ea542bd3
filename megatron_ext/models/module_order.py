"""The order in which a model registers its parameters. An optimizer that numbers its entries goes by that."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from megatron_ext.models.family import Family
from megatron_ext.models.registry import FAMILIES

_LAYER = re.compile(r"(.*?\.)?\d+(?=\.)")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_LEAVES = ("weight", "bias")  # in the order of torch's layers


def layer_of(name: str) -> str | None:
    """The outermost numbered module that a tensor lies in, such as 'model.layers.3'. None if there is none."""
    match = _LAYER.match(name)
    return match[0] if match else None


def by_numbers(names: Collection[str]) -> list[str]:
    """The names sorted so that layer 10 follows layer 9, for a model whose own order is unknown."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name))


def _module_of(name: str) -> str | None:
    module, _, leaf = _NUMBER.sub("{}", name, count=1).rpartition(".")
    return module if leaf in _LEAVES else None


def sorted_by(modules: Sequence[str], names: Collection[str]) -> list[str]:
    """The names in the order of these modules, in which {} stands for a layer's number. Any others come last."""
    position = {module: position for position, module in enumerate(modules)}
    first_in_layer = next(position[module] for module in modules if "{}" in module)

    def place(name: str) -> tuple[int, ...]:
        module = _module_of(name)
        if module not in position:
            return (len(modules),)
        leaf = _LEAVES.index(name.rpartition(".")[2])
        if layer := _NUMBER.search(name):
            return (first_in_layer, int(layer[0]), position[module], leaf)
        return (position[module], leaf)

    return sorted(names, key=place)


def _modules(family: Family, prefix: str = "") -> list[str]:
    return [prefix + family.module_name(row) for row in family.rows]


def of_family(family: Family, names: Collection[str]) -> list[str] | None:
    """The names in the order of a family's model. It may have one module of its own, which is then its head.

    None if the family's order is not known, or if there are tensors that it has no place for.
    """
    modules = _modules(family)
    own = [name for name in names if _module_of(name) not in modules]
    is_one_head = len({name.rpartition(".")[0] for name in own}) <= 1
    if not family.rows_are_in_module_order or not is_one_head or any(name.startswith(family.prefix) for name in own):
        return None
    return sorted_by(modules, sorted(names, reverse=True))  # a weight before its bias


def of_any_family(names: Collection[str]) -> list[str] | None:
    """The same for a model without a config, if some family has all its modules. A wrapper may have put a prefix."""
    for family in FAMILIES.values():
        embedding = f"{family.prefix}{family.embedding}.weight"
        prefix = next((name.removesuffix(embedding) for name in names if name.endswith(embedding)), "")
        modules = _modules(family, prefix)
        if family.rows_are_in_module_order and all(_module_of(name) in modules for name in names):
            return sorted_by(modules, names)
    return None
