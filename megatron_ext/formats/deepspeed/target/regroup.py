"""The optimizer's groups after parameters have moved between stages or EP ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

Scheme = Callable[[Sequence[str]], list[Group]]
_EXPERT_GROUP_NUMEL = 178_956_971  # DeepSpeed starts another group of experts past this size


def _schemes(checkpoint: DeepSpeedCheckpoint) -> list[Scheme]:
    """Groups by their settings; matrices and vectors; and BLOOM's, which cuts the matrices in two by count.

    `halve` holds the kinds that are counted. BLOOM's own trainer counts frozen matrices too, and DeepSpeed takes
    them out of the groups afterwards; a changed one may leave them out first.
    """
    group_of = {name: group for stage in reversed(checkpoint.groups) for group in stage for name in group.names}
    distinct: list[object] = []
    for stage in sorted(checkpoint.groups, key=len, reverse=True):
        distinct += [group.settings for group in stage if group.settings not in distinct]

    def grouped(names: Sequence[str], key: Callable[[str], int], halve: tuple[Kind, ...] = ()) -> list[Group]:
        names = [name for name in names if name in group_of or checkpoint.parameters[name].kind in halve]
        lists = [[name for name in names if key(name) == k] for k in sorted(set(map(key, names)))]
        if halve and lists and key(lists[0][0]) == 0:
            lists[:1] = lists[0][: len(lists[0]) // 2], lists[0][len(lists[0]) // 2 :]
        trained = (tuple(name for name in held if name in group_of) for held in lists)
        return [Group(group_of[held[0]].settings, held) for held in trained if held]

    def is_vector(name: str) -> int:
        return checkpoint.parameters[name].ndim < 2

    return [
        lambda names: grouped(names, lambda name: distinct.index(group_of[name].settings)),
        lambda names: grouped(names, is_vector),
        lambda names: grouped(names, is_vector, halve=(Kind.TRAINABLE, Kind.FROZEN, Kind.UNTRAINED)),
        lambda names: grouped(names, is_vector, halve=(Kind.TRAINABLE,)),
    ]


def scheme(checkpoint: DeepSpeedCheckpoint) -> Scheme | None:
    """The way of grouping that gives exactly the source's groups on each of its stages."""
    if len(checkpoint.native.stages) != len(checkpoint.groups):
        return None
    wanted = [[group for group in stage if group.names] for stage in checkpoint.groups]
    return next((s for s in _schemes(checkpoint) if list(map(s, checkpoint.native.stages)) == wanted), None)


def for_stages(checkpoint: DeepSpeedCheckpoint, stages: list[list[str]]) -> list[list[Group]]:
    if not checkpoint.groups or stages == checkpoint.native.stages:
        return checkpoint.groups
    found = scheme(checkpoint)
    if found is None:
        raise CheckpointError(
            "Cannot change the pipeline: the optimizer's groups follow no known scheme, so those of the new stages "
            f"cannot be told. Keep PP={checkpoint.topology.pp}, or use to-universal."
        )
    return list(map(found, stages))


def _expert_groups(checkpoint: DeepSpeedCheckpoint, groups: list[Group], tp: int, ep: int, limit: float) -> list[Group]:
    experts, result = Experts(checkpoint.parameters), []
    merged: list[Group] = []
    for group in groups:
        kinds = {checkpoint.parameters[name].ndim > 1 for g in (*merged[-1:], group) for name in g.names}
        if (group.settings or {}).get("moe") and merged and merged[-1].settings == group.settings and len(kinds) == 1:
            merged[-1] = replace(group, names=merged[-1].names + group.names)
        else:
            merged.append(group)
    for group in merged:
        if not (group.settings or {}).get("moe") or not all(map(is_expert, group.names)):
            result.append(group)
            continue
        own = set(group.names)
        names = [name for name in checkpoint.parameters if name in own]
        chunk_of: dict[str, int] = {}
        chunk = size = 0
        for name in experts.held(names, ep, 0):
            numel = prod(checkpoint.parameters[name].placement.shard_shape(0, tp))
            chunk, size = (chunk + 1, numel) if size and size + numel > limit else (chunk, size + numel)
            chunk_of |= {experts.overall(name, ep, rank): chunk for rank in range(ep)}
        result += [replace(group, names=tuple(n for n in names if chunk_of[n] == c)) for c in range(chunk + 1)]
    return result


def for_experts(checkpoint: DeepSpeedCheckpoint, tp: int, ep: int) -> DeepSpeedCheckpoint:
    old = checkpoint.topology
    if not checkpoint.native.modules.experts or not checkpoint.groups or (tp, ep) == (old.tp, old.ep):
        return checkpoint
    groups = checkpoint.groups[0]
    limits = (_EXPERT_GROUP_NUMEL, float("inf"))
    limit = next((n for n in limits if _expert_groups(checkpoint, groups, old.tp, old.ep, n) == groups), None)
    if limit is None or min(Experts(checkpoint.parameters).counts.values()) < max(ep, old.ep):
        raise CheckpointError(
            f"Cannot tell how the trainer groups these experts at another degree. Keep TP={old.tp} and EP={old.ep}."
        )
    result = []
    for group in _expert_groups(checkpoint, groups, tp, ep, limit):
        if group.settings and group.settings.get("name") == f"ep_size_{old.ep}":
            group = replace(group, settings={**group.settings, "name": f"ep_size_{ep}"})
        result.append(group)
    return replace(checkpoint, groups=[result])
