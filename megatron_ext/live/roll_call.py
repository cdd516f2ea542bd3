"""Finds out whether all ranks have called a save, without waiting for ever for one that has not.

It uses the process group's key-value store, because a collective call cannot be left.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from megatron_ext.core.errors import CheckpointError, some

_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.25


class _Call(NamedTuple):
    """What one rank asked to save."""

    tag: str
    folder: str


def check_all_ranks_called(folder: Path, tag: str, timeout_seconds: float) -> None:
    """Raises on every rank that calls it, unless all ranks do so in time, with the same folder and tag."""
    try:
        answers = _roll_call(json.dumps(_Call(tag, str(folder))), timeout_seconds)
    except RuntimeError as error:
        raise CheckpointError(f"Another rank has exited ({error}). All ranks must call save_checkpoint.") from error
    if absent := [rank for rank, answer in enumerate(answers) if answer is None]:
        noun = "Ranks" if len(absent) > 1 else "Rank"
        raise CheckpointError(
            f"{noun} {some(absent, 32)} did not call save_checkpoint within {timeout_seconds:g} s. "
            "All ranks must call it, since each saves its own part: take it out of any 'if rank == 0'."
        )
    calls = [_Call(*json.loads(answer)) for answer in answers if answer is not None]
    _check_same("tags", [call.tag for call in calls])
    _check_same("folders", [call.folder for call in calls])


def _check_same(what: str, value_of_each_rank: list[str]) -> None:
    ranks_by_value: dict[str, list[int]] = {}
    for rank, value in enumerate(value_of_each_rank):
        ranks_by_value.setdefault(value, []).append(rank)
    if len(ranks_by_value) > 1:
        given = [f"'{value}' on rank {some(ranks)}" for value, ranks in ranks_by_value.items()]
        raise CheckpointError(f"The ranks gave different {what}: {some(given, 4)}. All must give the same.")


def _roll_call(answer: str, timeout_seconds: float) -> list[str | None]:
    """Each rank's answer, or None for those that did not come in time.

    The round is counted in the store too, so ranks that missed one still meet in the next. The first rank to decide
    who was there does so for all.
    """
    store: Any = c10d.PrefixStore("megatron_ext/save", c10d._get_default_store())
    round_number = store.compare_set("round", "", "0").decode()
    answer_keys = [f"{round_number}/{rank}" for rank in range(dist.get_world_size())]
    count_key = f"{round_number}/count"
    verdict_key = f"{round_number}/verdict"
    store.set(answer_keys[dist.get_rank()], answer)
    store.add(count_key, 1)

    deadline = time.monotonic() + timeout_seconds
    pause_seconds = _FIRST_PAUSE_SECONDS
    while store.add(count_key, 0) < len(answer_keys):
        if time.monotonic() >= deadline or store.check([verdict_key]):
            break
        time.sleep(pause_seconds)
        pause_seconds = min(_LONGEST_PAUSE_SECONDS, 2 * pause_seconds)

    if not store.check([verdict_key]):
        answers = [_value_if_set(store, key) for key in answer_keys]
        store.compare_set(verdict_key, "", json.dumps(answers))
    store.compare_set("round", round_number, str(int(round_number) + 1))
    return list(json.loads(store.get(verdict_key)))


def _value_if_set(store: Any, key: str) -> str | None:
    """`get` alone would wait for the key."""
    if not store.check([key]):
        return None
    return str(store.get(key).decode())
