"""A save as the job handed it over, whichever files it went into."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_ext.containers.state_dicts import leaves
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.tensors import Stored, Tensor
from megatron_ext.formats.pytorch.layout import TorchLayout
from megatron_ext.models import module_state

EntryKey = str | int  # a parameter's name, or its position among all groups' parameters


@dataclass
class SavedOptimizer:
    """An optimizer's state_dict."""

    entries: dict[EntryKey, dict[str, Any]]  # what it keeps for each parameter, with a Tensor for each tensor
    settings: list[Settings]  # of each group, without its members
    members: list[list[EntryKey]]  # of each group
    names: list[str] | None = None  # of all groups' members, if the optimizer was given named parameters
    is_in_order: bool = True  # False if the save does not tell the order of each group's members
    further_keys: list[str] = field(default_factory=list)  # of what it keeps besides its groups and their entries

    @staticmethod
    def of(state_dict: Mapping[str, Any]) -> SavedOptimizer:
        """From what torch.optim.Optimizer.state_dict gives, unpickled."""
        optimizer = SavedOptimizer({}, [], [])
        optimizer.further_keys = [str(key) for key in state_dict if key not in ("state", "param_groups")]
        for key, entry in state_dict.get("state", {}).items():
            if isinstance(entry, dict):
                optimizer.entries[key] = {state: lazy(value) for state, value in entry.items()}
            else:
                optimizer.further_keys.append(str(key))
        names = []
        for group in state_dict["param_groups"]:
            settings = dict(group)
            optimizer.members.append(list(settings.pop("params")))
            names += settings.pop("param_names", [])
            optimizer.settings.append(settings)
        if len(names) == sum(map(len, optimizer.members)):
            optimizer.names = names
        return optimizer

    def unowned_state(self) -> list[str]:
        """The keys of all that belongs to no member of a group."""
        members = {key for keys in self.members for key in keys}
        return self.further_keys + [str(key) for key, entry in self.entries.items() if entry and key not in members]


@dataclass
class Saved:
    """The model's state_dict, the optimizer's, and all else."""

    layout: TorchLayout
    files: list[Path]
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the model's
    objects: dict[str, Any] = field(default_factory=dict)  # its other entries, such as extra state
    is_in_order: bool = False  # whether `tensors` is in the order of the model's state_dict
    sharded: set[str] = field(default_factory=set)  # FSDP shards parameters, and never buffers
    replicas: dict[str, list[Tensor]] = field(default_factory=dict)  # further copies that other ranks have saved
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    client_state: dict[str, Any] = field(default_factory=dict)
    scheduler: Any = None
    ranks: int | None = None  # how many saved it, if the files tell

    def take_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the model from an unpickled state_dict, whose order it keeps."""
        for name, value in leaves(state_dict, ""):
            value = lazy(value)
            if isinstance(value, Tensor):
                self.tensors[name] = value
            else:
                self.take_object(name, value)
        self.is_in_order = True

    def take_object(self, name: str, value: Any) -> None:
        """Keeps an entry of the model that is no tensor. A module asks for its extra state even if that is None."""
        if value is not None or module_state.is_module_state(name):
            self.objects[name] = value


def lazy(value: Any) -> Any:
    """A Tensor in place of an unpickled one. Anything else stays as it is."""
    view = as_view(value)
    return value if view is None else Stored(view)
