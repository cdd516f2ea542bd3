"""Reads from a checkpoint just those parts of its tensors that this rank holds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext.core.dtypes import BY_NAME
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape, flat_boxes
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Opaque, Placement, Replicated
from megatron_ext.core.tensors import Tensor, Value, cast, merge, shard
from megatron_ext.engine import piecewise
from megatron_ext.engine.checksums import Spans
from megatron_ext.engine.reader import Reader, RecordedCrc
from megatron_ext.live.changes import Changes
from megatron_ext.live.collectives import failing_together, from_all_ranks
from megatron_ext.live.local_tensor import ElementRange
from megatron_ext.live.model import LiveModel
from megatron_ext.live.objects import to_torch


def new_reader() -> Reader:
    """A reader with room for the windows that `stage` reads."""
    return Reader(16 * piecewise.WINDOW)


def stage(changes: Changes, name: str, saved: Parameter, with_moments: bool, reader: Reader) -> None:
    """Reads this rank's parts of the model's tensor `name` from a saved parameter, into `changes`."""
    model = changes.model
    local = model.local[name]

    dtype = BY_NAME[str(model.entries[name].dtype).removeprefix("torch.")]
    weight_origin = WEIGHT if saved.dtype() == dtype else saved.best
    weight = cast(_shard_for_rank(model, name, saved, weight_origin), dtype, name)
    changes.set_part(name, WEIGHT, _read_range(weight, local.range_of(WEIGHT), reader))
    if local.master_buffer is None:
        return

    origin_by_state = {MASTER: saved.best}
    if with_moments:
        origin_by_state.update({moment: moment for moment in saved.moments})
    for state, origin in origin_by_state.items():
        tensor = _shard_for_rank(model, name, saved, origin)
        changes.set_part(name, state, _read_range(tensor, local.range_of(state), reader))


class _Cut(NamedTuple):
    """A saved value, and a placement by which it could be cut for the job's TP ranks."""

    value: Value
    placement: Placement


def _shard_for_rank(model: LiveModel, name: str, saved: Parameter, state: str) -> Tensor:
    """This TP rank's shard of one state, by the first cut that gives it the right shape."""
    shard_shape = model.entries[name].shard_shapes[model.tp_rank]
    for value, placement in _possible_cuts(saved, state, model.known_placement(name), shard_shape, model.tp):
        if placement.shard_shape(model.tp_rank, model.tp) == shard_shape:
            return shard(value, placement, model.tp_rank, model.tp)

    mismatch = saved.placement.obstacle(model.tp)
    if not mismatch:
        mismatch = f"the checkpoint's is {list(saved.placement.shard_shape(model.tp_rank, model.tp))}"
    raise CheckpointError(f"{name} is {list(shard_shape)} on a rank of this job, and {mismatch}. Nothing was changed.")


def _possible_cuts(saved: Parameter, state: str, job_placement: Placement, shard_shape: Shape, tp: int) -> list[_Cut]:
    """The job's own rule comes first, since it may fuse the parts in another order."""
    job_has_rule = not isinstance(job_placement, Opaque)
    cuts = []
    if job_has_rule and job_placement.parts == saved.placement.parts:
        cuts.append(_Cut(saved.value(state), job_placement))
    if not saved.placement.obstacle(tp):
        cuts.append(_Cut(saved.value(state), saved.placement))
    if saved.placement.obstacle(1):
        return cuts

    # The saved tensor can be made whole, and then be cut by the job's rule, or be given to every rank.
    whole_shape = saved.placement.shard_shape(0, 1)
    if not job_placement.obstacle(1) and job_placement.shard_shape(0, 1) == whole_shape:
        cuts.append(_Cut(merge(job_placement, [saved.whole(state)]), job_placement))
    if job_has_rule and whole_shape == shard_shape:
        cuts.append(_Cut({WHOLE: saved.whole(state)}, Replicated(shard_shape)))
    return cuts


def _read_range(tensor: Tensor, elements: ElementRange, reader: Reader) -> torch.Tensor:
    values = np.empty(elements.numel, tensor.dtype)
    position = 0
    for box in flat_boxes(tensor.shape, elements.start, elements.stop):
        for window in piecewise.windows(box):
            reader.recycle()
            destination = values[position : position + window.numel].reshape(window.shape)
            tensor.read(reader, window, destination)
            position += window.numel
    return to_torch(values)


def check_crcs(reader: Reader) -> None:
    """Checks each storage's CRC on one rank, from the spans that all ranks have read. It is a collective call."""
    all_spans: Spans[RecordedCrc] = Spans()
    for read_by_rank in from_all_ranks(reader.spans.drain()):
        for storage, spans in read_by_rank:
            all_spans.extend(storage, spans)
    with failing_together():
        for storage, spans in sorted(all_spans.drain())[dist.get_rank() :: dist.get_world_size()]:
            reader.check(storage, spans)
