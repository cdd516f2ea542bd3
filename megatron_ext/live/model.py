"""The whole model of a running job, the same on every rank, and the way between it and each rank's parts."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.commands import reading
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box, Shape
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind
from megatron_ext.core.placement import Opaque, Placement, Replicated
from megatron_ext.formats.deepspeed.assemble import NO_RULE, Placer
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO
from megatron_ext.formats.deepspeed.universal import universal_info
from megatron_ext.live import engine as live_engine
from megatron_ext.live.collectives import agreed, from_all
from megatron_ext.models import given_settings, rules
from megatron_ext.models.rules import MisfitError, Rule
from megatron_ext.options import PathLike
from megatron_ext.trainers.megatron import detect, naming
from megatron_ext.trainers.megatron.model import Model
from megatron_ext.transforms import rename

Arguments = Any  # the trainer's Namespace, or a mapping


@dataclass
class Entry:
    kind: Kind
    dtype: torch.dtype
    stage: int  # the first pipeline stage that holds it
    moments: list[str]
    rule: Rule | None  # from Megatron's attributes on the parameter
    shapes: dict[int, Shape] = field(default_factory=dict)  # by TP rank

    @property
    def best(self) -> str:
        return MASTER if self.kind == Kind.TRAINABLE else WEIGHT

    @property
    def whole_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype.is_floating_point and self.dtype != torch.float64 else self.dtype


def _marked(parameter: Any) -> Rule | None:
    dim = getattr(parameter, "partition_dim", -1)
    if (
        not (getattr(parameter, "tensor_model_parallel", False) or getattr(parameter, "model_parallel", False))
        or dim < 0
    ):
        return None
    stride = getattr(parameter, "partition_stride", 1)
    return universal_info.fused([stride] * (dim + 1), dim) if stride > 1 else replace(rules.COLUMN, dim=dim)


def _trainer_arguments(given: Arguments) -> dict[str, Any]:
    if given is None:
        given = getattr(sys.modules.get("megatron.global_vars"), "_GLOBAL_ARGS", None)
    if given is None or isinstance(given, Mapping):
        return given_settings.with_texts_parsed(given or {})
    return {**vars(given), "checkpoint_version": 3.0}


def _family(names: list[str], args: dict[str, Any]) -> Model | None:
    layers: dict[int, list[str]] = {}
    tied = [name.removeprefix(naming.TIED) for name in names if name.startswith(naming.TIED)]
    for found in filter(None, (re.fullmatch(r"(\d+)\.(.+)", name) for name in names)):
        layers.setdefault(int(found[1]), []).append(found[2])
    options = (detect.from_layers({**layers, **({at: tied} if tied else {})}, args) for at in (0, 1))
    return next(filter(None, options), None) or detect.from_names(names, args)


def moves(placement: Placement, rank: int, tp: int) -> Iterator[tuple[Any, Any]]:
    """Pairs of indices: into the unsharded tensor, and into this rank's shard."""
    whole, shard = (Box.whole(placement.shard_shape(*place)) for place in ((0, 1), (rank, tp)))
    for block in placement.blocks(rank, tp):
        for outer in placement.blocks(0, 1):
            if outer.part == block.part and (box := outer.box.intersect(block.box)):
                yield (
                    box.moved(outer.box.start, outer.origin).within(whole),
                    box.moved(block.box.start, block.origin).within(shard),
                )


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes. Sums with zeros then keep every bit, and every backend has the type."""
    return tensor.reshape(-1).view(torch.uint8)


class LiveModel:
    """Making one is a collective call, as are `gather` and `commit`."""

    def __init__(
        self,
        holder: Any,
        args: Arguments = None,
        rules_file: PathLike | None = None,
        rules_serve_a_checkpoint: bool = False,
    ) -> None:
        self.engine = engine = live_engine.find_engine(holder)
        self.tp_rank, self.tp = live_engine.tensor_parallel(engine)
        self.stage = getattr(engine, "stage_id", 0)
        with agreed():
            self.local, own_aliases = live_engine.local_tensors(engine)
            self.custom = reading.hints({"rules": rules_file}).custom
        mine = {
            name: (
                Entry(t.kind, t.tensor.dtype, self.stage, t.buffer.moments if t.buffer else [], _marked(t.tensor)),
                t.shape,
            )
            for name, t in self.local.items()
            if t.leads
        }
        self.entries: dict[str, Entry] = {}
        self.aliases: dict[str, str] = {}
        reports = from_all((self.stage, self.tp_rank, mine, own_aliases if mine else {}))
        for _, tp_rank, entries, aliases in sorted(reports, key=lambda report: report[:2]):
            self.aliases |= aliases
            for name, (entry, shape) in entries.items():
                self.entries.setdefault(name, entry).shapes.setdefault(tp_rank, shape)
        if any(len(entry.shapes) != self.tp for entry in self.entries.values()):
            raise CheckpointError("The TP ranks hold different tensors. MoE under TP needs expert tensor parallelism.")
        if not rules_serve_a_checkpoint:  # else reading it checks them, against its names too
            self.custom.check_applies(self.entries)
        self.model = _family(list(self.entries), _trainer_arguments(args) | self.custom.args)
        state = {
            UNIVERSAL_INFO: getattr(engine.module, UNIVERSAL_INFO, None),
            "ds_config": engine.config,
            "buffer_names": [name for name, entry in self.entries.items() if entry.kind == Kind.BUFFER],
        }
        ranks = Ranks({(0, 0): [state]}, Topology(self.tp), Release.recorded(None), {}, False, [])
        shapes = {name: [entry.shapes[rank] for rank in range(self.tp)] for name, entry in self.entries.items()}
        self._placer = Placer(ranks, self.model, self.custom, shapes)
        self._marks = any(entry.rule for entry in self.entries.values())

    def select(self, names: Any) -> list[str]:
        """Each tensor once, under its first name. None selects all."""
        if names is None:
            return list(self.entries)
        found = rename.selected(names, [*self.entries, *self.aliases])
        return list(dict.fromkeys(self.aliases.get(name, name) for name in found))

    def known_placement(self, name: str) -> Placement:
        found = self._placer.place(name)
        if isinstance(found, Opaque) and found.reason == NO_RULE and self._marks:
            try:
                return (self.entries[name].rule or rules.REPLICATED).place(found.shapes)
            except MisfitError:
                pass
        return found

    def placement(self, name: str) -> Placement:
        found = self.known_placement(name)
        if reason := found.obstacle(1):
            reason = reason.replace("give --arg ", "it needs ")
            raise CheckpointError(f"{name} cannot be made whole: {reason}. Pass the trainer's args=, or rules=.")
        return found

    def is_summed(self, name: str, state: str) -> bool:
        placement = self.placement(name)
        return isinstance(placement, Replicated) and placement.summed and state in (WEIGHT, MASTER) and self.tp > 1

    def gather(self, name: str, state: str | None = None, replica: int = 0) -> torch.Tensor:
        """The unsharded tensor, in float32 if it is floating-point. Of TP replicas, the one of rank `replica`."""
        entry, placement, local = self.entries[name], self.placement(name), self.local.get(name)
        state = state or entry.best
        dtype = entry.whole_dtype
        whole = torch.zeros(placement.shard_shape(0, 1), dtype=dtype, device=self.engine.device)
        summed = self.is_summed(name, state)
        speaks = summed or self.tp_rank == replica or not isinstance(placement, Replicated)
        count = 0
        if local and speaks and self.stage == entry.stage and (local.leads or local.is_partitioned(state)):
            shard, (start, stop) = torch.zeros(local.shape, dtype=dtype, device=whole.device), local.span(state)
            if (held := local.held(state)) is not None:
                shard.view(-1)[start:stop] = held.reshape(-1)
            for outer, inner in moves(placement, self.tp_rank, self.tp):
                whole[outer] = shard[inner]
            count = stop - start
        counted = torch.tensor([count], device=whole.device)
        dist.all_reduce(counted)
        if counted.item() != whole.numel() * (self.tp if summed else 1):
            raise CheckpointError(f"The ranks' parts of {name} do not cover it once. MiCS is not supported here.")
        if whole.numel():
            dist.all_reduce(whole if summed else as_integers(whole))
        return whole

    def part_of(self, name: str, state: str, whole: torch.Tensor) -> torch.Tensor:
        """What this rank keeps of an unsharded tensor, as a copy on the CPU."""
        local = self.local[name]
        shard = torch.empty(local.shape, dtype=whole.dtype, device=whole.device)
        for outer, inner in moves(self.placement(name), self.tp_rank, self.tp):
            shard[inner] = whole[outer]
        part = shard.view(-1)[slice(*local.span(state))]
        part = part / self.tp if self.is_summed(name, state) else part
        return part.to("cpu", local.tensor.dtype if state == WEIGHT else part.dtype, copy=True)


@dataclass
class Changes:
    """New values wait here until every rank has all of its own, so that a failure changes nothing."""

    model: LiveModel
    parts: dict[tuple[str, str], torch.Tensor | None] = field(default_factory=dict)  # None stands for zeros

    def set(self, name: str, state: str | None, whole: torch.Tensor) -> None:
        """With no state, the value itself: the master and the weight that is rounded from it."""
        if local := self.model.local.get(name):
            if state is None and local.buffer:
                whole = whole.to(local.buffer.tensor.dtype)
            for own in [state] if state else dict.fromkeys([self.model.entries[name].best, WEIGHT]):
                self.parts[name, own] = self.model.part_of(name, own, whole)

    def reset_moments(self, name: str, keep: Any = ()) -> None:
        if (local := self.model.local.get(name)) and local.buffer:
            self.parts |= {(name, state): None for state in local.buffer.moments if state not in keep}

    def commit(self) -> None:
        with live_engine.partitions_only(self.model.engine), torch.no_grad():
            for (name, state), part in self.parts.items():
                if (held := self.model.local[name].held(state)) is not None:
                    held.zero_() if part is None else held.copy_(part.view(held.shape))
