"""The optimizer's groups in their own order, which the buffers may have shuffled or cut into sub-groups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from megatron_ext.core.errors import DamagedError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import MASTER, Parameter
from megatron_ext.formats.deepspeed.experts import Experts, is_expert, is_numbered_expert
from megatron_ext.formats.deepspeed.layout import Form, ZeroLayout
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.shards import Shapes
from megatron_ext.formats.deepspeed.zero import config
from megatron_ext.formats.deepspeed.zero.config import BufferOrder
from megatron_ext.formats.deepspeed.zero.matching.clues import Match, NamedBuffer
from megatron_ext.formats.deepspeed.zero.order import unshuffled
from megatron_ext.formats.deepspeed.zero.saved_optimizer import SavedOptimizer
from megatron_ext.trainers.megatron.model import Model
from megatron_ext.wording.reading_notes import LIST_THE_GROUPS

GroupsByStage = list[list[Group]]  # by pipeline stage. In this file's names, `stage` never means the ZeRO stage


class StageOptimizer(NamedTuple):
    """The optimizer of a pipeline stage's first TP rank, and the names of its buffers."""

    saved: SavedOptimizer
    match: Match


def positions(names: Iterable[str]) -> dict[str, int]:
    """Each name's place in an order. Its first appearance counts."""
    return {name: index for index, name in enumerate(dict.fromkeys(names))}


def from_buffers(
    stages: Sequence[StageOptimizer], layout: ZeroLayout, ranks: Ranks, position: Mapping[str, int]
) -> tuple[GroupsByStage, ZeroLayout]:
    """The groups of a saved optimizer, and `layout` with what its buffers show of the ZeRO settings.

    `position` has each name's place in the model, in that order. An optimizer whose experts are out of that order is
    marked as having no usable moments.
    """
    buffers = [named for stage in stages for named in stage.match.buffers]
    is_shuffled = False
    if layout.form == Form.ZERO:
        orders = [BufferOrder(names, buffer.piece_count) for buffer, names in buffers]
        is_shuffled = config.round_robin(ranks, orders, position)
    groups = [_groups_of(stage, is_shuffled, position) for stage in stages]

    zero = config.zero_section(ranks)
    chose_to_shuffle = is_shuffled and ranks.release.since(config.OPTIONAL_ROUND_ROBIN)
    has_gaps = any(any(buffer.gaps) for buffer, _ in buffers)
    closed_sizes = _closed_sub_group_sizes(buffers) if layout.form == Form.ZERO3 else []
    layout = replace(
        layout,
        round_robin=chose_to_shuffle or zero.get("round_robin_gradients") is True,
        aligned=has_gaps or zero.get("parameter_alignment") is True,
        sub_group_size=config.sub_group_size(ranks, closed_sizes),
    )
    return groups, layout


def _groups_of(stage: StageOptimizer, is_shuffled: bool, position: Mapping[str, int]) -> list[Group]:
    groups = []
    for index, settings in enumerate(stage.saved.settings):
        names = _names_in_group(stage.match, index, is_shuffled)
        if any(is_numbered_expert(name) for name in names):
            if not _is_sorted(names, position):
                stage.saved.give_up_moments(Note.of("experts-out-of-order"))
            names = [name for name in position if stage.match.group_of.get(name) == index]  # those of all EP ranks
        groups.append(Group(settings, tuple(names)))
    return groups


def _names_in_group(match: Match, group: int, is_shuffled: bool) -> list[str]:
    group_names = []
    for buffer, names in match.buffers:
        if buffer.group != group:
            continue
        if is_shuffled:
            group_names += unshuffled(names, buffer.piece_count)
        else:
            group_names += names
    return group_names


def _is_sorted(names: list[str], position: Mapping[str, int]) -> bool:
    return names == sorted(names, key=lambda name: position[name])


def _closed_sub_group_sizes(sub_groups: Sequence[NamedBuffer]) -> list[int]:
    """The elements on one rank of each sub-group that is not the last of its group."""
    sizes = []
    for (buffer, _), (following, _) in pairwise(sub_groups):
        if buffer.group == following.group:
            sizes.append(buffer.views[MASTER][0].numel)
    return sizes


def with_original_order(
    stages: GroupsByStage,
    layout: ZeroLayout,
    parameters: Mapping[str, Parameter],
    stated_groups: Sequence[Sequence[str]],
) -> tuple[GroupsByStage, ZeroLayout]:
    """The groups of a ZeRO-3 save in the order that the optimizer was given, which ZeRO 0 to 2 need.

    ZeRO-3 lists a group's parameters dtype by dtype. The order given is the user's, or else the model's if every
    dtype's parameters follow it. If they do not, the layout records that it is unknown.
    """
    stated_names = [name for group in stated_groups for name in group]
    position = positions([*stated_names, *parameters])
    merged = []
    for group in stages[0]:
        runs = _runs_of_one_dtype(group, parameters)
        dtypes = {parameters[name].dtype() for name in group.names}
        was_cut_by_dtype = len(dtypes) > 1 and len(runs) == len(dtypes)
        if not was_cut_by_dtype:
            merged.append(group)
        elif all(_is_sorted(run, position) for run in runs):
            names = sorted(group.names, key=lambda name: position[name])
            merged.append(replace(group, names=tuple(names)))
        else:
            merged.append(group)
            loss = Loss(LossName.UNKNOWN_LAYOUT, Note.of("group-saved-by-dtype", name=group.names[0]))
            layout = replace(layout, order_unknown=loss)
    return [merged, *stages[1:]], layout


def _runs_of_one_dtype(group: Group, parameters: Mapping[str, Parameter]) -> list[list[str]]:
    runs = groupby(group.names, key=lambda name: parameters[name].dtype())
    return [list(names) for _, names in runs]


def check_layer_order(stages: GroupsByStage, model: Model, tag_folder: Path) -> None:
    """Refuses groups whose layers are out of order.

    A known trainer hands its layers to the optimizer in order. Old saves name no buffer, so we find the order by
    matching masters to weights. If two layer files were swapped, that match succeeds, with those layers out of order.
    """
    for stage in stages:
        for group in stage:
            for (layer, name), (next_layer, next_name) in pairwise(_with_layer_numbers(group, model)):
                if next_layer < layer:
                    raise DamagedError(
                        f"In {tag_folder}, the optimizer has the masters of {name} before those of {next_name}, "
                        "and this trainer never does: layer files are swapped. Restore them. "
                        f"If your trainer does: {LIST_THE_GROUPS}"
                    )


def _with_layer_numbers(group: Group, model: Model) -> list[tuple[int, str]]:
    """The group's names that belong to a transformer layer, each after that layer's number."""
    numbered = []
    for name in group.names:
        canonical = model.naming.canonical(name)
        if canonical and canonical.startswith("layers."):
            numbered.append((int(canonical.split(".")[1]), name))
    return numbered


def from_shapes(stages: Sequence[list[Shapes]], ranks: Ranks, position: Mapping[str, int]) -> GroupsByStage:
    """The groups that each pipeline stage's param_shapes shows, without settings. Empty if a stage has none."""
    if not stages or not all(stages):
        return []
    dp = ranks.topology.dp
    is_shuffled = False
    if not ranks.stage3:
        orders = [BufferOrder(list(shapes), dp) for stage in stages for shapes in stage]
        is_shuffled = config.round_robin(ranks, orders, position)

    groups_by_stage = []
    for stage in stages:
        groups = []
        for shapes in stage:
            names = list(shapes)
            if is_shuffled:
                names = unshuffled(names, dp)
            groups.append(Group(settings=None, names=_with_all_experts(names, position)))
        groups_by_stage.append(groups)
    return groups_by_stage


def _with_all_experts(names: Sequence[str], position: Mapping[str, int]) -> tuple[str, ...]:
    """The first EP rank's names, with the same tensors of every other rank's experts."""
    if not any(is_expert(name) for name in names):
        return tuple(names)
    all_experts = Experts(position)
    local_counts = Experts(names).counts
    ep = max(all_experts.counts[layer] // count for layer, count in local_counts.items())
    members = set(names)
    for ep_rank in range(ep):
        members.update(all_experts.overall(name, ep, ep_rank) for name in names)
    return tuple(name for name in position if name in members)
