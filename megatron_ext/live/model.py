"""The whole model of a running job, the same on every rank, and the way between it and each rank's parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.commands import reading
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box, Shape
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind
from megatron_ext.core.placement import Opaque, Placement, Replicated
from megatron_ext.formats.deepspeed.placing import NO_RULE, Placer
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO
from megatron_ext.live import megatron, rank_tensors
from megatron_ext.live.collectives import failing_together, from_all_ranks
from megatron_ext.live.engine import find_engine, tensor_parallel_place
from megatron_ext.live.local_tensor import LocalTensor
from megatron_ext.models import rules
from megatron_ext.models.custom import Custom
from megatron_ext.models.rules import MisfitError, Rule
from megatron_ext.options import PathLike
from megatron_ext.transforms import rename

Arguments = Any  # the trainer's Namespace, or a mapping
Names = str | Sequence[str] | None  # names, or patterns for whole names. None selects all


@dataclass
class ModelTensor:
    """What every rank knows of a parameter or buffer, whichever ranks hold it."""

    kind: Kind
    dtype: torch.dtype
    stage: int  # the first pipeline stage that holds it
    moments: list[str]
    marked_rule: Rule | None  # from Megatron's attributes on the parameter
    shard_shapes: dict[int, Shape] = field(default_factory=dict)  # by TP rank

    @property
    def best(self) -> str:
        """The most precise state that holds its value."""
        return MASTER if self.kind == Kind.TRAINABLE else WEIGHT

    @property
    def whole_dtype(self) -> torch.dtype:
        """The dtype in which it is gathered."""
        if self.dtype.is_floating_point and self.dtype != torch.float64:
            return torch.float32
        return self.dtype


class _RankReport(NamedTuple):
    """What a rank tells the others of its tensors."""

    stage: int
    tp_rank: int
    tensors: dict[str, ModelTensor]  # each with only this TP rank's shape
    aliases: dict[str, str]


class _Overlap(NamedTuple):
    """The indices at which the same values lie in an unsharded tensor and in one rank's shard."""

    in_whole: tuple[slice, ...]
    in_shard: tuple[slice, ...]


def _overlaps(placement: Placement, tp_rank: int, tp: int) -> Iterator[_Overlap]:
    whole_box = Box.whole(placement.shard_shape(0, 1))
    shard_box = Box.whole(placement.shard_shape(tp_rank, tp))
    for shard_block in placement.blocks(tp_rank, tp):
        for whole_block in placement.blocks(0, 1):
            if whole_block.part != shard_block.part:
                continue
            if common := whole_block.box.intersect(shard_block.box):
                in_whole = common.moved(whole_block.box.start, whole_block.origin).within(whole_box)
                in_shard = common.moved(shard_block.box.start, shard_block.origin).within(shard_box)
                yield _Overlap(in_whole, in_shard)


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a tensor's bytes. Sums with zeros then keep every bit, and every backend has the type."""
    return tensor.reshape(-1).view(torch.uint8)


class LiveModel:
    """A running job's model, across all its ranks. Making one is a collective call, as is `gather`."""

    def __init__(
        self,
        holder: Any,
        args: Arguments = None,
        rules_file: PathLike | None = None,
        rules_serve_a_checkpoint: bool = False,
    ) -> None:
        self.engine = find_engine(holder)
        self.tp_rank, self.tp = tensor_parallel_place(self.engine)
        self.stage = getattr(self.engine, "stage_id", 0)
        with failing_together():
            self.local, local_aliases = rank_tensors.of_engine(self.engine)
            custom = reading.hints({"rules": rules_file}).custom

        self.entries: dict[str, ModelTensor] = {}
        self.aliases: dict[str, str] = {}
        self._merge_reports(from_all_ranks(self._report(local_aliases)))
        if not rules_serve_a_checkpoint:  # else reading it checks them, against its names too
            custom.check_applies(self.entries)

        trainer_arguments = megatron.trainer_arguments(args) | custom.args
        self.megatron_model = megatron.detected_model(list(self.entries), trainer_arguments)
        self._placer = self._make_placer(custom)
        self._has_marked_rules = any(entry.marked_rule for entry in self.entries.values())

    def _report(self, local_aliases: dict[str, str]) -> _RankReport:
        """Of the data-parallel ranks that hold a tensor, only the first reports it."""
        tensors = {}
        for name, local in self.local.items():
            if local.on_first_dp_rank:
                rule = megatron.marked_rule(local.tensor)
                shapes = {self.tp_rank: local.shape}
                tensors[name] = ModelTensor(local.kind, local.tensor.dtype, self.stage, local.moments, rule, shapes)
        return _RankReport(self.stage, self.tp_rank, tensors, local_aliases if tensors else {})

    def _merge_reports(self, reports: list[_RankReport]) -> None:
        for report in sorted(reports, key=lambda report: (report.stage, report.tp_rank)):
            self.aliases.update(report.aliases)
            for name, reported in report.tensors.items():
                entry = self.entries.setdefault(name, reported)
                entry.shard_shapes.setdefault(report.tp_rank, reported.shard_shapes[report.tp_rank])
        if any(len(entry.shard_shapes) != self.tp for entry in self.entries.values()):
            raise CheckpointError("The TP ranks hold different tensors. MoE under TP needs expert tensor parallelism.")

    def _make_placer(self, custom: Custom) -> Placer:
        """It is shown the model file that the job would save, so that it finds the same rules as in a checkpoint."""
        model_file = {
            UNIVERSAL_INFO: getattr(self.engine.module, UNIVERSAL_INFO, None),
            "ds_config": self.engine.config,
            "buffer_names": [name for name, entry in self.entries.items() if entry.kind == Kind.BUFFER],
        }
        ranks = Ranks({(0, 0): [model_file]}, Topology(self.tp), Release.recorded(None), {}, stage3=False, notes=[])
        shapes = {}
        for name, entry in self.entries.items():
            shapes[name] = [entry.shard_shapes[tp_rank] for tp_rank in range(self.tp)]
        return Placer(ranks, self.megatron_model, custom, shapes)

    def has(self, name: str) -> bool:
        """Whether a tensor goes by this name, as its first or as a further one."""
        return name in self.entries or name in self.aliases

    def select(self, names: Names) -> list[str]:
        """The tensors that the user asked for: each once, under its first name."""
        if names is None:
            return list(self.entries)
        selected = rename.selected(names, [*self.entries, *self.aliases])
        return list(dict.fromkeys(self.aliases.get(name, name) for name in selected))

    def known_placement(self, name: str) -> Placement:
        """How the job splits a tensor over its TP ranks. Opaque if nothing tells."""
        placement = self._placer.place(name)
        if isinstance(placement, Opaque) and placement.reason == NO_RULE and self._has_marked_rules:
            rule = self.entries[name].marked_rule or rules.REPLICATED
            with suppress(MisfitError):
                return rule.place(placement.shapes)
        return placement

    def placement(self, name: str) -> Placement:
        """How the job splits a tensor over its TP ranks. Refuses one that cannot be made whole."""
        placement = self.known_placement(name)
        if reason := placement.obstacle(1):
            reason = reason.replace("give --arg ", "it needs ")
            raise CheckpointError(f"{name} cannot be made whole: {reason}. Pass the trainer's args=, or rules=.")
        return placement

    def whole_shape(self, name: str) -> Shape:
        """The shape of the unsharded tensor."""
        return self.placement(name).shard_shape(0, 1)

    def is_summed(self, name: str, state: str) -> bool:
        """Whether the TP ranks' values of this state add up to the model's."""
        placement = self.placement(name)
        return isinstance(placement, Replicated) and placement.summed and state in (WEIGHT, MASTER) and self.tp > 1

    def gather(self, name: str, state: str | None = None, replica: int = 0) -> torch.Tensor:
        """The unsharded tensor, in float32 if it is floating-point. Of TP replicas, the one of rank `replica`.

        Each rank puts its part among zeros, and all are added up.
        """
        entry = self.entries[name]
        if state is None:
            state = entry.best
        whole = torch.zeros(self.whole_shape(name), dtype=entry.whole_dtype, device=self.engine.device)
        supplied_numel = 0
        if self._supplies(name, state, replica):
            local = self.local[name]
            self._put_part(local, state, self.placement(name), whole)
            supplied_numel = local.range_of(state).numel

        summed = self.is_summed(name, state)
        expected_numel = whole.numel() * self.tp if summed else whole.numel()
        total_numel = torch.tensor([supplied_numel], device=whole.device)
        dist.all_reduce(total_numel)
        if total_numel.item() != expected_numel:
            raise CheckpointError(f"The ranks' parts of {name} do not cover it once. MiCS is not supported here.")
        if whole.numel():
            dist.all_reduce(whole if summed else byte_view(whole))
        return whole

    def _supplies(self, name: str, state: str, replica: int) -> bool:
        """Of the ranks that hold the same values, only one does."""
        local = self.local.get(name)
        if local is None or self.stage != self.entries[name].stage:
            return False
        if not local.on_first_dp_rank and not local.is_partitioned(state):
            return False
        if isinstance(self.placement(name), Replicated) and not self.is_summed(name, state):
            return self.tp_rank == replica
        return True

    def _put_part(self, local: LocalTensor, state: str, placement: Placement, whole: torch.Tensor) -> None:
        shard = torch.zeros(local.shape, dtype=whole.dtype, device=whole.device)
        part = local.part(state)
        if part is not None:
            start, stop = local.range_of(state)
            shard.view(-1)[start:stop] = part.reshape(-1)
        for overlap in _overlaps(placement, self.tp_rank, self.tp):
            whole[overlap.in_whole] = shard[overlap.in_shard]

    def part_of(self, name: str, state: str, whole: torch.Tensor) -> torch.Tensor:
        """What this rank keeps of an unsharded tensor, as a copy on the CPU."""
        local = self.local[name]
        shard = torch.empty(local.shape, dtype=whole.dtype, device=whole.device)
        for overlap in _overlaps(self.placement(name), self.tp_rank, self.tp):
            shard[overlap.in_shard] = whole[overlap.in_whole]
        start, stop = local.range_of(state)
        part = shard.view(-1)[start:stop]
        if self.is_summed(name, state):
            part = part / self.tp
        dtype = local.tensor.dtype if state == WEIGHT else part.dtype
        return part.to("cpu", dtype, copy=True)
