"""open_checkpoint: any whole tensor or optimizer state by name, read when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from megatron_ext.commands import reading
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import Array
from megatron_ext.core.geometry import Box
from megatron_ext.core.tensors import Tensor
from megatron_ext.engine import measure
from megatron_ext.engine.reader import Reader, Stamp
from megatron_ext.options import MergeOptions, PathLike, check
from megatron_ext.transforms import tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack


def to_array(tensor: Tensor, reader: Reader) -> Array:
    """Needs little more memory than the result."""
    array, whole = np.empty(tensor.shape, tensor.dtype), Box.whole(tensor.shape)
    for box in measure.windows(whole):
        reader.recycle()
        tensor.read(reader, box, array[box.within(whole)])
    return array


class Tensors(Mapping[str, Array]):
    """Whole numpy arrays by name, as an unsharded model has them. No values are cached.

    The first read from a storage checks the CRC of all of it. One storage may hold many tensors.
    """

    def __init__(self, checkpoint: Checkpoint, state: str | None = None, sound: set[Stamp] | None = None) -> None:
        self._checkpoint, self._state = checkpoint, state
        self._sound = set() if sound is None else sound  # storages whose CRCs were found right
        names = {**{name: name for name in checkpoint.parameters}, **checkpoint.aliases}
        self._parameters = {
            name: parameter
            for name, own in names.items()
            if (parameter := checkpoint.parameters.get(own)) and (state is None or state in parameter.states)
        }

    def __getitem__(self, name: str) -> Array:
        parameter = self._parameters[name]
        with Reader(16 * measure.WINDOW) as reader:
            array = to_array(parameter.whole(self._state or parameter.best), reader)
            for storage, spans in reader.spans.drain():
                if storage not in self._sound:
                    reader.check(storage, spans)
                    self._sound.add(storage)
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def shape(self, name: str) -> tuple[int, ...]:
        return self._parameters[name].placement.shard_shape(0, 1)

    @property
    def states(self) -> list[str]:
        """'weight' (as the model computes with it), 'fp32' (the masters), and the optimizer's own."""
        return list(dict.fromkeys(state for p in self._checkpoint.parameters.values() for state in p.states))

    def state(self, state: str) -> Tensors:
        """The same mapping for one state, with the names that have it."""
        if state not in self.states:
            raise KeyError(f"{state}: the checkpoint has {', '.join(self.states)}")
        return Tensors(self._checkpoint, state, self._sound)

    @property
    def missing(self) -> list[str]:
        """Frozen weights that were never saved."""
        return self._checkpoint.missing


def open_checkpoint(checkpoint: PathLike, **options: Unpack[MergeOptions]) -> Tensors:
    """Each name gives its most precise value: the master if it has one, else the model's own."""
    check(options, MergeOptions)
    source = reading.read(checkpoint, options)
    tensor_parallel.check(source, 1, "give whole tensors")
    return Tensors(reading.merged(source, options))
