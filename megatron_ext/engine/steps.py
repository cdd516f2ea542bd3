"""Keeps the ranks in step, so that a failure on one of them stops all."""

from __future__ import annotations

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.engine.collectives import AllGather

_CONTINUE = "Nothing is lost: the same command continues where this one stopped."


class Outcome(NamedTuple):
    """How a step ended on one rank."""

    value: Any = None
    error: str | None = None
    is_damage: bool = False
    is_final: bool = False


class Steps:
    """Takes the steps of a run on all ranks together. After a failure on any of them, later steps are skipped."""

    def __init__(self, all_gather: AllGather, is_leader: bool, target: Path) -> None:
        self.failures: list[Outcome] = []
        self._all_gather = all_gather
        self._is_leader = is_leader
        self._target = target

    def on_all(self, step: Callable[[], Any]) -> Any:
        """Runs a step on every rank, and waits for all. Gives the leader's result, or None after its failure."""
        if self.failures:
            return None
        outcomes: list[Outcome] = self._all_gather(self._attempt(step))
        self.failures += [outcome for outcome in outcomes if outcome.error is not None]
        return outcomes[0].value

    def on_leader(self, step: Callable[[], Any]) -> Any:
        """Runs a step on rank 0 while the others wait. Gives its result to all, or None after a failure."""
        if self._is_leader:
            return self.on_all(step)
        return self.on_all(lambda: None)

    @property
    def has_failed_for_good(self) -> bool:
        """Whether the same command would fail again, so that nothing is worth keeping."""
        return any(failure.is_final for failure in self.failures)

    def raise_first_failure(self) -> None:
        """Raises the same error on every rank, if any step failed."""
        if not self.failures:
            return
        failure = self.failures[0]
        if failure.is_damage:
            raise DamagedError(failure.error)
        raise CheckpointError(failure.error)

    def _attempt(self, step: Callable[[], Any]) -> Outcome:
        try:
            return Outcome(value=step())
        except CheckpointError as error:
            may_pass = isinstance(error.__cause__, OSError)
            return Outcome(error=str(error), is_damage=isinstance(error, DamagedError), is_final=not may_pass)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                remedy = "Free some space or raise the limit"
            elif error.errno in (errno.EMFILE, errno.ENFILE):
                remedy = "Raise 'ulimit -n', or lower --workers"
            else:
                remedy = "Check the folder and its permissions"
            return Outcome(error=f"Cannot write {self._target}: {error.strerror}. {remedy}. {_CONTINUE}")
