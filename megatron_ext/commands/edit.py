"""edit: changes tensors, names, moments, the step or what is frozen, and may reshape in the same pass."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from megatron_ext.commands import reading, writing
from megatron_ext.commands.mapping import to_array
from megatron_ext.commands.writing import Result
from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Edited
from megatron_ext.core.dtypes import BY_NAME, FLOAT32, Array, as_bytes
from megatron_ext.core.errors import CheckpointError, some, well_formed
from megatron_ext.core.tensors import InMemory, Stored, Tensor, cast
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.reader import Reader
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Format, Target
from megatron_ext.options import EditOptions, PathLike, Patterns, check
from megatron_ext.transforms import edits, optimizer_state, rename, tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
            own, paths = weight_files.read(path, check_crc)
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


@dataclass(frozen=True)
class _Edits:
    """What to do, with every pattern turned into the source's names."""

    new_tensors: dict[str, Tensor]
    computed: list[str]  # those that go through the user's function
    frozen: list[str]
    unfrozen: list[str]
    reset: list[str]  # those whose moments become zero
    dropped: set[str]
    new_name: Callable[[str], str]


def _chosen(checkpoint: Checkpoint, patterns: Patterns) -> list[str]:
    """The parameters that the patterns match, by their own names or by those of their ties."""
    matched = rename.selected(patterns, [*checkpoint.parameters, *checkpoint.aliases])
    owners = dict.fromkeys(checkpoint.aliases.get(name, name) for name in matched)
    return [name for name in owners if name in checkpoint.parameters]


def _edits_for(checkpoint: Checkpoint, new_tensors: dict[str, Tensor], options: EditOptions) -> _Edits:
    names = [*checkpoint.parameters, *checkpoint.aliases, *checkpoint.placeholders]
    reset = options.get("reset_moments") or ()
    wanted = _Edits(
        new_tensors,
        computed=_chosen(checkpoint, options.get("function_of", ".*") if options.get("function") else ()),
        frozen=_chosen(checkpoint, options.get("freeze", ())),
        unfrozen=_chosen(checkpoint, options.get("unfreeze", ())),
        reset=_chosen(checkpoint, ".*" if reset is True else reset),
        dropped=set(rename.selected(options.get("drop", ()), names)),
        new_name=rename.by_prefix(options.get("rename_prefix") or {}, names),
    )
    if both := [name for name in wanted.frozen if name in wanted.unfrozen]:
        raise CheckpointError(f"{some(both)} would be both frozen and unfrozen. Narrow the patterns.")
    if options.get("reset_step") and checkpoint.wrapper:
        raise CheckpointError(
            f"{checkpoint.wrapper.value} keeps counts of its own, so the step cannot be reset. Export the model."
        )
    without_rule = tensor_parallel.without_rule(checkpoint) if checkpoint.topology.tp > 1 else {}
    if unknown := [name for name in wanted.computed if name in without_rule]:
        raise CheckpointError(f"{some(unknown)} cannot be made whole without a rule. Describe it in a --rules file.")
    return wanted


def _merged(checkpoint: Checkpoint, wanted: _Edits, writer: Format, target: Target[EditOptions]) -> Checkpoint:
    """Resolves the replicas. What is replaced or dropped need not agree from rank to rank, nor with its master."""
    remaining = {name: parameter for name, parameter in checkpoint.parameters.items() if name not in wanted.dropped}
    kept_ranks = writer.kept_ranks(replace(checkpoint, parameters=remaining), target)
    replaced = {checkpoint.aliases.get(name, name) for name in wanted.new_tensors}
    gone = replaced | (wanted.dropped - set(checkpoint.aliases.values()))
    parameters = dict(checkpoint.parameters)
    for name in gone & set(parameters):
        parameters[name] = parameters[name].first_copy(keep_moments=name in replaced)
    mismatched = tuple(name for name in checkpoint.mismatched if name not in gone)
    checkpoint = replace(checkpoint, parameters=parameters, mismatched=mismatched)
    return reading.merged(checkpoint, target.options, kept_ranks, made_whole={*replaced, *wanted.computed})


def _with_structure_edited(checkpoint: Checkpoint, wanted: _Edits, options: EditOptions) -> Checkpoint:
    """All edits but those of values."""
    resets_some = wanted.reset and options.get("reset_moments") is not True
    if wanted.frozen or wanted.unfrozen or wanted.dropped or resets_some:  # they go by the names of the entries
        checkpoint = optimizer_state.carried_over(checkpoint)
    if wanted.frozen:
        checkpoint = edits.frozen(checkpoint, wanted.frozen)
    if wanted.unfrozen:
        checkpoint = edits.unfrozen(checkpoint, wanted.unfrozen, options.get("into_group"))
    checkpoint = edits.without_moments(checkpoint, set(wanted.reset))
    if options.get("reset_step"):
        checkpoint = edits.at_step_zero(checkpoint)
    renames = wanted.dropped or options.get("rename_prefix")
    if renames:
        checkpoint = rename.renamed(checkpoint, lambda name: None if name in wanted.dropped else wanted.new_name(name))
    changes_model = renames or wanted.new_tensors or options.get("function") or options.get("reset_step")
    return replace(checkpoint, edited=Edited.MODEL if changes_model else Edited.OPTIMIZER)


def edit(source: PathLike, target: PathLike, **options: Unpack[EditOptions]) -> Result:
    """Writes the save directory `target`. All names and patterns are those of the source.

    Tensors are replaced and go through `function` first. Then come freezing, resetting, dropping and renaming.
    `function(name, array)` gets each whole tensor in `function_of`, in float32. It may change the array in place, or
    return a new one.
    """
    check(options, EditOptions)
    checkpoint, path = writing.open_pair(source, target, options)
    writer, wanted_target = registry.named(registry.NATIVE), Target(path, options)
    new_tensors, files = _replacements(options.get("replace", ()), options.get("check_crc", True))
    wanted = _edits_for(checkpoint, new_tensors, options)
    checkpoint = _merged(checkpoint.also_reading(*files), wanted, writer, wanted_target)
    checkpoint = edits.with_tensors(checkpoint, new_tensors)
    digest = hashlib.sha256()  # of the new values that lie in no file, so that a stopped run is told from another
    for name, tensor in new_tensors.items():
        digest.update(name.encode() + (tensor.array.tobytes() if isinstance(tensor, InMemory) else b""))
    with ExitStack() as stack:
        if function := options.get("function"):
            folder = next(parent for parent in path.parents if parent.is_dir())
            spill = tempfile.NamedTemporaryFile(dir=folder, prefix=f".{path.name}.", suffix=".partial")  # noqa: SIM115
            computed = _computed(checkpoint, wanted.computed, function, stack.enter_context(spill), digest)
            checkpoint = edits.with_tensors(checkpoint, computed)
        checkpoint = _with_structure_edited(checkpoint, wanted, options)
        return writing.write(writer, [checkpoint], wanted_target, f"edit {digest.hexdigest()}")
