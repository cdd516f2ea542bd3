"""Keeps the ranks in step, so that one rank's failure becomes everyone's and nobody waits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_ext.core.errors import CheckpointError

Item = TypeVar("Item")

_NO_FAILURE = ""


def from_all_ranks(value: Item) -> list[Item]:
    """Gives every rank the value of each, in the order of the ranks. It is a collective call."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Makes a block that raises on any rank raise on all. The block itself must make no collective call."""
    try:
        yield
    except BaseException as error:
        from_all_ranks(_described(error))
        raise
    for rank, failure in enumerate(from_all_ranks(_NO_FAILURE)):
        if failure != _NO_FAILURE:
            raise CheckpointError(f"Rank {rank} failed: {failure}")


def _described(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def on_rank(rank: int, step: Callable[[], Item]) -> Item:
    """Runs a step on one rank, and gives every rank its result or its failure."""
    message: list[Any] = [None]
    with failing_together():
        if dist.get_rank() == rank:
            message[0] = step()
    dist.broadcast_object_list(message, rank)
    result: Item = message[0]
    return result
