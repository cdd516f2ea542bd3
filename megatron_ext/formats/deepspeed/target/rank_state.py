"""State that the user's own code saved on each rank, which we can carry over but cannot cut anew."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_ext.containers.compare import differences
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.engine.piecewise import same_saved
from megatron_ext.formats.deepspeed import run_state, side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, is_adopted
from megatron_ext.trainers.wrappers import run_files

ModelFile = dict[str, Any]  # what one rank saved, less its weights

# These keys differ between ranks, and we know what each new rank needs.
_UNDERSTOOD_KEYS = {
    *run_state.ENGINE_KEYS,
    run_state.UNIVERSAL_INFO,
    run_state.VALIDATION_LOGITS,
    "checkpoint_info",
    "args",
    "num_experts",
    "callbacks",  # Lightning's act on rank 0's alone
    "rng_state",
    "random_rng_state",
    "np_rng_state",
    "torch_rng_state",
    "cuda_rng_state",
    "rng_tracker_states",
}
_RANK_NUMBER = r"(\S*\.)?((local|global|node)_)?(rank|process_index):"  # each job sets its own


def changed_alike(checkpoint: DeepSpeedCheckpoint, change: Callable[[ModelFile], ModelFile]) -> DeepSpeedCheckpoint:
    """The checkpoint with the same change made to every rank's model file."""
    ranks = {}
    for rank, states in checkpoint.native.ranks.items():
        ranks[rank] = [change(state) for state in states]
    return checkpoint.with_native(ranks=ranks)


def losses(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint | None) -> list[Loss]:
    """What differs between ranks that the target does not keep: client state, and files named after a rank.

    Without a `target`, the result is to be loaded at any topology.
    """
    return [*client_state_losses(source, target), *_rank_file_losses(source, target)]


def client_state_losses(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint | None) -> list[Loss]:
    """The loss of client state that differs between ranks which the target does not keep.

    Without a `target`, the result is to be loaded at any topology.
    """
    if not source.native.ranks:
        return []
    keys = []
    for states in _sets_not_kept(source, target):
        keys.extend(differing_keys(states))
    if not keys:
        return []
    quoted_keys = [repr(key) for key in dict.fromkeys(keys)]
    return [Loss(LossName.RANK_STATE, Note.of("client-state-differs", quoted_keys=quoted_keys))]


def _rank_file_losses(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint | None) -> list[Loss]:
    keeps_ranks = target is not None and target.topology == source.topology
    if keeps_ranks or not source.is_run:
        return []
    if is_adopted(source):
        return run_files.rank_file_losses(list(source.side_files))
    return run_files.rank_file_losses([path.name for path in side_files.all_paths(source.location)])


def _sets_not_kept(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint | None) -> Iterator[list[ModelFile]]:
    """The model files along each axis of the source's ranks that the target does not keep."""
    ranks = source.native.ranks
    old = source.topology
    new = target.topology if target else Topology()
    # Only at stage 3 has each DP rank a model file.
    keeps_dp_ranks = target is not None and target.native.zero_stage == 3 and new.dp == old.dp
    if not keeps_dp_ranks:
        yield from ranks.values()
    if new.tp != old.tp:
        for stage in range(old.pp):
            yield [ranks[stage, tp_rank][0] for tp_rank in range(old.tp)]
    if new.pp != old.pp:
        yield [ranks[stage, 0][0] for stage in range(old.pp)]


def differing_keys(states: Sequence[ModelFile]) -> list[str]:
    """The keys under which the user's own code saved different values in these model files."""
    all_keys: ModelFile = {}
    for state in states:
        all_keys.update(state)
    return [str(key) for key in all_keys if key not in _UNDERSTOOD_KEYS and _differs(states, key)]


def _differs(states: Sequence[ModelFile], key: str) -> bool:
    """Whether the ranks saved different values under a key, apart from their own numbers."""
    first, *others = states
    for state in others:
        for line in differences(first.get(key), state.get(key), same_saved, str(key)):
            if not re.match(_RANK_NUMBER, line):
                return True
    return False
