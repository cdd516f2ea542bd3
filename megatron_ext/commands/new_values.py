"""The new values that `edit` puts into a checkpoint: from files, from arrays, or from the user's function."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from megatron_ext.commands.mapping import to_array
from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import BY_NAME, FLOAT32, Array, as_bytes
from megatron_ext.core.errors import CheckpointError, some, well_formed
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import InMemory, Stored, Tensor, cast
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.reader import Reader
from megatron_ext.options import PathLike
from megatron_ext.storage import folders
from megatron_ext.storage.remote import as_path


@dataclass
class NewValues:
    """Whole tensors, by the source's names."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # the user's files, in which they lie
    # What tells each tensor from any other, so that a stopped run does not continue with other values.
    fingerprints: dict[str, str] = field(default_factory=dict)


def _fingerprint(array: Array) -> str:
    digest = hashlib.sha256(as_bytes(array).data).hexdigest()
    return f"{array.dtype.name} {array.shape} {digest}"


def _as_array(name: str, value: Any) -> Array:
    array = np.asarray(value, order="C")
    if array.dtype not in BY_NAME.values():
        raise CheckpointError(f"The new {name} is of type {array.dtype}, which torch lacks. Give a numeric array.")
    return array


def _from_arrays(arrays: Mapping[str, Any]) -> NewValues:
    values = NewValues()
    for name, value in arrays.items():
        array = _as_array(name, value)
        values.tensors[name] = InMemory(array)
        values.fingerprints[name] = _fingerprint(array)
    return values


def _from_files(paths: Sequence[Path], check_crc: bool) -> NewValues:
    values = NewValues()
    for path in paths:
        with well_formed(path):
            tensors, files = weight_files.read(path, check_crc)
        repeated = [name for name in tensors if name in values.tensors]
        if repeated:
            raise CheckpointError(f"{some(repeated)} is in {path} and in an earlier file. Give each tensor once.")
        values.tensors.update(tensors)
        values.files += files
        # The engine notices a change in a file, but not which of the files that it reads a tensor comes from.
        values.fingerprints.update(dict.fromkeys(tensors, str(folders.real_path(path))))
    return values


def given(replacements: PathLike | Sequence[PathLike] | Mapping[str, Any], check_crc: bool) -> NewValues:
    """The values of the option `replace`: a file, a list of files, or arrays by name."""
    if isinstance(replacements, Mapping):
        return _from_arrays(replacements)
    if isinstance(replacements, (list, tuple)):
        return _from_files([as_path(path) for path in replacements], check_crc)
    return _from_files([as_path(str(replacements))], check_crc)


def _argument_for(parameter: Parameter, reader: Reader) -> Array:
    """The most precise value, whole, and in float32 if it is of narrower floats."""
    tensor = parameter.whole(parameter.best)
    if parameter.holds_numbers and tensor.dtype.itemsize < FLOAT32.itemsize:
        tensor = cast(tensor, FLOAT32)
    return to_array(tensor, reader)


def _appended(array: Array, scratch_file: IO[bytes]) -> Tensor:
    """Writes the array to the end of the file, and gives the tensor that reads it back."""
    storage = Storage(array.dtype, array.size, scratch_file.name, scratch_file.tell())
    scratch_file.write(as_bytes(array).data)
    return Stored(View.of(storage, array.shape))


def computed(
    checkpoint: Checkpoint, names: Sequence[str], function: Callable[[str, Array], Any], scratch_file: IO[bytes]
) -> NewValues:
    """What the user's function makes of these parameters, for those that it changes.

    It gets one tensor at a time. The results wait in `scratch_file`, so that all are checked before any is written.
    """
    values = NewValues()
    with Reader() as reader:
        for name in names:
            array = _argument_for(checkpoint.parameters[name], reader)
            before = _fingerprint(array)
            result = function(name, array)
            if result is None:  # it works in place, or has left this tensor alone
                if _fingerprint(array) == before:
                    continue
                result = array
            array = _as_array(name, result)
            values.tensors[name] = _appended(array, scratch_file)
            values.fingerprints[name] = _fingerprint(array)
        scratch_file.flush()
        reader.check_touched()  # the plan will not read what was replaced
    return values
