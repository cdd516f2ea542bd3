"""export: the whole model as a state_dict, or as a folder for transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from megatron_ext.commands import arguments, export_hf, hf_files, hub, reading, writing
from megatron_ext.commands.options import PathLike, WriteOptions, check
from megatron_ext.commands.writing import Result
from megatron_ext.containers.files import read_json
from megatron_ext.dtypes import FLOAT32, TRAINING_DTYPES, DType, is_float
from megatron_ext.errors import CheckpointError, choices, some
from megatron_ext.formats import hf_names, state_dict
from megatron_ext.formats.checkpoint import Checkpoint, Kind, cast_value
from megatron_ext.formats.modules import Modules, StateDict
from megatron_ext.formats.source import well_formed
from megatron_ext.formats.state_dict import Entry
from megatron_ext.planner.plan import Plan
from megatron_ext.transforms import base_model, rename, retarget, schedule_free, tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack

FORMATS = ("safetensors", "torch", "hf")
DTypeName = Literal["float32", "bfloat16", "float16"]


def dtype_named(name: str) -> DType:
    name = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)
    if name not in TRAINING_DTYPES:
        raise CheckpointError(f"--dtype takes {choices(TRAINING_DTYPES)}, not {name}.")
    return TRAINING_DTYPES[name]


def _refuse_gaps(checkpoint: Checkpoint, allow_missing: bool) -> Checkpoint:
    objects = checkpoint.modules.objects
    if objects and (not allow_missing and any(objects.values())):
        held = some(name for name, holds in objects.items() if holds)
        raise CheckpointError(f"{held} is not a plain tensor, and cannot be exported. Pass --allow-missing to go on.")
    notes = [f"Left out, since they are not tensors: {some(objects)}."] if objects else []
    if checkpoint.missing or checkpoint.excluded is not None:
        which = some(checkpoint.missing, 12) or "the save used exclude_frozen_parameters"
        how = "saved only in part" if checkpoint.placeholders and checkpoint.zero_stage != 3 else "never saved"
        if not allow_missing:
            raise CheckpointError(
                f"Frozen weights were {how}: {which}. "
                "Give the model that training started from with --base, or pass --allow-missing."
            )
        notes.append(f"The result lacks frozen weights that were never saved: {which}.")
    return checkpoint.noting(*notes)


def _with_gaps_from_config(checkpoint: Checkpoint, base: Path | None) -> Checkpoint:
    """Stages 0 and 1 do not record that they left frozen weights out, but a config.json beside them may show it."""
    path = export_hf.find_config(checkpoint, None, base)
    if path is None or checkpoint.missing or checkpoint.excluded is not None or (checkpoint.zero_stage or 0) > 1:
        return checkpoint
    lacking = hf_names.lacking_weights(read_json(path), [*checkpoint.parameters, *checkpoint.aliases])
    return replace(checkpoint, excluded=tuple(lacking)) if lacking else checkpoint


def _entries(checkpoint: Checkpoint, dtype: DType) -> dict[str, Entry]:
    """In the order of the model's state_dict. Integers, packed bytes and float64 (as float32) keep their type."""
    own = {}
    for name, parameter in checkpoint.parameters.items():
        held = parameter.dtype(parameter.best)
        keeps = parameter.packed or not is_float(held) or (dtype == FLOAT32 and held.itemsize > 4)
        own[name] = Entry(
            cast_value(parameter.value(parameter.best), held if keeps else dtype, name), parameter.placement
        )
    order = checkpoint.modules.module.names if checkpoint.modules.module else []
    listed = {checkpoint.aliases.get(name) for name in order}  # the optimizer may have another name for them
    names = dict.fromkeys([*order, *(name for name in own if name not in listed), *checkpoint.aliases])
    found = ((name, checkpoint.aliases.get(name, name)) for name in names)
    return {name: own[source] for name, source in found if source in own}


def _precision_note(checkpoint: Checkpoint, dtype: DType) -> list[str]:
    kept = {n: p for n, p in checkpoint.parameters.items() if p.kind != Kind.BUFFER and p.holds_numbers}
    narrow = [name for name, parameter in kept.items() if parameter.dtype(parameter.best).itemsize < 4]
    if dtype != FLOAT32 or not narrow:
        return []
    return [f"Only 16-bit values exist for {'the whole model' if len(narrow) == len(kept) else some(narrow)}."]


def export(
    source: PathLike,
    target: PathLike,
    *,
    format: Literal["safetensors", "torch", "hf"] = "safetensors",
    dtype: DTypeName = "float32",
    max_shard_size: int = 5 * 10**9,
    strip_prefix: Sequence[str] | str = (),
    rename_prefix: Mapping[str, str] | None = None,
    base: PathLike | None = None,
    allow_missing: bool = False,
    exclude_frozen: bool = False,
    tokenizer: PathLike | None = None,
    config: PathLike | None = None,
    **options: Unpack[WriteOptions],
) -> Result:
    """Writes the folder `target`, with values from the fp32 masters wherever there are any."""
    check(options, WriteOptions)
    arguments.check({"allow_missing": allow_missing, "exclude_frozen": exclude_frozen, "rename_prefix": rename_prefix})
    arguments.check({"max_shard_size": max_shard_size, "base": base, "tokenizer": tokenizer, "config": config})
    if format not in FORMATS:
        raise CheckpointError(f"--format takes {choices(FORMATS)}, not {format}.")
    if format != "hf" and (tokenizer or config):
        raise CheckpointError("--tokenizer and --config go with --format hf.")
    kind, (checkpoint, path) = dtype_named(dtype), writing.open_pair(source, target, options)
    changes = dict.fromkeys([strip_prefix] if isinstance(strip_prefix, str) else strip_prefix, "") | dict(
        rename_prefix or {}
    )
    if format == "hf" and (exclude_frozen or (changes and checkpoint.model)):
        raise CheckpointError(
            "--format hf writes the whole model under transformers' names. Leave the other choices out."
        )
    tensor_parallel.check(checkpoint, 1, "export")
    if schedule_free.in_train_mode(checkpoint):
        checkpoint = schedule_free.for_evaluation(reading.merged(retarget.check_optimizer(checkpoint), options))
    else:
        checkpoint = reading.merged(checkpoint, options, moments=False)
    used: list[Path] = []
    if base_path := (None if base is None else state_dict.whole_model(hub.locate(base))):
        with well_formed(base_path):
            tensors, used = state_dict.read(base_path, options.get("check_crc", True))
        checkpoint = base_model.completed(checkpoint, tensors)
    if exclude_frozen:
        kept = {name: p for name, p in checkpoint.parameters.items() if p.kind != Kind.FROZEN}
        checkpoint = replace(checkpoint, parameters=kept, placeholders={}, excluded=None)
    elif format != "hf" and not checkpoint.model:
        checkpoint = _with_gaps_from_config(checkpoint, base_path)
    checkpoint, plan = _refuse_gaps(checkpoint, allow_missing), Plan()
    notes = _precision_note(checkpoint, kind)
    with well_formed(checkpoint.location.folder):
        if changes:
            new_name = rename.by_prefix(changes, [*checkpoint.parameters, *checkpoint.aliases])
            order = checkpoint.modules.module.names if checkpoint.modules.module else []
            checkpoint = rename.renamed(checkpoint, new_name, Modules(StateDict.of(map(new_name, order))))
        if format == "hf":
            config_path = export_hf.find_config(checkpoint, config, base_path)
            template = read_json(config_path) if config_path else None
            files = hf_files.gather(tokenizer, config_path, export_hf.trainer_folder(checkpoint))
            if checkpoint.model:
                checkpoint = export_hf.without_padding(checkpoint, files)
                entries, settings, more = export_hf.from_megatron(
                    checkpoint, _entries(checkpoint, kind), template, bool(config), files
                )
            else:
                entries, settings, more = export_hf.from_transformers(
                    checkpoint, _entries(checkpoint, kind), template, changes, allow_missing
                )
            notes += more
            ids = hf_files.special_ids(files) if checkpoint.model or tokenizer else {}
            export_hf.write_side_files(plan, settings, kind, files, ids)
            used += [*files.values(), *filter(None, [config_path])]
        else:
            best = {name: replace(p, copies={p.best: p.copies[p.best]}) for name, p in checkpoint.parameters.items()}
            entries = _entries(tensor_parallel.coarsened(replace(checkpoint, parameters=best)), kind)
        state_dict.write(plan, entries, "torch" if format == "torch" else "safetensors", max_shard_size)
    request = ("export", format, kind.name, max_shard_size, changes, allow_missing, exclude_frozen)
    return writing.finish(
        plan, replace(checkpoint, files=(*checkpoint.files, *used)).noting(*notes), path, request, options
    )
