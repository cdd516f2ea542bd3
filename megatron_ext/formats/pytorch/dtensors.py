"""A DTensor as torch.save pickles it: one rank's shard, the whole shape, and a description of the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.containers.records import Global, Record, Size
from megatron_ext.containers.torch_objects import as_view, checked_shape
from megatron_ext.core.errors import CheckpointError, MalformedError, UnsupportedError
from megatron_ext.core.geometry import Box, Shape, strides_of, with_dim
from megatron_ext.core.tensors import Chain, Flat, Mosaic, Stored, Tensor
from megatron_ext.core.views import View

_WRAPPER_SUBCLASS = Global("torch._utils", "_rebuild_wrapper_subclass")
_SAVE_WITH_FSDP = "Save it under FSDP alone, or with dcp.save."


class Shard(NamedTuple):
    """What one rank has of a tensor."""

    local: View
    whole_shape: Shape
    dim: int | None  # along which the ranks cut it. None if each has all of it


def is_dtensor(value: Any) -> bool:
    """Whether an unpickled value is one."""
    return isinstance(value, Record) and len(value.args) == 4 and value.args[0] == _WRAPPER_SUBCLASS


def _attributes(dtensor: Record) -> dict[str, Any]:
    state = dtensor.args[3]
    attributes: dict[str, Any] = state[1] if isinstance(state, tuple) else state
    return attributes


def shard_of(value: Any) -> Shard | None:
    """None for a value that is no tensor. Under HSDP, whole sets of shards follow each other rank by rank."""
    if not is_dtensor(value):
        view = as_view(value)
        return None if view is None else Shard(view, view.shape, None)
    attributes = _attributes(value)
    local = as_view(attributes["_local_tensor"])
    *outer, inner = attributes["_spec"].state["placements"]
    kinds = {placement.maker.name for placement in outer}
    if local is None or kinds - {"Replicate"} or inner.maker.name not in ("Shard", "Replicate"):
        raise UnsupportedError("a DTensor is cut in more than one way", _SAVE_WITH_FSDP)
    dim = inner.state["dim"] if inner.maker.name == "Shard" else None
    return Shard(local, checked_shape(value.args[2][2]), dim)


def _side_by_side(views: Sequence[View], shape: Shape, dim: int) -> Tensor:
    if dim == 0 and all(view.contiguous for view in views):
        return Flat(shape, views[0].dtype, Chain(views))
    sources = []
    start = 0
    for view in views:
        tile = Box.whole(shape).along(dim, start, start + view.shape[dim])
        sources.append((Stored(view), [(tile, (0,) * len(shape))]))
        start += view.shape[dim]
    return Mosaic(shape, views[0].dtype, sources)


def joined(name: str, shards: Sequence[Shard]) -> list[Tensor]:
    """Each whole copy that the ranks' shards make up."""
    local, shape, dim = shards[0]
    if any((shard.whole_shape, shard.dim, shard.local.dtype) != (shape, dim, local.dtype) for shard in shards):
        raise MalformedError(f"the ranks describe {name} differently")
    if dim is None or 0 in shape:
        return [Stored(shard.local) for shard in shards if shard.local.shape == shape]

    copies = []
    views: list[View] = []
    size = 0
    for shard in shards:
        if not shard.local.numel:
            continue
        if with_dim(shard.local.shape, dim, shape[dim]) != shape:
            raise MalformedError(f"a shard of {name} does not fit its shape")
        views.append(shard.local)
        size += shard.local.shape[dim]
        if size == shape[dim]:
            copies.append(_side_by_side(views, shape, dim))
            views = []
            size = 0
    if views or not copies:
        raise MalformedError(f"the shards of {name} do not add up to its shape of {list(shape)}")
    return copies


def _changed(record: Record, changes: dict[str, Any]) -> Record:
    """With new values for those of the attributes that it has."""
    return replace(record, state={key: changes.get(key, value) for key, value in record.state.items()})


def mesh_like(example: Record, rank: int, ranks: int) -> Record:
    """The example's DeviceMesh, as a rank of a job with this many has it."""
    mesh = _attributes(example)["_spec"].state["mesh"]
    if len(mesh.state["_coordinate_on_dim"]) != 1:
        raise CheckpointError("verl's files are written only for FSDP, not for HSDP. Use 'convert --to dcp'.")
    all_ranks = View.holding(np.arange(ranks, dtype=np.int32))
    changes = {
        "mesh": all_ranks,
        "_rank_map": all_ranks,
        "_flatten_mesh_list": tuple(range(ranks)),
        "_flatten_rank_map": tuple(range(ranks)),
        "_rank": rank,
        "_coordinate_on_dim": type(mesh.state["_coordinate_on_dim"])([rank]),
        "_hash": None,
    }
    if layout := mesh.state.get("_layout"):
        if "axes" in layout.state:
            (axis,) = layout.state["axes"]
            sizes = {"shape": (ranks,), "stride": (1,)} if ranks > 1 else {"shape": (), "stride": ()}
            changes["_layout"] = _changed(layout, {"axes": (_changed(axis, sizes),)})
        else:
            changes["_layout"] = _changed(layout, {"shape": (ranks,)})
    if group_infos := mesh.state.get("_dim_group_infos"):
        tag, _, group_name = group_infos[0]
        changes["_dim_group_infos"] = [(tag, list(range(ranks)), group_name)]
    return _changed(mesh, changes)


def like(example: Record, mesh: Record, local: View, shape: Shape) -> Record:
    """A DTensor of the example's classes that is cut by rows, with this shard."""
    dtype = Global("torch", local.dtype.name)
    size = Size(shape)
    strides = strides_of(shape)
    attributes = _attributes(example)
    spec = attributes["_spec"]
    tensor_meta = replace(spec.state["tensor_meta"], args=(size, strides, dtype))
    spec = _changed(spec, {"mesh": mesh, "tensor_meta": tensor_meta, "_hash": None})
    attributes = {**attributes, "_local_tensor": local, "_spec": spec}

    maker, kind, arguments, state = example.args
    arguments = (arguments[0], dtype, size, strides, *arguments[4:])
    return replace(example, args=(maker, kind, arguments, (None, attributes) if type(state) is tuple else attributes))
