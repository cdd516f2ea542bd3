"""Lays out verl's files for another number of ranks, which verl itself cannot load a save at."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.containers.records import Record
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import Kind
from megatron_ext.core.placement import WHOLE, Block, whole_block
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Tensor, Value
from megatron_ext.core.views import View
from megatron_ext.formats.pytorch import dtensors, read_verl, state_dicts
from megatron_ext.formats.pytorch.layout import GENERATORS, RankFiles, TorchCheckpoint
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.wrappers import rng

_SETTINGS = "fsdp_config.json"


class _RankWriter:
    """Puts one rank's shards into the plan."""

    def __init__(self, plan: Plan, example: Record, rank: int, ranks: int, values: dict[Tensor, Value]) -> None:
        self._plan = plan
        self._example = example
        self._rank = rank
        self._ranks = ranks
        self._values = values  # shared by the ranks, so that the plan has one job for each tensor
        self._mesh = dtensors.mesh_like(example, rank, ranks)

    def dtensor(self, tensor: Tensor) -> Record:
        """This rank's rows, as FSDP shares them out."""
        rows = tensor.shape[0]
        rows_of_rank = -(-rows // self._ranks)
        start = min(rows, self._rank * rows_of_rank)
        box = Box.whole(tensor.shape).along(0, start, min(rows, start + rows_of_rank))
        local = blank(box.shape, tensor.dtype)
        value = self._values.setdefault(tensor, {WHOLE: tensor})
        self._plan.place(value, [Block(WHOLE, box, (0,) * len(box.start))], box.shape, Chain([local]))
        return dtensors.like(self._example, self._mesh, local, tensor.shape)

    def entry(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's share of what the optimizer keeps for one parameter."""
        return {state: self.dtensor(value) if isinstance(value, Tensor) else value for state, value in entry.items()}


def _flat_unit(plan: Plan, tensors: Sequence[Tensor], ranks: int) -> list[View]:
    """Each rank's piece of the tensors end to end."""
    numel = sum(tensor.numel for tensor in tensors)
    pieces = [blank((-(-numel // ranks),), tensors[0].dtype) for _ in range(ranks)]
    line = Chain(pieces)
    start = 0
    for tensor in tensors:
        plan.place({WHOLE: tensor}, whole_block(tensor.shape), tensor.shape, line, start)
        start += tensor.numel
    plan.pad(tensors[0].dtype, line, numel, numel + -numel % ranks)
    return pieces


def _flat_optimizers(plan: Plan, checkpoint: TorchCheckpoint, ranks: int) -> list[dict[str, Any]]:
    """Each rank's state_dict under FSDP1."""
    entries = state_dicts.optimizer_entries(checkpoint)
    (group,) = state_dicts.param_groups(checkpoint)
    if any(name not in entries for name in group["params"]):
        raise CheckpointError("Under FSDP1, verl trains all of a layer or none of it. Use 'convert --to dcp'.")
    units = read_verl.units_of(group["params"])
    states: list[dict[int, Any]] = [{} for _ in range(ranks)]
    for position, names in enumerate(units):
        for state, value in entries[names[0]].items():
            by_rank = [value] * ranks
            if isinstance(value, Tensor):
                by_rank = _flat_unit(plan, [entries[name][state] for name in names], ranks)
            for rank_state, piece in zip(states, by_rank):
                rank_state.setdefault(position, {})[state] = piece
    return [{"state": state, "param_groups": [{**group, "params": list(range(len(units)))}]} for state in states]


def _generators(saved: list[Any], rank: int) -> Any:
    """A rank that existed keeps its own. A new one gets streams of its own."""
    if rank < len(saved):
        return saved[rank]
    return rng.reseeded(saved[0], rank)


def with_settings_for(checkpoint: TorchCheckpoint, ranks: int) -> TorchCheckpoint:
    """With the new number of ranks in verl's own record of it."""
    path = checkpoint.side_files.get(_SETTINGS)
    if path is None:
        return checkpoint
    text = json.dumps({**read_json(path), "world_size": ranks}, indent=4)
    return replace(checkpoint, rewritten_files={**checkpoint.rewritten_files, path: text})


def write(plan: Plan, checkpoint: TorchCheckpoint, source: RankFiles, ranks: int) -> None:
    """Plans each rank's three files."""
    if source.example is None:
        raise CheckpointError("This save has no DTensor for others to be modelled on. Use 'convert --to dcp'.")
    if source.has_flat_units and ranks == 1:
        raise CheckpointError("On one rank FSDP1 does not shard, and saves in another way. Use 'convert --to torch'.")
    checkpoint = torch_optimizer.with_state_for_all(checkpoint)
    tensors = state_dicts.model_tensors(checkpoint)
    entries = state_dicts.optimizer_entries(checkpoint) if checkpoint.optimizer else {}
    flat_optimizers = _flat_optimizers(plan, checkpoint, ranks) if entries and source.has_flat_units else None

    values: dict[Tensor, Value] = {}
    for rank in range(ranks):
        writer = _RankWriter(plan, source.example, rank, ranks, values)
        model: OrderedDict[str, Any] = OrderedDict()
        for name, tensor in tensors.items():
            is_buffer = checkpoint.parameters[checkpoint.aliases.get(name, name)].kind == Kind.BUFFER
            model[name] = plan.tensor(tensor) if is_buffer else writer.dtensor(tensor)
        model.update(checkpoint.outline.object_values)
        contents: dict[str, Any] = {read_verl.MODEL: model}

        if flat_optimizers:
            contents[read_verl.OPTIMIZER] = flat_optimizers[rank]
        elif checkpoint.optimizer:
            shares = {name: writer.entry(entry) for name, entry in entries.items()}
            contents[read_verl.OPTIMIZER] = state_dicts.numbered(shares, state_dicts.param_groups(checkpoint))
        if checkpoint.client_state or checkpoint.progress.scheduler is not None:
            rest = {"lr_scheduler": checkpoint.progress.scheduler, **checkpoint.client_state}
            if GENERATORS in rest:
                rest[GENERATORS] = _generators(rest[GENERATORS], rank)
            contents[read_verl.REST] = rest
        for kind, content in contents.items():
            torch_write.save(plan, read_verl.file_name(kind, rank, ranks), content)
    plan.markers.append(read_verl.file_name(read_verl.MODEL, 0, ranks))
