"""The distributed optimizer's flat buffers: one rank's parameters of one model chunk, last first, in buckets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from megatron_ext.containers.dcp.members import Member
from megatron_ext.core.dtypes import DType
from megatron_ext.core.geometry import Shape
from megatron_ext.core.tensors import Chain, Flat, Tensor
from megatron_ext.core.views import View

_ALIGNMENT = 64  # of each parameter in its bucket, in elements


class BufferPlace(NamedTuple):
    """Whose a buffer is."""

    of_experts: bool
    rank: int  # stage * TP + TP rank or, for experts, (stage * EP + EP rank) * their TP + their TP rank
    number: int  # among the rank's, which is one for each model chunk that has such parameters


class Content(NamedTuple):
    """One parameter in a buffer."""

    numel: int
    is_alone: bool  # it has a bucket to itself, as a tied embedding has in a pipeline


class Start(NamedTuple):
    """Where a parameter lies."""

    bucket: int
    offset: int


class Buffer(Protocol):
    """A master and two moments for each element."""

    @property
    def master_dtype(self) -> DType:
        """That of all its masters."""

    def starts(self, contents: Sequence[Content]) -> list[Start] | None:
        """Where these parameters would lie. None if the buffer's length shows that it has others."""

    def states(self, start: Start, shape: Shape) -> dict[str, Tensor]:
        """One parameter's, by Megatron's names."""


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


@dataclass(frozen=True)
class Buckets:
    """A buffer of a distributed checkpoint, which has each bucket under keys of its own."""

    buckets: Sequence[Mapping[str, Member]]  # by state

    @property
    def master_dtype(self) -> DType:
        return self.buckets[0]["param"].dtype

    def starts(self, contents: Sequence[Content]) -> list[Start] | None:
        lengths = [bucket["param"].numel for bucket in self.buckets]
        starts = []
        bucket = 0
        offset = 0
        for content in contents:
            if bucket == len(lengths) or offset + content.numel > lengths[bucket]:
                return None
            starts.append(Start(bucket, offset))
            end = offset + content.numel
            offset = _aligned(end)
            if lengths[bucket] in (end, offset):
                bucket += 1
                offset = 0
        return starts if bucket == len(lengths) else None

    def states(self, start: Start, shape: Shape) -> dict[str, Tensor]:
        return {state: flat.run(shape, start.offset) for state, flat in self.buckets[start.bucket].items()}


@dataclass(frozen=True)
class Coalesced:
    """A buffer of a rank's own file. Its buckets lie end to end, so their ends have to be worked out."""

    views: Mapping[str, View]  # by state
    bucket_size: int | None

    @property
    def master_dtype(self) -> DType:
        return self.views["param"].dtype

    def starts(self, contents: Sequence[Content]) -> list[Start] | None:
        starts = []
        bucket_start = 0
        end = 0
        for content in contents:
            offset = bucket_start + _aligned(end - bucket_start)
            if content.is_alone:
                bucket_start = offset
            starts.append(Start(0, offset))
            end = offset + content.numel
            if content.is_alone or (self.bucket_size and end - bucket_start >= self.bucket_size):
                bucket_start = end
        return starts if end == self.views["param"].numel else None

    def states(self, start: Start, shape: Shape) -> dict[str, Tensor]:
        return {state: Flat(shape, view.dtype, Chain([view]), start.offset) for state, view in self.views.items()}
