"""Layouts that we could write, and that DeepSpeed is known to hang on or to load wrongly."""

from __future__ import annotations

from collections.abc import Sequence

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.target import neox_limits
from megatron_ext.formats.deepspeed.zero.write import UNPARTITIONED_FORMS

_SORTED_RANKS = 100  # DeepSpeed sorts the model files as text: mp_rank_100 comes before mp_rank_11
_OPTIMIZER_STATE = "optimizer state"


def check(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> None:
    """Refuses a target whose job would hang, or whose ranks would load each other's tensors."""
    trainer_has_a_way_round = _hangs(source) and source.topology.pp == target.topology.pp  # the source did run
    if _hangs(target) and not trainer_has_a_way_round:
        group_counts = [len(groups) for groups in target.groups]
        raise CheckpointError(
            f"At PP={target.topology.pp} the stages would have {some(group_counts, 16)} optimizer groups. "
            "ZeRO stage 1 reduces over all stages once for each group, so the job hangs in its first step. "
            "Choose a PP that gives every stage a block: 'inspect' lists them."
        )
    neox_limits.check(source, target)
    if state := missorted_state(target):
        remedy = "Choose --zero-stage 1, or" if state == _OPTIMIZER_STATE else "Choose"
        raise CheckpointError(
            f"With over {_SORTED_RANKS} model-parallel ranks, DeepSpeed sorts mp_rank_100 before mp_rank_11, and most "
            f"ranks would load another's {state}. {remedy} a TP x PP of at most {_SORTED_RANKS}."
        )


def are_uneven(groups_by_stage: Sequence[Sequence[Group]]) -> bool:
    """Whether the pipeline stages differ in their number of groups. ZeRO stage 1 reduces over all of them for each."""
    return len({len(groups) for groups in groups_by_stage}) > 1


def missorted_state(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """What ranks would get from each other's model files, besides their generator states."""
    if not _is_missorted(checkpoint) or not checkpoint.native.ranks:
        return None
    if checkpoint.native.modules.module:
        return "weights"
    if checkpoint.native.zero.form in UNPARTITIONED_FORMS:
        return _OPTIMIZER_STATE
    return None


def noting_missorted_generators(target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Tells the user if ranks will get each other's generator states."""
    if not _is_missorted(target):
        return target
    return target.noting(Note.of("generators-missorted", ranks=_SORTED_RANKS))


def _hangs(checkpoint: DeepSpeedCheckpoint) -> bool:
    return checkpoint.native.zero.form == Form.ZERO and are_uneven(checkpoint.groups)


def _is_missorted(checkpoint: DeepSpeedCheckpoint) -> bool:
    return checkpoint.topology.tp * checkpoint.topology.pp > _SORTED_RANKS
