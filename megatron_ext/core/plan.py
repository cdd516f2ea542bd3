"""The target as a list of files, and of the logical tensors that fill them.

A writer first asks the plan for target tensors (`shard`, `tensor`, or `blank` and `place`), which records what is to
fill each. It puts those into a container's file, and adds the file. No tensor is read until the engine runs the plan.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import numpy as np

from megatron_ext.core import output
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.output import Output
from megatron_ext.core.placement import WHOLE, Block, Placement, whole_block
from megatron_ext.core.shared_bytes import SharedBytes
from megatron_ext.core.tensors import Chain, Flat, InMemory, Line, Stored, Tensor, Value, Zeros
from megatron_ext.core.views import Storage, View

_MAX_NAME_BYTES = 255
_NO_FILE = "(?!)"  # a pattern that matches nothing

Destination = tuple[Sequence[Block], Flat]  # (blocks of a value, the target tensor that they make up)


@dataclass
class Job:
    """A value, and every place in the target that wants some of it. Places written together share its reads."""

    value: Value
    destinations: list[Destination] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """How much it writes."""
        return sum(target.numel * target.dtype.itemsize for _, target in self.destinations)


def blank(shape: Shape, dtype: DType, requires_grad: bool = False) -> View:
    """A target tensor with a storage of its own, still to be filled."""
    return View.of(Storage(dtype, prod(shape)), shape, requires_grad=requires_grad)


def dtype_of(value: Value) -> DType:
    """The dtype that all parts of a value have."""
    return next(iter(value.values())).dtype


def check_name(name: str) -> None:
    """Refuses what cannot be a file's name. Names come from checkpoints, and must not lead outside the target."""
    if _leads_elsewhere(name) or not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
        raise CheckpointError(f"{name!r} cannot be a file name. Rename it with 'megatron-ckpt edit --rename'.")


def _leads_elsewhere(name: str) -> bool:
    return name in ("", ".", "..") or "/" in name or "\0" in name


@dataclass(frozen=True)
class ResultKind:
    """What overwriting does to the files that DST holds. Patterns match whole paths inside DST."""

    name: str
    is_in: Callable[[Path], bool]  # whether a folder holds an earlier result of this kind
    own_files: str = _NO_FILE  # the earlier result's files, which go even if the new one has none of that name
    shadows: str = _NO_FILE  # other files, which a loader would take in place of the result or along with it
    own_folders: tuple[str, ...] = ()  # where `own_files` may lie, besides the folders of the new result


def _no_earlier_result(files: Collection[str]) -> ResultKind:
    return ResultKind("result of the same kind", is_in=lambda path: False)


@dataclass
class Plan:
    """All that a command will write."""

    files: dict[str, Output] = field(default_factory=dict)  # by path inside the target folder
    markers: list[str] = field(default_factory=list)  # what tells a loader that the rest is there
    beside: dict[str, bytes] = field(default_factory=dict)  # markers next to the target folder
    replaces: Callable[[Collection[str]], ResultKind] = _no_earlier_result  # called with the paths of all `files`
    jobs: dict[int, Job] = field(default_factory=dict)  # by the id of their value
    _copied: dict[Storage, Value] = field(default_factory=dict)  # one value for each source storage, so one job
    _heads: SharedBytes = field(default_factory=SharedBytes)

    @property
    def nbytes(self) -> int:
        """The size of all files."""
        return sum(file.nbytes for file in self.files.values())

    def folders(self, paths: Collection[str] | None = None) -> list[str]:
        """The folders inside the target folder, or those that lead to these of its files. Parents come first."""
        folders: set[str] = set()
        for path in self.files if paths is None else paths:
            parent = path.rpartition("/")[0]
            while parent and parent not in folders:
                folders.add(parent)
                parent = parent.rpartition("/")[0]
        return sorted(folders)

    def place(self, value: Value, blocks: Sequence[Block], shape: Shape, line: Line, offset: int = 0) -> None:
        """Puts the shard that `blocks` make up at `offset` of a line of target tensors."""
        target = Flat(shape, dtype_of(value), line, offset)
        if not target.numel:
            return
        job = self.jobs.get(id(value))
        if job is None:
            job = self.jobs[id(value)] = Job(value)
        job.destinations.append((blocks, target))

    def pad(self, dtype: DType, line: Line, start: int, stop: int) -> None:
        """Fills a range of a line of target tensors with zeros."""
        if start < stop:
            shape = (stop - start,)
            self.place({WHOLE: Zeros(shape, dtype)}, whole_block(shape), shape, line, start)

    def shard(self, value: Value, placement: Placement, rank: int = 0, tp: int = 1) -> View:
        """A target tensor that will hold one TP rank's shard of a value. By default, all of it."""
        view = blank(placement.shard_shape(rank, tp), dtype_of(value))
        self.place(value, placement.blocks(rank, tp), view.shape, Chain([view]))
        return view

    def tensor(self, tensor: Tensor) -> View:
        """A target tensor that will hold a lazy one."""
        view = blank(tensor.shape, tensor.dtype)
        self.place({WHOLE: tensor}, whole_block(view.shape), view.shape, Chain([view]))
        return view

    def add(self, path: str, file: Output) -> None:
        """Adds a file to the target. Those of its storages that still lie in the source are copied."""
        for name in path.split("/"):
            if _leads_elsewhere(name):  # any other name that the source's files have is fine
                check_name(name)
        if path in self.files:
            raise CheckpointError(f"Two files of the target would be named {path}. Move the source's away.")
        storages = [self._in_target(storage) for _, storage in file.extents]
        head = [piece for content in file.head for piece in self._heads.pieces(content)]
        self.files[path] = replace(file.holding(*storages), head=head)

    def _in_target(self, storage: Storage) -> Storage:
        """A storage of the target that a job fills with the bytes of this one."""
        if storage.content is not None:
            return self.tensor(InMemory(np.frombuffer(storage.content, storage.dtype))).storage
        if not storage.path:  # it is one already
            return storage
        shape = (storage.numel,)
        if storage not in self._copied:
            self._copied[storage] = {WHOLE: Stored(View.of(storage, shape))}
        copy = blank(shape, storage.dtype)
        self.place(self._copied[storage], whole_block(shape), shape, Chain([copy]))
        return copy.storage

    def write(self, path: str, text: str) -> None:
        """Adds a text file to the target."""
        self.add(path, output.literal(text.encode(errors="surrogateescape")))

    def check(self) -> None:
        """Proves by count that the jobs fill the files. The engine proves it again byte by byte."""
        uses = Counter(storage for file in self.files.values() for _, storage in file.extents if storage.numel)
        placed_bytes = sum(job.nbytes for job in self.jobs.values())
        wanted_bytes = sum(storage.nbytes for storage in uses)
        if placed_bytes != wanted_bytes or any(count > 1 for count in uses.values()):
            raise CheckpointError(
                f"The plan places {placed_bytes} bytes where {wanted_bytes} are wanted. Report this bug."
            )
