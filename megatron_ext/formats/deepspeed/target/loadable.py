"""Layouts that we could write, and that DeepSpeed is known to hang on or to load wrongly."""

from __future__ import annotations

from collections.abc import Sequence

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.optimizer import Group
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form

SORTED_RANKS = 100  # DeepSpeed sorts the model files as text: mp_rank_100 comes before mp_rank_11


def are_uneven(groups: Sequence[Sequence[Group]]) -> bool:
    """ZeRO stage 1 reduces over all pipeline stages once for each group, so their numbers of groups must agree."""
    return len({len(stage) for stage in groups}) > 1


def _hangs(checkpoint: DeepSpeedCheckpoint) -> bool:
    return checkpoint.native.zero.form == Form.ZERO and are_uneven(checkpoint.groups)


def missorted_state(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """What ranks would get from each other's model files, besides their generator states."""
    if checkpoint.topology.tp * checkpoint.topology.pp <= SORTED_RANKS or not checkpoint.native.ranks:
        return None
    if checkpoint.native.modules.module:
        return "weights"
    if checkpoint.native.zero.form in (Form.FLAT, Form.SHAPED, Form.PLAIN):
        return "optimizer state"
    return None


def check(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> None:
    ran_so = _hangs(source) and source.topology.pp == target.topology.pp  # then its trainer has a way round it
    if _hangs(target) and not ran_so:
        raise CheckpointError(
            f"At PP={target.topology.pp} the stages would have {some(map(len, target.groups), 16)} optimizer groups. "
            "ZeRO stage 1 reduces over all stages once for each group, so the job hangs in its first step. "
            "Choose a PP that gives every stage a block: 'inspect' lists them."
        )
    if state := missorted_state(target):
        remedy = "Choose --zero-stage 1, or" if state == "optimizer state" else "Choose"
        raise CheckpointError(
            f"With over {SORTED_RANKS} model-parallel ranks, DeepSpeed sorts mp_rank_100 before mp_rank_11, and most "
            f"ranks would load another's {state}. {remedy} a TP x PP of at most {SORTED_RANKS}."
        )
