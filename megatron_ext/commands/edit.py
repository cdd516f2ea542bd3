"""edit: changes tensors, names, moments, the step or what is frozen, and may reshape in the same pass."""

from __future__ import annotations

import dataclasses
import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from megatron_ext.commands import arguments, reading, writing
from megatron_ext.commands.mapping import to_array
from megatron_ext.commands.options import PathLike, ReshapeOptions, check
from megatron_ext.commands.reshape import keeps_dp_ranks, keeps_ranks, write_native
from megatron_ext.commands.writing import Result
from megatron_ext.containers.reader import Reader
from megatron_ext.containers.records import Storage, View
from megatron_ext.dtypes import BY_NAME, FLOAT32, Array, as_bytes
from megatron_ext.errors import CheckpointError, some
from megatron_ext.formats import side_files, state_dict
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.formats.source import well_formed
from megatron_ext.tensors import InMemory, Stored, Tensor, cast
from megatron_ext.transforms import edits, rename, retarget, tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack

Patterns = str | Sequence[str]
Function = Callable[[str, Array], Any]


def _as_array(name: str, value: Any) -> Array:
    array = np.asarray(value, order="C")
    if array.dtype not in BY_NAME.values():
        raise CheckpointError(f"The new {name} is of type {array.dtype}, which torch lacks. Give a numeric array.")
    return array


def _replacements(
    given: PathLike | Sequence[PathLike] | Mapping[str, Any], check_crc: bool
) -> tuple[dict[str, Tensor], list[Path]]:
    if isinstance(given, Mapping):
        return {name: InMemory(_as_array(name, value)) for name, value in given.items()}, []
    tensors: dict[str, Tensor] = {}
    files: list[Path] = []
    for path in [Path(p) for p in given] if isinstance(given, (list, tuple)) else [Path(str(given))]:
        with well_formed(path):
            own, paths = state_dict.read(path, check_crc)
        if twice := [name for name in own if name in tensors]:
            raise CheckpointError(f"{some(twice)} is in {path} and in an earlier file. Give each tensor once.")
        tensors, files = tensors | own, files + paths
    return tensors, files


def _computed(
    checkpoint: Checkpoint, names: list[str], function: Function, spill: IO[bytes], digest: Any
) -> dict[str, Tensor]:
    """One tensor at a time. Results wait in a scratch file, so that all are checked before any is written."""
    results: dict[str, Tensor] = {}
    with Reader() as reader:
        for name in names:
            old = checkpoint.parameters[name].whole(checkpoint.parameters[name].best)
            widens = checkpoint.parameters[name].holds_numbers and old.dtype.itemsize < 4
            given = to_array(cast(old, FLOAT32) if widens else old, reader)
            before = hashlib.sha256(as_bytes(given).data).digest()
            returned = function(name, given)
            if returned is None and hashlib.sha256(as_bytes(given).data).digest() == before:
                continue
            array = _as_array(name, given if returned is None else returned)
            results[name] = Stored(View.of(Storage(array.dtype, array.size, spill.name, spill.tell()), array.shape))
            spill.write(as_bytes(array).data)
            digest.update(name.encode() + hashlib.sha256(as_bytes(array).data).digest())
        spill.flush()
        reader.check_touched()  # the plan will not read what was replaced
    return results


def edit(
    source: PathLike,
    target: PathLike,
    *,
    replace: PathLike | Sequence[PathLike] | Mapping[str, Any] = (),
    function: Function | None = None,
    function_of: Patterns = ".*",
    freeze: Patterns = (),
    unfreeze: Patterns = (),
    into_group: int | None = None,
    reset_moments: bool | Patterns = False,
    reset_step: bool = False,
    drop: Patterns = (),
    rename_prefix: Mapping[str, str] | None = None,
    **options: Unpack[ReshapeOptions],
) -> Result:
    """Applies the edits in the order of the arguments. All names and patterns are those of the source.

    `function(name, array)` gets each whole tensor in `function_of`, in float32. It may change the array in
    place, or return a new one.
    """
    check(options, ReshapeOptions)
    arguments.check({"reset_step": reset_step, "into_group": into_group, "rename_prefix": rename_prefix})
    checkpoint, path = writing.open_pair(source, target, options)
    names = [*checkpoint.parameters, *checkpoint.aliases]

    def chosen(patterns: Patterns) -> list[str]:
        found = dict.fromkeys(checkpoint.aliases.get(name, name) for name in rename.selected(patterns, names))
        return [name for name in found if name in checkpoint.parameters]

    tensors, files = _replacements(replace, options.get("check_crc", True))
    applied, to_freeze, to_thaw = chosen(function_of if function else ()), chosen(freeze), chosen(unfreeze)
    to_reset = chosen(".*" if reset_moments is True else reset_moments or ())
    dropped = set(rename.selected(drop, [*names, *checkpoint.placeholders]))
    new_name = rename.by_prefix(rename_prefix or {}, [*names, *checkpoint.placeholders])
    if both := [name for name in to_freeze if name in to_thaw]:
        raise CheckpointError(f"{some(both)} would be both frozen and unfrozen. Narrow the patterns.")
    if reset_step and (wrapper := side_files.wrapper(checkpoint.location)):
        raise CheckpointError(
            f"{wrapper} keeps counts of its own, so the step cannot be reset. Export the model instead."
        )
    if unknown := [
        name for name in applied if name in tensor_parallel.without_rule(checkpoint) and checkpoint.topology.tp > 1
    ]:
        raise CheckpointError(f"{some(unknown)} cannot be made whole without a rule. Describe it in a --rules file.")

    remaining = dataclasses.replace(
        checkpoint, parameters={n: p for n, p in checkpoint.parameters.items() if n not in dropped}
    )
    given = {checkpoint.aliases.get(name, name) for name in tensors}
    apart = (
        [n for n in checkpoint.parameters if n not in given and n not in applied]
        if keeps_ranks(remaining, options)
        else []
    )
    # What is replaced or dropped need not agree from rank to rank, nor with its master.
    gone = given | (dropped - set(checkpoint.aliases.values()))
    parameters = {n: p.first_copy(n in given) if n in gone else p for n, p in checkpoint.parameters.items()}
    mismatched = tuple(name for name in checkpoint.mismatched if name not in gone)
    result = dataclasses.replace(
        checkpoint, parameters=parameters, mismatched=mismatched, files=(*checkpoint.files, *files)
    )
    result = reading.merged(result, options, apart, keep_dp_ranks=keeps_dp_ranks(remaining, options))
    result = edits.with_tensors(result, tensors)
    if to_freeze or to_thaw or dropped or (to_reset and reset_moments is not True):  # they go by the entries' names
        result = retarget.check_optimizer(result)
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(name.encode() + (tensor.array.tobytes() if isinstance(tensor, InMemory) else b""))
    with ExitStack() as stack:
        if function:
            folder = next(parent for parent in path.parents if parent.is_dir())
            spill = stack.enter_context(
                tempfile.NamedTemporaryFile(dir=folder, prefix=f".{path.name}.", suffix=".partial")
            )
            result = edits.with_tensors(result, _computed(result, applied, function, spill, digest))
        result = edits.frozen(result, to_freeze) if to_freeze else result
        result = edits.unfrozen(result, to_thaw, into_group) if to_thaw else result
        result = edits.without_moments(result, set(to_reset))
        result = edits.at_step_zero(result) if reset_step else result
        if dropped or rename_prefix:
            result = rename.renamed(result, lambda name: None if name in dropped else new_name(name))
        request = (
            "edit",
            digest.hexdigest(),
            to_freeze,
            to_thaw,
            into_group,
            to_reset,
            reset_step,
            sorted(dropped),
            rename_prefix,
        )
        stale = bool(tensors or function or dropped or rename_prefix or reset_step)
        return write_native(result, path, request, options, edited=stale)
