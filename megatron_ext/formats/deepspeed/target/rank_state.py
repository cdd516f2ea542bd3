"""State that the user's own code saved on each rank, which we can carry over but cannot cut anew."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_ext.containers.compare import differences
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.engine.measure import same_saved
from megatron_ext.formats.deepspeed import run_state, side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

# They differ between ranks, and we know what each new rank needs. Lightning's callbacks act on rank 0's alone.
_UNDERSTOOD = {
    *run_state.ENGINE_KEYS,
    *(run_state.UNIVERSAL_INFO, run_state.VALIDATION_LOGITS, "checkpoint_info", "args", "num_experts", "callbacks"),
    *("rng_state", "random_rng_state", "np_rng_state", "torch_rng_state", "cuda_rng_state", "rng_tracker_states"),
}
_RANK_NUMBER = r"(\S*\.)?((local|global|node)_)?(rank|process_index):"  # each job sets its own
_RANK_IN_NAME = r"(?i)rank[-_]?0+(?!\d)"  # files that go by rank include the first's


def _differing_keys(states: Sequence[dict[str, Any]]) -> Iterator[str]:
    for key in dict.fromkeys(key for state in states for key in state if key not in _UNDERSTOOD):
        lines = (
            line
            for state in states[1:]
            for line in differences(states[0].get(key), state.get(key), same_saved, str(key))
        )
        if any(not re.match(_RANK_NUMBER, line) for line in lines):
            yield str(key)


def _regrouped_states(
    source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint | None
) -> Iterator[list[dict[str, Any]]]:
    """Each set of model files whose ranks the target does not keep."""
    old, new = source.topology, target.topology if target else Topology()
    if target is None or new.dp != old.dp or target.native.zero_stage != 3:
        yield from source.native.ranks.values()
    if new.tp != old.tp:
        for stage in range(old.pp):
            yield [source.native.ranks[stage, tp_rank][0] for tp_rank in range(old.tp)]
    if new.pp != old.pp:
        yield [source.native.ranks[stage, 0][0] for stage in range(old.pp)]


def client_state_losses(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint | None) -> list[Loss]:
    """Without a `target`, the result is to be loaded at any topology."""
    if not source.native.ranks:
        return []
    keys = dict.fromkeys(key for states in _regrouped_states(source, target) for key in _differing_keys(states))
    if not keys:
        return []
    what = (
        f"The client state {some(map(repr, keys))} differs between ranks, and cannot be cut anew: ranks that go "
        "lose theirs, and new ranks get a copy of another's."
    )
    return [Loss(LossName.RANK_STATE, what, "Keep the degrees and the ZeRO stage.")]


def losses(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint | None) -> list[Loss]:
    """What differs between ranks that the target does not keep: client state, and files named after a rank."""
    found = client_state_losses(source, target)
    if (target is None or source.topology != target.topology) and source.is_run:
        paths = [*side_files.in_tag_folder(source.location), *side_files.in_save_directory(source.location)]
        if per_rank := [path.name for path in paths if re.search(_RANK_IN_NAME, path.name)]:
            what = f"Files such as {some(per_rank)} belong to the source's ranks, and are copied as they are."
            found.append(Loss(LossName.RANK_STATE, what, "Keep the degrees."))
    return found
