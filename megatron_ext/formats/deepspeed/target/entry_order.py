"""Whether it matters that we had to assume whose a stage 0 optimizer's numbered entries are.

A target at stage 0 numbers its entries too. If the job lists them in another order than we assumed, each still reaches
its own parameter as long as whole layers and experts move, and the job lists those one after another. A job that sorts
its parameters by name does not: it has layer 10 before layer 2.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint


class _Entry(NamedTuple):
    """Whose one of an optimizer's entries is."""

    stage: int
    assumed: str
    if_sorted: str  # in a job that sorts each group by name


def checked(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The target, with the source's assumed order as a loss if entries could reach the wrong parameters."""
    assumed_order = source.optimizer and source.optimizer.assumed_order
    if not assumed_order:
        return target
    if target.native.zero_stage != source.native.zero_stage or target.topology.tp != source.topology.tp:
        return target.losing(assumed_order)

    source_entries = list(_entries(source))
    target_entries = list(_entries(target))
    if source_entries == target_entries:
        return target
    if all(_fits_if_sorted(source, entry) for entry in source_entries):
        owners = {entry.assumed: entry.if_sorted for entry in source_entries}
        if any(owners.get(entry.assumed) != entry.if_sorted for entry in target_entries):
            return target.losing(assumed_order)
    return target.noting(Note.of("entries-moved-in-model-order"))


def _entries(checkpoint: DeepSpeedCheckpoint) -> Iterator[_Entry]:
    """Those of every pipeline stage and EP rank, in their order."""
    experts = Experts(checkpoint.parameters)
    ep = checkpoint.topology.ep
    for stage, groups in enumerate(checkpoint.groups):
        for group in groups:
            for ep_rank in range(ep):
                names = experts.held(group.names, ep, ep_rank)
                by_local_name = {experts.local(name, ep, ep_rank): name for name in names}
                for name, local_name in zip(names, sorted(by_local_name)):
                    yield _Entry(stage, name, by_local_name[local_name])


def _fits_if_sorted(checkpoint: DeepSpeedCheckpoint, entry: _Entry) -> bool:
    tp = checkpoint.topology.tp
    assumed = checkpoint.parameters[entry.assumed].placement
    if_sorted = checkpoint.parameters[entry.if_sorted].placement
    return assumed.shard_shape(0, tp) == if_sorted.shard_shape(0, tp)
