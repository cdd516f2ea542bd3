"""The state_dicts of a save: one in the model file, or a pipeline's layers, and the experts'."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from megatron_ext.containers.state_dicts import SLOT, StateDict
from megatron_ext.formats.deepspeed.autoep.layers import StackedLayer
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.naming import Naming


@dataclass(frozen=True)
class Modules:
    """Where each of a model's tensors goes in the files, without the tensors."""

    module: StateDict | None = None  # inside the model file
    layers: dict[int, StateDict] = field(default_factory=dict)  # a pipeline's layer files
    experts: dict[tuple[int, int], StateDict] = field(default_factory=dict)  # by MoE layer and expert
    tp_in_names: bool = True  # whether layer files are named -model_NN
    stacked: tuple[StackedLayer, ...] = ()  # AutoEP's layers. `module` has their stacks, as the model does at EP 1

    @cached_property
    def stacks(self) -> list[str]:
        """The parameters that hold all the experts of one of AutoEP's layers."""
        return [name for layer in self.stacked for name in layer.stacks]

    @property
    def has_experts(self) -> bool:
        """Whether the model has experts to share out, DeepSpeed-MoE's or AutoEP's."""
        return bool(self.experts or self.stacked)

    @property
    def all(self) -> list[StateDict]:
        """Every state_dict."""
        in_own_files = [*self.layers.values(), *self.experts.values()]
        if self.module is None:
            return in_own_files
        return [self.module, *in_own_files]

    @property
    def objects(self) -> dict[str, bool]:
        """Entries that are not plain tensors, and whether tensor data lies inside them."""
        objects = {}
        for state_dict in self.all:
            objects.update(state_dict.objects)
        return objects

    def renamed(self, rename: Callable[[str], str | None]) -> Modules:
        """With new names for the tensors. Those for which `rename` gives None are dropped."""
        module = None if self.module is None else self.module.renamed(rename)
        layers = {index: layer.renamed(rename) for index, layer in self.layers.items()}
        experts = {key: expert.renamed(rename) for key, expert in self.experts.items()}
        stacked = tuple(layer.renamed(rename) for layer in self.stacked)
        return Modules(module, layers, experts, self.tp_in_names, stacked)


def modules_for(names: Sequence[str], spelling: Naming) -> Modules:
    """The state_dicts in which a Megatron trainer saves tensors of these names."""
    if spelling.skeleton is None:
        return Modules(module=_nested_state_dict(names))
    embedding_index = naming.indices(spelling.skeleton, spelling.layers).embedding
    names_by_layer: dict[int, list[str]] = {}
    for name in names:
        index = embedding_index if name.startswith(naming.TIED) else int(name.partition(".")[0])
        names_by_layer.setdefault(index, []).append(name)
    layers = {}
    for index, layer_names in names_by_layer.items():
        prefix = spelling.embedding if index == embedding_index else f"{index}."
        layers[index] = StateDict.of(layer_names, prefix)
    return Modules(layers=layers)


def _nested_state_dict(names: Sequence[str]) -> StateDict:
    """Without a pipeline, Megatron saves plain dicts with a state_dict for each section of the model.

    The embedding is nested once more, with a state_dict for each of its tables.
    """
    tree: dict[str, Any] = {}
    for name in names:
        root, section, key = name.split(".", 2)
        sections = tree.setdefault(root, {})
        if section == "embedding":
            table, _, key = key.partition(".")
            tables = sections.setdefault(section, {})
            state_dict = tables.setdefault(table, OrderedDict())
        else:
            state_dict = sections.setdefault(section, OrderedDict())
        state_dict[key] = SLOT
    return StateDict("", tree)
