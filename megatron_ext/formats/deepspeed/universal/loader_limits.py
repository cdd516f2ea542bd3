"""What DeepSpeed's universal loader cannot load, and what it would load wrongly without a word."""

from __future__ import annotations

from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.universal import for_loader, optimizer_groups, stage3
from megatron_ext.formats.deepspeed.universal.for_loader import Degrees
from megatron_ext.models.derived import is_derived
from megatron_ext.transforms import tensor_parallel


def refuse_unwritable(checkpoint: DeepSpeedCheckpoint) -> None:
    """Refuses what the format has no place for."""
    if not checkpoint.native.ranks:
        raise CheckpointError("A universal checkpoint needs the mp_rank_* files, and there are none. Use reshape.")
    if checkpoint.native.modules.stacked:
        raise CheckpointError("AutoEP is not written as a universal checkpoint. Use reshape, which takes any EP.")
    if scalars := _scalars_besides_step(checkpoint):
        raise CheckpointError(f"The universal format has no place for the optimizer's {some(scalars)}. Use reshape.")
    if objects := _layer_objects_with_tensors(checkpoint):
        raise CheckpointError(f"The universal format has no place for {some(objects)}. Use reshape.")


def _scalars_besides_step(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    keys = set()
    for parameter in checkpoint.parameters.values():
        for key, scalar in parameter.scalars.items():
            if key != "step" and scalar.value is not None:
                keys.add(key)
    return sorted(keys)


def _layer_objects_with_tensors(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    names = []
    for layer in checkpoint.native.modules.layers.values():
        for name, holds_tensors in layer.objects.items():
            if holds_tensors:
                names.append(name)
    return names


def refuse_mixed_steps(checkpoint: DeepSpeedCheckpoint) -> None:
    """Refuses a group whose parameters have taken different numbers of steps, which the loader asserts against."""
    counts = optimizer_groups.step_counts(checkpoint)
    for group in optimizer_groups.all_groups(checkpoint):
        name_by_count = {int(counts[name].value): name for name in group.names if name in counts}
        if len(name_by_count) > 1:
            examples = [f"{count} for {name}" for count, name in name_by_count.items()]
            raise CheckpointError(
                "DeepSpeed's universal loader needs one step count for each optimizer group, and one group has "
                f"{some(examples, 3)}. Use reshape at stage 0, or start the count afresh with 'edit --reset-step'."
            )


def losses(checkpoint: DeepSpeedCheckpoint, positions: list[list[Group]], degrees: Degrees) -> list[Loss]:
    """What a job under stage 1 or 2 would not get back. `positions` are the groups that share each position."""
    lost = []
    if skipped := _skipped_weights(checkpoint):
        lost.append(Loss(LossName.FROZEN_WEIGHTS, Note.of("universal-loader-skips-weights", names=skipped)))
    if settings := _settings_that_differ_by_stage(positions):
        lost.append(Loss(LossName.OPTIMIZER_STATE, Note.of("universal-stage-groups-differ", settings=settings)))
    if without_rule := _may_be_cut_wrongly(checkpoint, degrees):
        lost.append(Loss(LossName.UNKNOWN_LAYOUT, Note.of("universal-cut-without-rule", names=without_rule)))
    return lost


def _skipped_weights(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    """The loader restores what the optimizer holds, and the buffers that the model file lists by their full names."""
    modules = checkpoint.native.modules
    in_model_file = modules.module.tree if modules.module else {}
    skipped = []
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind == Kind.TRAINABLE or parameter.numel == 0:
            continue
        if parameter.kind != Kind.FROZEN and is_derived(name):
            continue
        if parameter.kind == Kind.BUFFER and name in in_model_file and not name.endswith("_extra_state"):
            continue
        skipped.append(name)
    skipped.extend(modules.objects)
    return skipped


def _settings_that_differ_by_stage(positions: list[list[Group]]) -> list[str]:
    keys: set[str] = set()
    for groups in positions:
        keys.update(optimizer_groups.unrestored_settings(groups))
    return sorted(keys)


def _may_be_cut_wrongly(checkpoint: DeepSpeedCheckpoint, degrees: Degrees) -> list[str]:
    """The trained tensors without a rule, in a model that a job can split without AutoTP."""
    if degrees.tp is not None or for_loader.is_autotp(checkpoint):
        return []
    without_rule = tensor_parallel.without_rule(checkpoint)
    has_rules = len(without_rule) < len(checkpoint.parameters)
    if not has_rules and not for_loader.has_megatron_arguments(checkpoint):
        return []
    return [name for name in without_rule if checkpoint.parameters[name].kind == Kind.TRAINABLE]


class Stage3Decision(NamedTuple):
    """Whether a job under ZeRO stage 3 will be able to load the folder."""

    checkpoint: DeepSpeedCheckpoint  # with a note of why not, or with what such a job loses
    loadable: bool


def for_stage_3(checkpoint: DeepSpeedCheckpoint, accepted: frozenset[LossName]) -> Stage3Decision:
    """Decides whether stage 3 gets its own model file, without which its loader stops."""
    modules = checkpoint.native.modules
    if not modules.module or modules.experts:
        return Stage3Decision(checkpoint, loadable=False)
    if checkpoint.topology.tp > 1 and not for_loader.is_autotp(checkpoint):
        return Stage3Decision(checkpoint.noting(Note.of("universal-stage-3-cannot-cut")), loadable=False)
    if not stage3.can_load_moments(checkpoint):
        return Stage3Decision(checkpoint.noting(Note.of("universal-stage-3-only-adam")), loadable=False)
    flaws = stage3.silent_flaws(checkpoint)
    if flaws is None:
        return Stage3Decision(checkpoint, loadable=True)
    if LossName.OPTIMIZER_STATE in accepted:
        return Stage3Decision(checkpoint.losing(Loss(LossName.OPTIMIZER_STATE, flaws)), loadable=True)
    return Stage3Decision(checkpoint.noting(flaws), loadable=False)
