"""export: the whole model as a state_dict, or as a folder for transformers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, reading, writing
from megatron_ext.commands.writing import Result
from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import dtype_named
from megatron_ext.core.errors import CheckpointError, choices, well_formed
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Target
from megatron_ext.options import (
    EXPORT_DEFAULTS,
    ExportOptions,
    PathLike,
    check,
)
from megatron_ext.storage import hub
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder
from megatron_ext.transforms import base_model, optimizer_state, rename, schedule_free, whole_model

if TYPE_CHECKING:
    from typing_extensions import Unpack


_FORMATS = {"safetensors": registry.STATE_DICT, "torch": registry.STATE_DICT, "hf": registry.HUGGING_FACE}


def _settled(given: ExportOptions) -> ExportOptions:
    """With the defaults, and with every prefix to strip among those to rename."""
    options: ExportOptions = {**EXPORT_DEFAULTS, **given}
    arguments.check(options)
    if options["format"] not in _FORMATS:
        raise CheckpointError(f"--format takes {choices(_FORMATS)}, not {options['format']}.")
    if options["format"] != "hf" and (options.get("tokenizer") or options.get("config")):
        raise CheckpointError("--tokenizer and --config go with --format hf.")
    dtype_named(options["dtype"])
    stripped = options.pop("strip_prefix", ())
    changes = dict.fromkeys([stripped] if isinstance(stripped, str) else stripped, "")
    options["rename_prefix"] = changes | dict(options.get("rename_prefix") or {})
    return options


def _for_evaluation(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """With one value for each weight: the one to run the model with."""
    if schedule_free.in_train_mode(checkpoint):
        return schedule_free.for_evaluation(reading.merged(optimizer_state.carried_over(checkpoint), options))
    return reading.merged(checkpoint, options, moments=False)


def _whole(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """With the weights that were never saved taken from the base model. Refuses if any are still missing."""
    if base := options.get("base"):
        with well_formed(Path(base)):
            tensors, files = weight_files.read(Path(base), options.get("check_crc", True))
        checkpoint = base_model.completed(checkpoint, tensors).also_reading(*files)
    if options.get("exclude_frozen"):
        checkpoint = whole_model.without_frozen(checkpoint)
    elif options["format"] != "hf" and whole_model.may_hide_gaps(checkpoint):
        config = model_folder.find_config(checkpoint, None, base)
        if config:
            checkpoint = whole_model.with_gaps_from_config(checkpoint, read_json(config))
    return whole_model.refuse_gaps(checkpoint, options.get("allow_missing", False))


def _named(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """Under the names that the user asked for or, for transformers, a known trainer's model by its roles."""
    if options["format"] == "hf" and checkpoint.trainer:
        return registry.named(checkpoint.format).by_role(checkpoint)
    if changes := options["rename_prefix"]:
        new_name = rename.by_prefix(changes, [*checkpoint.parameters, *checkpoint.aliases])
        return rename.renamed(checkpoint.without_native(), new_name)
    return checkpoint


def export(source: PathLike, target: PathLike, **given: Unpack[ExportOptions]) -> Result:
    """Writes the folder `target`, with values from the fp32 masters wherever there are any."""
    check(given, ExportOptions)
    options = _settled(given)
    checkpoint, path = writing.open_pair(source, target, options)
    if options["format"] == "hf" and (
        options.get("exclude_frozen") or (options["rename_prefix"] and checkpoint.trainer)
    ):
        raise CheckpointError(
            "--format hf writes the whole model under transformers' names. Leave the other choices out."
        )
    writer, wanted = registry.named(_FORMATS[options["format"]]), Target(path, options)
    writer.kept_ranks(checkpoint, wanted)
    checkpoint = _for_evaluation(checkpoint, options)
    if base := options.get("base"):
        options["base"] = weight_files.whole_model(hub.locate(base))
    checkpoint = _whole(checkpoint, options)
    with well_formed(checkpoint.location.folder):
        checkpoint = _named(checkpoint, options)
    return writing.write(writer, [checkpoint], wanted, "export")
