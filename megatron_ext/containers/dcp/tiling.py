"""Proves that a tensor's chunks hold each of its elements once. torch's loader leaves a hole as the job had it."""

from __future__ import annotations

from itertools import product
from math import prod

import numpy as np

from megatron_ext.containers.dcp.index_read import TensorEntry
from megatron_ext.core import limits
from megatron_ext.core.errors import MalformedError, over_limit


def check(key: str, entry: TensorEntry) -> None:
    """Raises MalformedError if the chunks overlap, leave a hole or reach outside the tensor.

    The chunks' edges cut the tensor into a grid, which for FSDP and TP has about one cell for each chunk.
    """
    has_elements = entry.sizes.all(axis=1)
    starts = entry.starts[has_elements]
    stops = starts + entry.sizes[has_elements]
    if (stops > np.array(entry.shape, np.int64)).any():
        raise MalformedError(f"a chunk of {key} lies outside its shape of {list(entry.shape)}")
    if 0 in entry.shape:
        return

    edges = [np.unique([0, size, *starts[:, dim], *stops[:, dim]]) for dim, size in enumerate(entry.shape)]
    cut_dims = [dim for dim, its_edges in enumerate(edges) if len(its_edges) > 2]
    grid_shape = [len(edges[dim]) for dim in cut_dims]
    if prod(grid_shape) > limits.CHUNK_GRID_CELLS:
        raise over_limit(f"the grid that the chunks of {key} make", f"{limits.CHUNK_GRID_CELLS:,} cells")

    # Each chunk adds 1 or -1 at its corners. Running sums then give the number of chunks that hold each cell.
    counts = np.zeros(grid_shape, np.int32)
    if not cut_dims:
        counts += len(starts)
    else:
        sides = [(edges[dim].searchsorted(starts[:, dim]), edges[dim].searchsorted(stops[:, dim])) for dim in cut_dims]
        for corner in product((0, 1), repeat=len(cut_dims)):
            np.add.at(counts, tuple(side[end] for side, end in zip(sides, corner)), (-1) ** sum(corner))
    for axis in range(counts.ndim):
        counts = counts.cumsum(axis, dtype=np.int32).take(range(counts.shape[axis] - 1), axis)

    if (counts == 1).all():
        return
    cell = np.unravel_index(np.argmax(counts != 1), counts.shape)
    element = [0] * len(entry.shape)
    for dim, position in zip(cut_dims, cell):
        element[dim] = int(edges[dim][position])
    fault = "overlap" if counts[cell] else "leave a hole"
    raise MalformedError(f"the chunks of {key} {fault} at element {element}")
