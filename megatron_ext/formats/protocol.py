"""What a format must do. A new one implements `Format`, and adds a line to the registry."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from megatron_ext.core.checkpoint import Checkpoint, Location, Topology
from megatron_ext.core.notes import Note
from megatron_ext.core.plan import Plan
from megatron_ext.core.problems import Fault
from megatron_ext.formats.comparable import Comparable, RunState
from megatron_ext.formats.description import Description
from megatron_ext.models.custom import Custom


@dataclass(frozen=True)
class Hints:
    """What the user says about a source."""

    tag: str | None = None
    custom: Custom = field(default_factory=Custom)
    check_crc: bool = True


OptionsT = TypeVar("OptionsT", covariant=True, default=Any)


@dataclass(frozen=True)
class Target(Generic[OptionsT]):
    """Where a result goes, and what the user asked of it."""

    path: Path
    options: OptionsT


@dataclass(frozen=True)
class KeptRanks:
    """Which of the source's ranks the target has too, so that their replicas need not agree."""

    tp: bool = False
    dp: bool = False


@dataclass
class LaunchAdvice:
    """What the trainer must be told so that it loads a result."""

    lines: list[str] = field(default_factory=list)  # in words
    flags: list[str] = field(default_factory=list)  # for its command line
    topology: Topology | None = None
    bytes_per_gpu: int | None = None

    def add_flags(self, *words: object) -> None:
        """Appends flags and their values, each as one word of the command line."""
        self.flags.extend(map(str, words))


@dataclass(frozen=True)
class LaidOut:
    """A result that is planned, and not yet written."""

    plan: Plan
    checkpoint: Checkpoint  # as the files will hold it, with all notes and losses
    advice: LaunchAdvice = field(default_factory=LaunchAdvice)


class Format(Protocol):
    """One way to store a checkpoint. Every method refuses with a CheckpointError what it cannot do rightly."""

    name: str
    options: Collection[str]  # the keywords that describe the job which is to load a result of this format
    takes_several_models: bool  # whether one result holds all the models of a save
    takes_roles: bool  # whether it writes a Megatron trainer's save from a model that is named by its roles

    # Reading

    def is_save(self, path: Path) -> bool:
        """Whether the path itself is what a run saved in this format, so that a search need not look inside it."""

    def find(self, path: Path, tag: str | None) -> Location:
        """The checkpoint of this format that `path` leads to. Raises NotFoundError if there is none. It is cheap."""

    def read(self, path: Path, location: Location, hints: Hints) -> Checkpoint:
        """Reads the index of what `find` found at `path`, and no more of its tensors than samples."""

    def by_role(self, checkpoint: Checkpoint) -> Checkpoint:
        """One of this format's checkpoints with its architecture, and its parameters and groups by their roles."""

    def portable(self, checkpoint: Checkpoint) -> Checkpoint:
        """One of this format's runs for any other format's writer. What only this format could hold becomes a loss.

        Its groups are on one stage and in torch's words, each trained parameter has its own step count, and the
        scheduler, the client state and the side files are in their neutral fields. If it still has a `native` part,
        that is for `by_role` alone.
        """

    # Writing

    def is_own(self, checkpoint: Checkpoint) -> bool:
        """Whether `lay_out` understands this checkpoint's `native` part. Any other run it gets as a portable one."""

    def kept_ranks(self, checkpoint: Checkpoint, target: Target) -> KeptRanks:
        """Checks the degrees that the user asked for, before any tensor is read."""

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target) -> LaidOut:
        """Plans the files for the models of one save, from any format. Their replicas are resolved."""

    # For `verify`. The first three must work on a save that is too damaged to be read.

    def tensor_files(self, location: Location) -> list[Path]:
        """Every torch or safetensors file of the checkpoint, side files too."""

    def is_alike_on_all_ranks(self, path: Path) -> bool:
        """Whether each rank has a nearly equal copy of this file, so that what they share is parsed once."""

    def other_engines(self, path: Path, tag: str | None, location: Location) -> list[Path]:
        """The other models of the same save, unless the user's `path` or `tag` chose the one at `location`."""

    def faults(self, checkpoint: Checkpoint) -> list[Fault]:
        """What only this format can tell to be wrong. It is cheap, and `inspect` shows it too."""

    def unchecked(self, checkpoint: Checkpoint) -> list[Note]:
        """Damage that this format's files could not show."""

    # For `inspect`

    def describe(self, checkpoint: Checkpoint, gpus: int | None) -> Description:
        """What the neutral fields do not tell. With `gpus`, also the topologies for that many."""

    # For `diff`

    def comparable(self, checkpoint: Checkpoint) -> Comparable:
        """The checkpoint, ready for its tensors to be matched with another's."""

    def run_state(self, checkpoint: Checkpoint) -> RunState:
        """What must be equal, besides the tensors, for two saves to resume alike."""
