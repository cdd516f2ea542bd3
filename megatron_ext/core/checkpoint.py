"""A model and its training state, free of the layout that stored it.

A format's reader makes one, transforms change it, and a format's writer lays it out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol

from typing_extensions import Self, TypeVar

from megatron_ext.core import limits
from megatron_ext.core.architecture import Architecture
from megatron_ext.core.dtypes import FLOAT32, DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss
from megatron_ext.core.notes import Note, distinct
from megatron_ext.core.optimizer import Group, OptimizerState, Settings
from megatron_ext.core.parameter import Kind, Parameter


@dataclass(frozen=True)
class Location:
    """Where a checkpoint lies."""

    folder: Path  # what holds its tensors: a tag folder, a model's folder or one file
    save: Path | None = None  # the save directory around it, if there is one
    note: Note | None = None  # how it was chosen, if by neither 'latest' nor the user
    file: Path | None = None  # the one file in `folder` that the user gave, if they gave no folder
    other_nodes: tuple[Location, ...] = ()  # the further parts of a save that each node wrote to its own disk
    gathered_in: Path | None = None  # the folder that holds all of those nodes' folders

    @property
    def parts(self) -> tuple[Location, ...]:
        """Each node's part of the save, from the first on. Most saves have only one."""
        return (self, *self.other_nodes)

    @property
    def home_of_tags(self) -> Path:
        """The path that, with another tag, leads to another tag folder of the same save."""
        return self.gathered_in or self.folder.parent


@dataclass(frozen=True)
class Topology:
    """The degrees of tensor, pipeline, data and expert parallelism."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1

    @property
    def gpus(self) -> int:
        """EP adds none, since experts are shared out among the DP ranks."""
        return self.tp * self.pp * self.dp

    def with_degrees(self, given: Mapping[str, Any]) -> Topology:
        """With those of "tp", "pp", "dp" and "ep" that the user has given."""
        degrees = {name: given[name] for name in ("tp", "pp", "dp", "ep") if given.get(name) is not None}
        for name, degree in degrees.items():
            if type(degree) is not int or degree < 1:
                raise CheckpointError(f"--{name} must be a whole number of 1 or more, not {degree}.")
        topology = replace(self, **degrees)
        if topology.gpus > limits.RANKS:
            raise CheckpointError(f"{topology} is {topology.gpus} GPUs, over the limit of {limits.RANKS}.")
        return topology

    def __str__(self) -> str:
        text = f"TP{self.tp} PP{self.pp} DP{self.dp}"
        if self.ep > 1:
            text += f" EP{self.ep}"
        return text


@dataclass(frozen=True)
class Progress:
    """How far the run has come. None stands for what was not saved."""

    step: int | None = None
    skipped_steps: int = 0  # those in which the gradients overflowed
    samples: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None  # the samples in one forward pass of one rank
    scheduler: Any = None  # the state of the learning rate's scheduler, as it was unpickled
    restarted: bool = False  # the writer is to set all of the trainer's counts and schedules back to their start


@dataclass(frozen=True)
class Vocabulary:
    """What is known of the rows of the embedding and the head."""

    tokens: int | None = None  # the true size, without padding rows, if it is known
    is_padded: bool = False  # whether the trainer pads it to fit any TP degree
    added_tokens: int = 0  # how many of the tokens an edit has added. The writer then pads the rows anew
    rows_before_adding: int | None = None  # the padded size that the trainer's settings still describe


@dataclass(frozen=True)
class Outline:
    """What the model's state_dict shows besides its tensors."""

    order: tuple[str, ...] = ()  # its keys, with tied names. Empty for a model that was saved layer by layer
    modules: tuple[str, ...] = ()  # every module, with weights or without, if they were recorded
    objects: Mapping[str, bool] = field(default_factory=dict)  # entries that are no tensors, and whether they hold any
    object_values: Mapping[str, Any] = field(default_factory=dict)  # those entries, as they were unpickled
    records_exclusions: bool = False  # whether the save would say so, had it left frozen weights out
    holds_fragments: bool = False  # whether the placeholders stand for weights of which a part was saved


@dataclass(frozen=True)
class ModelConfig:
    """The config.json that transformers describes the model with, and the files that go along with it."""

    files: tuple[Path, ...]  # empty if a command has made it
    read: Callable[[], Mapping[str, Any]]

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """It is read only for a command that needs it, so that a broken one does not bar the way to the weights."""
        return self.read()


class Wrapper(str, Enum):
    """A library that puts a folder of its own around the save."""

    TRAINER = "Hugging Face Trainer"
    ACCELERATE = "Accelerate"
    LIGHTNING = "Lightning"


class Edited(Enum):
    """What has been changed since the checkpoint was read, besides its layout."""

    NOTHING = "nothing"
    OPTIMIZER = "optimizer"  # moments, or what is frozen
    MODEL = "model"  # weights, names or the step, so that what was derived from them is stale


Rename = Callable[[str], str | None]  # None drops the tensor


class Native(Protocol):
    """What only the source's format understands. Its own writer passes it on, and any other ignores it."""

    def renamed(self, new_name: Rename, new_owner: Rename) -> Self:
        """`new_owner` also follows a tied tensor whose own name is dropped, to the name that it lives on under."""

    def stages_holding(self, name: str) -> list[int]:
        """The pipeline stages that hold a tensor. Empty if the save does not tell."""


@dataclass(frozen=True)
class NothingNative:
    """For a checkpoint that its neutral fields describe in full."""

    def renamed(self, new_name: Rename, new_owner: Rename) -> NothingNative:
        return self

    def stages_holding(self, name: str) -> list[int]:
        return [0]


NativeT = TypeVar("NativeT", bound=Native, covariant=True, default=Any)


@dataclass(frozen=True)
class Checkpoint(Generic[NativeT]):
    """A model and its training state. Code that belongs to no format leaves `native` alone."""

    format: str  # its name in the registry
    location: Location
    native: NativeT
    files: tuple[Path, ...] = ()  # those that were read
    topology: Topology = Topology()  # of the job that saved it or, once it is laid out, that will load it
    trainer: str | None = None  # the program whose own names the parameters have, if we know it
    wrapper: Wrapper | None = None
    other_engines: tuple[str, ...] = ()  # the tags of other models in the same save, unless the user chose this one

    parameters: dict[str, Parameter] = field(default_factory=dict)  # in the model's order
    aliases: dict[str, str] = field(default_factory=dict)  # tied name -> the name that holds the values
    outline: Outline = Outline()
    vocabulary: Vocabulary = Vocabulary()
    architecture: Architecture | None = None  # set once the parameters are named by their roles
    config: ModelConfig | None = None
    placeholders: dict[str, DType] = field(default_factory=dict)  # saved without values
    excluded: tuple[str, ...] | None = None  # if frozen weights were left out: where they may have been
    mismatched: tuple[str, ...] = ()  # weights that disagree with their masters, or with a second copy

    is_run: bool = True  # False for a model's weights that no training run saved
    groups: list[list[Group]] = field(default_factory=list)  # the optimizer's, by pipeline stage. Empty if unknown
    optimizer: OptimizerState | None = None
    unusable_optimizer: Loss | None = None  # set if too little of the optimizer was saved to be of use
    progress: Progress = Progress()

    # With `progress.scheduler` and `progress.micro_batch`, these are filled in at the latest by `Format.portable`.
    compute_dtype: DType | None = None  # the job's precision, if that is known to be 16 bits
    client_state: Mapping[str, Any] = field(default_factory=dict)  # what the job's own code saved, as it was unpickled
    trainer_settings: Mapping[str, Any] = field(default_factory=dict)  # such as the dropout, by Megatron's names
    side_files: Mapping[str, Path] = field(default_factory=dict)  # those that go along, by their names in the result

    edited: Edited = Edited.NOTHING
    rewritten_files: Mapping[Path, str] = field(default_factory=dict)  # new text for side files, such as config.json
    notes: tuple[Note, ...] = ()  # harmless information
    losses: tuple[Loss, ...] = ()  # what the job so far cannot carry over. Nothing is written until all are accepted

    def noting(self, *notes: Note) -> Self:
        """With these notes too, each once."""
        return replace(self, notes=tuple(distinct((*self.notes, *notes))))

    def losing(self, *losses: Loss) -> Self:
        """With these losses too."""
        return replace(self, losses=(*self.losses, *losses))

    def also_reading(self, *files: Path) -> Self:
        """With these among the files that the result depends on."""
        return replace(self, files=(*self.files, *files))

    def with_native(self, **changes: Any) -> Self:
        """With some fields of `native` changed. For the format that owns it."""
        return replace(self, native=replace(self.native, **changes))  # type: ignore[type-var]

    def without_native(self) -> Checkpoint[NothingNative]:
        """For a target that takes nothing over from the source's layout."""
        return replace(self, native=NothingNative())  # type: ignore[arg-type, return-value]

    @cached_property
    def dtype(self) -> DType:
        """The precision that most of the model is in."""
        elements: Counter[DType] = Counter()
        for parameter in self.parameters.values():
            if parameter.holds_numbers:
                # A buffer's dtype counts only in a model that has nothing else.
                elements[parameter.dtype()] += 0 if parameter.kind == Kind.BUFFER else parameter.numel
        return max(elements, key=elements.__getitem__, default=FLOAT32)

    @property
    def missing(self) -> list[str]:
        """The frozen weights that were never saved, as far as they are known."""
        return [*self.placeholders, *(self.excluded or ())]

    def state_dict_names(self) -> list[str]:
        """The names that have values, tied ones too, in the order of the model's state_dict."""
        order = self.outline.order
        listed = {self.aliases.get(name) for name in order}  # the optimizer may have another name for them
        names = dict.fromkeys([*order, *(name for name in self.parameters if name not in listed), *self.aliases])
        return [name for name in names if self.aliases.get(name, name) in self.parameters]

    def settings_by_name(self) -> dict[str, Settings | None]:
        """Each trained parameter's group settings. The first stage that holds it counts."""
        settings: dict[str, Settings | None] = {}
        for stage_groups in reversed(self.groups):
            for group in stage_groups:
                settings.update(dict.fromkeys(group.names, group.settings))
        return settings
