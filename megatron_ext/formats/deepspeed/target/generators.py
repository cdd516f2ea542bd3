"""The random generators' states that Megatron and GPT-NeoX save in the model files, for the target's ranks.

Ranks that existed keep their streams. A stage's ranks share the default generators, and never the tracker's, from
which dropout draws inside the tensor-parallel layers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed.batch import sequence_parallel
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.trainers.wrappers import rng

TRACKER = "rng_tracker_states"
_DEFAULT_GENERATORS = ("torch_rng_state", "cuda_rng_state")
_UNKNOWN_CONTENT = b""


class _Rank(NamedTuple):
    """A rank of the target."""

    stage: int
    tp_rank: int
    dp_rank: int = 0
    is_new_dp_rank: bool = False  # each DP rank has generators of its own, and the source has none for this one


class _Stream(NamedTuple):
    """One generator of a tracker."""

    dp_rank: int
    content: bytes


class Generators:
    """Gives the target's ranks their states, one after another. It remembers the streams that are taken."""

    def __init__(self, source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> None:
        self._source = source
        self._target = target
        self._taken: set[_Stream] = set()
        self._failed_to_reseed = False

    def for_rank(self, state: dict[str, Any], stage: int, tp_rank: int) -> dict[str, Any]:
        """The model file `state` with the generators of this rank of the target."""
        source_stage = min(stage, self._source.topology.pp - 1)
        stage_state = self._source.native.ranks[source_stage, 0][0]
        if not _is_list_by_dp_rank(state.get("rng_state")):  # the generators are then keys of the model file itself
            return self._reseeded(state, stage_state, _Rank(stage, tp_rank))

        saved_count = len(state["rng_state"])
        count = saved_count
        if self._target.native.args.get("data_parallel_random_init"):
            count = self._target.topology.dp // sequence_parallel(self._target)
        by_dp_rank = []
        for dp_rank in range(count):
            index = dp_rank % saved_count
            rank = _Rank(stage, tp_rank, dp_rank, is_new_dp_rank=dp_rank >= saved_count)
            by_dp_rank.append(self._reseeded(state["rng_state"][index], stage_state["rng_state"][index], rank))
        return {**state, "rng_state": by_dp_rank}

    def losses(self) -> list[Loss]:
        """What the ranks so far have lost."""
        if self._failed_to_reseed and _may_use_dropout(self._target):
            return [Loss(LossName.RANDOM_STREAMS, Note.of("generator-kind-unknown"))]
        return []

    def _reseeded(self, generators: dict[str, Any], of_first_tp_rank: dict[str, Any], rank: _Rank) -> dict[str, Any]:
        """One rank's generators, with new streams where it would otherwise repeat another rank's."""
        source_topology = self._source.topology
        is_new_replica = rank.stage >= source_topology.pp or rank.is_new_dp_rank
        is_new_tp_rank = rank.tp_rank >= source_topology.tp

        generators = dict(generators)
        if is_new_replica:
            for key in _DEFAULT_GENERATORS:
                if key in of_first_tp_rank:
                    generators[key] = rng.reseeded(of_first_tp_rank[key], (rank.stage, rank.dp_rank))

        tracker = section(generators, TRACKER)
        streams = {_Stream(rank.dp_rank, rng.content(value) or _UNKNOWN_CONTENT) for value in tracker.values()}
        repeats_another = self._target.topology.tp != source_topology.tp and not self._taken.isdisjoint(streams)
        self._taken |= streams
        if tracker and (is_new_replica or is_new_tp_rank or repeats_another):
            generators[TRACKER] = rng.reseeded(tracker, (rank.stage, rank.tp_rank, rank.dp_rank))
        if is_new_tp_rank and _Stream(rank.dp_rank, _UNKNOWN_CONTENT) in streams:
            self._failed_to_reseed = True
        return generators


def _is_list_by_dp_rank(saved: Any) -> bool:
    return isinstance(saved, list) and bool(saved) and all(isinstance(generators, dict) for generators in saved)


def _may_use_dropout(checkpoint: DeepSpeedCheckpoint) -> bool:
    """False only if the trainer's arguments show that no dropout draws from the generators."""
    return any(checkpoint.native.args.get(key) != 0 for key in ("attention_dropout", "hidden_dropout"))
