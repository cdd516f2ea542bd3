"""The targets at which DeepSpeed does not run AutoEP, or at which we cannot tell the layout."""

from __future__ import annotations

from math import gcd

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import WEIGHT, Kind
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

_OLDEST_WRITTEN = (0, 19, 3)  # the first release with AutoEP in every stage


def valid_degrees(checkpoint: DeepSpeedCheckpoint, dp: int) -> list[int]:
    """The EP degrees that divide DP and the experts of every layer."""
    stacks = [checkpoint.parameters.get(name) for name in checkpoint.native.modules.stacks]
    counts = [stack.whole(WEIGHT).shape[0] for stack in stacks if stack]  # an edit may be about to drop some
    common = gcd(dp, *counts)
    return [ep for ep in range(1, common + 1) if common % ep == 0]


def checked(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The target, unless an AutoEP job could not load it. Any other model passes."""
    stacks = target.native.modules.stacks
    if not stacks:
        return target
    if target.topology.tp > 1:
        raise CheckpointError("AutoEP folded with AutoTP is not written. Choose --tp 1.")
    _check_release(source, target)

    zero_stage = target.native.zero_stage
    frozen = [name for name in stacks if target.parameters[name].kind != Kind.TRAINABLE]
    if zero_stage == 3 and frozen:
        raise CheckpointError(f"AutoEP at stage 3 has no place for frozen experts: {some(frozen)}. Choose 0, 1 or 2.")
    if target.optimizer and zero_stage not in (source.native.zero_stage, 3):
        for group in target.groups[0]:
            _check_group(group, set(stacks), source.native.zero_stage)
    if zero_stage == 3 and source.native.zero_stage != 3 and _may_need_fp32_routers(target):
        return target.noting(Note.of("routers-may-need-fp32"))
    return target


def _may_need_fp32_routers(checkpoint: DeepSpeedCheckpoint) -> bool:
    """transformers keeps routers in fp32 in the families that correct their scores, and only stage 3 heeds that."""
    router = checkpoint.native.modules.stacked[0].router
    gate = checkpoint.parameters.get(f"{router}gate.weight")
    return f"{router}e_score_correction_bias" in checkpoint.parameters and gate is not None and gate.dtype() != FLOAT32


def _check_release(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> None:
    release = target.native.release
    ran_so = release == source.native.release and target.native.zero_stage != 3
    if not release.since(_OLDEST_WRITTEN) and not ran_so:
        raise CheckpointError(f"AutoEP is not written for DeepSpeed {release}. Pass --for-deepspeed 0.19.3 or later.")


def _check_group(group: Group, stacks: set[str], source_stage: int | None) -> None:
    """Stages 1 and 2 want the experts in groups that are marked 'moe'. Stage 3 forgets the order in any other."""
    is_marked = bool(group.settings and group.settings.get("moe"))
    if not is_marked and not stacks.isdisjoint(group.names):
        raise CheckpointError(
            "The optimizer has AutoEP's experts in groups that are not marked 'moe', so the groups that a job would "
            f"have at this stage cannot be told. Keep ZeRO stage {source_stage}."
        )
