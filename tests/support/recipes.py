"""Lazy tensors of known arrays, made in every way that the package has."""

import numpy as np
import torch
from hypothesis import strategies as st

from megatron_ext.containers import torch_read
from megatron_ext.core.dtypes import FLOAT16, FLOAT32
from megatron_ext.core.geometry import Box
from megatron_ext.core.tensors import Cast, Chain, Flat, InMemory, Mosaic, Reduced, Same, Stored, Transposed, Zeros

SIZES = st.sampled_from([1, 2, 4, 4, 8, 8, 9])  # squares are where rows and columns can be mistaken


class Source:
    """Saves arrays with torch, and gives lazy tensors of them."""

    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def views(self, *arrays):
        self.paths.append(self.folder / f"{len(self.paths)}.pt")
        torch.save([torch.from_numpy(array.copy()) for array in arrays], self.paths[-1])
        return torch_read.load(self.paths[-1])

    def stored(self, array):
        return Stored(self.views(array)[0])

    def draw(self, draw, array, depth):
        """Any recipe whose result is `array`."""
        ways = ["stored", "flat", "memory"] + ["rows", "columns", "turned", "cast", "same", "mean"] * 2 * (depth > 0)
        way = draw(st.sampled_from(ways))

        def inner(part=array):
            return self.draw(draw, part, depth - 1)

        if not array.any():
            return Zeros(array.shape, FLOAT32)
        if way == "flat":
            cut = draw(st.integers(0, array.size))
            return Flat(array.shape, FLOAT32, Chain(self.views(*np.split(array.ravel(), [cut]))))
        if way in ("rows", "columns"):
            dim, whole = int(way == "columns"), Box.whole(array.shape)
            cut = array.shape[dim] // 2
            boxes = [box for box in (whole.along(dim, 0, cut), whole.along(dim, cut, array.shape[dim])) if box.numel]
            return Mosaic(array.shape, FLOAT32, [(inner(array[box.within(whole)]), [(box, (0, 0))]) for box in boxes])
        return {
            "stored": lambda: self.stored(array),
            "memory": lambda: InMemory(array),
            "turned": lambda: Transposed(inner(array.T)),
            "cast": lambda: Cast(Cast(inner(), FLOAT16), FLOAT32),
            "same": lambda: Same([inner() for _ in range(draw(st.integers(2, 3)))], "they differ"),
            "mean": lambda: Reduced([inner(), inner()], 2),
        }[way]()
