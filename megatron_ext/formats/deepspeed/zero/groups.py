"""The optimizer's groups in their own order, which the buffers may have shuffled or cut into sub-groups."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from megatron_ext.core.errors import DamagedError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import MASTER, Parameter
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.layout import Form, ZeroLayout
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.weights import Shapes
from megatron_ext.formats.deepspeed.zero import config
from megatron_ext.formats.deepspeed.zero.entry_names import LIST_THEM, Attached
from megatron_ext.formats.deepspeed.zero.order import unshuffled
from megatron_ext.formats.deepspeed.zero.read import Saved
from megatron_ext.trainers.megatron.model import Model


def _with_all_experts(names: Sequence[str], position: Mapping[str, int]) -> tuple[str, ...]:
    """The first EP rank's names, with the same tensors of every other rank's experts."""
    if not any(map(is_expert, names)):
        return tuple(names)
    experts, own = Experts(position), set(names)
    ep = max(experts.counts[layer] // count for layer, count in Experts(names).counts.items())
    others = {experts.overall(name, ep, rank) for name in names for rank in range(ep)}
    return tuple(name for name in position if name in own or name in others)


def from_buffers(
    stages: Sequence[tuple[Saved, Attached]], layout: ZeroLayout, ranks: Ranks, position: Mapping[str, int]
) -> tuple[list[list[Group]], ZeroLayout]:
    orders = [(buffer, names) for _, attached in stages for buffer, names in attached.orders]
    zero = config.zero_section(ranks)
    shuffled = layout.form == Form.ZERO and config.round_robin(
        ranks, [(names, len(buffer.views[MASTER])) for buffer, names in orders], position
    )
    result: list[list[Group]] = []
    for saved, attached in stages:
        result.append([])
        for index, settings in enumerate(saved.settings):
            own = [(buffer, names) for buffer, names in attached.orders if buffer.group == index]
            names = [n for b, held in own for n in (unshuffled(held, len(b.views[MASTER])) if shuffled else held)]
            if any(map(is_expert, names)):
                if names != sorted(names, key=position.__getitem__):
                    saved.obstacle = (
                        saved.obstacle or "The optimizer has the experts in another order than the model has."
                    )
                names = [name for name in position if attached.group_of.get(name) == index]
            result[-1].append(Group(settings, tuple(names)))
    closed = [
        a.views[MASTER][0].numel
        for (a, _), (b, _) in itertools.pairwise(orders)
        if a.group == b.group and a.views.get(MASTER)
    ]
    return result, replace(
        layout,
        round_robin=(shuffled and ranks.release.since((0, 4, 4))) or zero.get("round_robin_gradients") is True,
        aligned=zero.get("parameter_alignment") is True or any(any(buffer.gaps) for buffer, _ in orders),
        sub_group_size=config.sub_group_size(ranks, closed if layout.form == Form.ZERO3 else []),
    )


def with_dtypes_merged(
    stages: list[list[Group]],
    layout: ZeroLayout,
    parameters: Mapping[str, Parameter],
    stated: Sequence[Sequence[str]],
) -> tuple[list[list[Group]], ZeroLayout]:
    """Stage 3 lists a group's parameters dtype by dtype. The other stages need the order that the optimizer was given.

    That is the user's, or else the model's if every dtype's parameters follow it.
    """
    order = dict.fromkeys([*(name for group in stated for name in group), *parameters])
    position = {name: index for index, name in enumerate(order)}
    merged = []
    for group in stages[0]:
        runs = [list(run) for _, run in itertools.groupby(group.names, key=lambda name: parameters[name].dtype())]
        if len(runs) < 2 or len(runs) > len({parameters[name].dtype() for name in group.names}):
            merged.append(group)
        elif all(run == sorted(run, key=position.__getitem__) for run in runs):
            merged.append(replace(group, names=tuple(sorted(group.names, key=position.__getitem__))))
        else:
            merged.append(group)
            what = (
                f"Stage 3 saved the group of {group.names[0]} dtype by dtype, and not in the model's order, so the "
                "order that other stages need is unknown. Parameters could get each other's masters and moments."
            )
            layout = replace(layout, merged_order=Loss(LossName.UNKNOWN_LAYOUT, what, LIST_THEM))
    return [merged, *stages[1:]], layout


def check_layer_order(stages: list[list[Group]], model: Model, tag_folder: Path) -> None:
    """A known trainer hands its layers to the optimizer in order. An order found by value may instead fit a swap."""
    for group in (group for stage in stages for group in stage):
        canonical = [(name, model.naming.canonical(name) or "") for name in group.names]
        layers = [(int(neutral.split(".")[1]), name) for name, neutral in canonical if neutral.startswith("layers.")]
        for (layer, name), (next_layer, next_name) in itertools.pairwise(layers):
            if next_layer < layer:
                raise DamagedError(
                    f"In {tag_folder}, the optimizer has the masters of {name} before those of {next_name}, and this "
                    f"trainer never does: layer files are swapped. Restore them. If your trainer does: {LIST_THEM}"
                )


def from_shapes(stages: Sequence[list[Shapes]], ranks: Ranks, position: Mapping[str, int]) -> list[list[Group]]:
    """From param_shapes alone, without settings. Empty if there is none."""
    if not stages or not all(stages):
        return []
    dp = ranks.topology.dp
    shuffled = not ranks.stage3 and config.round_robin(
        ranks, [(list(s), dp) for lists in stages for s in lists], position
    )
    return [
        [Group(None, _with_all_experts(unshuffled(list(s), dp) if shuffled else list(s), position)) for s in lists]
        for lists in stages
    ]
