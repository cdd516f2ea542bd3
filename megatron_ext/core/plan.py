"""The target as a list of files, and of the logical tensors that fill them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np

from megatron_ext.core import output
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.output import Output
from megatron_ext.core.placement import WHOLE, Block, Placement, whole_block
from megatron_ext.core.tensors import Chain, Flat, InMemory, Line, Stored, Tensor, Value, Zeros
from megatron_ext.core.views import Storage, View


@dataclass
class Job:
    """A value, and every place in the target that wants some of it. It is read once for all of them."""

    value: Value
    destinations: list[tuple[Sequence[Block], Flat]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(target.numel * target.dtype.itemsize for _, target in self.destinations)


def blank(shape: Shape, dtype: DType, requires_grad: bool = False) -> View:
    """A target tensor with a storage of its own, still to be filled."""
    return View.of(Storage(dtype, prod(shape)), shape, requires_grad=requires_grad)


def dtype_of(value: Value) -> DType:
    return next(iter(value.values())).dtype


def check_name(name: str) -> None:
    """Names come from checkpoints, and must not lead outside the target folder."""
    if name in ("", ".", "..") or "/" in name or not name.isprintable() or len(name.encode()) > 255:
        raise CheckpointError(f"{name!r} cannot be a file name. Rename it with 'megatron-ckpt edit --rename'.")


@dataclass(frozen=True)
class ResultKind:
    """What overwriting does to the files that DST holds. Patterns match whole paths inside DST."""

    name: str
    is_in: Callable[[Path], bool]  # whether a folder holds an earlier result of this kind
    own_files: str = "(?!)"  # the earlier result's files, which go even if the new one has none of that name
    shadows: str = "(?!)"  # other files, which a loader would take in place of the result or along with it
    own_folders: tuple[str, ...] = ()  # where `own_files` may lie, besides the folders of the new result


def _no_earlier_result(files: Collection[str]) -> ResultKind:
    return ResultKind("result of the same kind", lambda path: False)


@dataclass
class Plan:
    files: dict[str, Output] = field(default_factory=dict)  # by path inside the target folder
    markers: list[str] = field(default_factory=list)  # what tells a loader that the rest is there
    beside: dict[str, bytes] = field(default_factory=dict)  # markers next to the target folder
    replaces: Callable[[Collection[str]], ResultKind] = _no_earlier_result  # called with the paths of all `files`
    jobs: dict[int, Job] = field(default_factory=dict)
    _copies: dict[Storage, Value] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files.values())

    def folders(self) -> list[str]:
        """Those inside the target folder, parents first."""
        names = {""}
        for name in self.files:
            while (name := name.rpartition("/")[0]) not in names:
                names.add(name)
        return sorted(names - {""})

    def place(self, value: Value, blocks: Sequence[Block], shape: Shape, line: Line, offset: int = 0) -> None:
        """Puts the shard that `blocks` make up at `offset` of a line of target tensors."""
        target = Flat(shape, dtype_of(value), line, offset)
        if target.numel:
            self.jobs.setdefault(id(value), Job(value)).destinations.append((blocks, target))

    def pad(self, dtype: DType, line: Line, start: int, stop: int) -> None:
        shape = (stop - start,)
        if start < stop:
            self.place({WHOLE: Zeros(shape, dtype)}, whole_block(shape), shape, line, start)

    def shard(self, value: Value, placement: Placement, rank: int = 0, tp: int = 1) -> View:
        view = blank(placement.shard_shape(rank, tp), dtype_of(value))
        self.place(value, placement.blocks(rank, tp), view.shape, Chain([view]))
        return view

    def tensor(self, tensor: Tensor) -> View:
        view = blank(tensor.shape, tensor.dtype)
        self.place({WHOLE: tensor}, whole_block(view.shape), view.shape, Chain([view]))
        return view

    def add(self, path: str, file: Output) -> None:
        """Storages that still lie in the source are copied."""
        for name in path.split("/"):
            check_name(name)
        if path in self.files:
            raise CheckpointError(f"Two files of the target would be named {path}. Move the source's away.")
        self.files[path] = file.holding(*[self._filled(storage) for _, storage in file.extents])

    def _filled(self, storage: Storage) -> Storage:
        shape = (storage.numel,)
        if storage.content is not None:
            return self.tensor(InMemory(np.frombuffer(storage.content, storage.dtype))).storage
        if not storage.path:
            return storage
        value = self._copies.setdefault(storage, {WHOLE: Stored(View.of(storage, shape))})
        view = blank(shape, storage.dtype)
        self.place(value, whole_block(shape), shape, Chain([view]))
        return view.storage

    def write(self, path: str, text: str) -> None:
        self.add(path, output.literal(text.encode()))

    def check(self) -> None:
        """A first proof of coverage, by count. The executor proves it again byte by byte."""
        uses = Counter(storage for file in self.files.values() for _, storage in file.extents)
        placed = sum(job.nbytes for job in self.jobs.values())
        wanted = sum(storage.nbytes for storage in uses)
        if placed != wanted or any(count > 1 for count in uses.values()):
            raise CheckpointError(f"The plan places {placed} bytes where {wanted} are wanted. Report this bug.")
