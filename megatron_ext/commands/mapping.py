"""open_checkpoint: any whole tensor or optimizer state by name, read when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from megatron_ext.commands import arguments, printed, reading
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import Array
from megatron_ext.core.errors import some
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import Tensor
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader, RecordedCrc
from megatron_ext.engine.scan import Scan
from megatron_ext.options import MergeOptions, PathLike, check
from megatron_ext.transforms import tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack


def to_array(tensor: Tensor, reader: Reader) -> Array:
    """Reads a whole tensor into an array of its own. It needs little more memory than that array."""
    array = np.empty(tensor.shape, tensor.dtype)
    whole = Box.whole(tensor.shape)
    for box in piecewise.windows(whole):
        reader.recycle()
        tensor.read(reader, box, array[box.within(whole)])
    return array


def _parameters_with(checkpoint: Checkpoint, state: str | None) -> dict[str, Parameter]:
    """Those that have the state, or all of them, under their tied names too."""
    parameters = {}
    for name in (*checkpoint.parameters, *checkpoint.aliases):
        parameter = checkpoint.parameters.get(checkpoint.aliases.get(name, name))
        if parameter is None:  # it is tied to a weight that was never saved
            continue
        if state is None or state in parameter.states:
            parameters[name] = parameter
    return parameters


class Tensors(Mapping[str, Array]):
    """Whole numpy arrays by name, as an unsharded model has them. No values are cached.

    The first read from a storage checks the CRC of all of it. One storage may hold many tensors.
    """

    def __init__(self, checkpoint: Checkpoint, state: str | None = None, sound: set[RecordedCrc] | None = None) -> None:
        self._checkpoint = checkpoint
        self._state = state  # None for each parameter's most precise value
        self._sound = set() if sound is None else sound  # storages whose CRCs were found right
        self._parameters = _parameters_with(checkpoint, state)

    def __getitem__(self, name: str) -> Array:
        parameter = self._parameters[name]
        tensor = parameter.whole(self._state or parameter.best)
        scan = Scan(threads=1, sound=self._sound)
        with scan.reader() as reader:
            array = to_array(tensor, reader)
        scan.check_crcs()
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __contains__(self, name: object) -> bool:
        return name in self._parameters  # Mapping's own would read the tensor

    def __repr__(self) -> str:
        shown = list(self._parameters)[: printed.MOST_LISTED]
        width = max(map(len, shown), default=0)
        lines = [f"{printed.counted(len(self), 'tensor')} of {self._checkpoint.location.folder}"]
        for name in shown:
            parameter = self._parameters[name]
            dtype = parameter.dtype(self._state or parameter.best)
            lines.append(f"  {name:{width}}  {dtype.name:8}  {list(self.shape(name))}")
        if len(self) > len(shown):
            lines.append(f"  ... and {len(self) - len(shown)} more")
        lines.append(f"Shown: {self._state or 'the most precise values'}. States: {', '.join(self.states)}.")
        if self.missing:
            lines.append(f"Never saved: {some(self.missing, 3)}.")
        return printed.text(lines)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor, without reading it."""
        return self._parameters[name].placement.shard_shape(0, 1)

    @property
    def states(self) -> list[str]:
        """The states that there are: 'weight' (as the model computes with it), 'fp32' (masters), the optimizer's."""
        states: list[str] = []
        for parameter in self._checkpoint.parameters.values():
            states.extend(parameter.states)
        return list(dict.fromkeys(states))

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
    """Opens a checkpoint as a mapping of names to arrays.

    Each name gives its most precise value: the master if it has one, else the model's own.
    """
    check(options, MergeOptions)
    options = arguments.tidied(options)
    source = reading.read(checkpoint, options)
    tensor_parallel.check(source, 1, "give whole tensors")
    return Tensors(reading.merged(source, options))
