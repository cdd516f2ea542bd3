"""The state_dicts of a save: one in the model file, or a pipeline's layers, and the experts'."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.containers.state_dicts import SLOT, StateDict
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.naming import Naming


@dataclass(frozen=True)
class Modules:
    module: StateDict | None = None  # inside the model file
    layers: dict[int, StateDict] = field(default_factory=dict)  # a pipeline's layer files
    experts: dict[tuple[int, int], StateDict] = field(default_factory=dict)  # by MoE layer and expert
    tp_in_names: bool = True  # whether layer files are named -model_NN

    @property
    def all(self) -> list[StateDict]:
        return [*filter(None, [self.module]), *self.layers.values(), *self.experts.values()]

    @property
    def objects(self) -> dict[str, bool]:
        return {name: holds for state_dict in self.all for name, holds in state_dict.objects.items()}

    def renamed(self, rename: Callable[[str], str | None]) -> Modules:
        return Modules(
            self.module and self.module.renamed(rename),
            {key: layer.renamed(rename) for key, layer in self.layers.items()},
            {key: expert.renamed(rename) for key, expert in self.experts.items()},
            self.tp_in_names,
        )


def modules_for(names: Sequence[str], spelling: Naming) -> Modules:
    """The state_dicts in which a Megatron trainer saves tensors of these names."""
    if spelling.skeleton is None:
        tree: dict[str, Any] = {}
        for name in names:
            root, section, key = name.split(".", 2)
            branch = tree.setdefault(root, {}).setdefault(section, {} if section == "embedding" else OrderedDict())
            if section == "embedding":
                branch, key = branch.setdefault(key.partition(".")[0], OrderedDict()), key.partition(".")[2]
            branch[key] = SLOT
        return Modules(StateDict("", tree))
    embedding = naming.indices(spelling.skeleton, spelling.layers).embedding
    held: dict[int, list[str]] = {}
    for name in names:
        held.setdefault(embedding if name.startswith(naming.TIED) else int(name.partition(".")[0]), []).append(name)
    prefixes = {index: spelling.embedding if index == embedding else f"{index}." for index in held}
    return Modules(layers={index: StateDict.of(own, prefixes[index]) for index, own in held.items()})
