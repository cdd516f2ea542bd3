"""Keeps the ranks in step, so that one rank's failure becomes everyone's and nobody waits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_ext.core.errors import CheckpointError

Item = TypeVar("Item")


def from_all(value: Item) -> list[Item]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def agreed() -> Iterator[None]:
    """If the block raises on any rank, it raises on all. The block itself must make no collective call."""
    try:
        yield
    except BaseException as error:
        from_all(str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(from_all("")):
        if failure:
            raise CheckpointError(f"Rank {rank} failed: {failure}")


def on_rank(rank: int, step: Callable[[], Item]) -> Item:
    """Runs on one rank, and gives every rank its result or its failure."""
    result: list[Any] = [None]
    with agreed():
        if dist.get_rank() == rank:
            result[0] = step()
    dist.broadcast_object_list(result, rank)
    return result[0]  # type: ignore[no-any-return]
