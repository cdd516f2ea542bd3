"""export: the whole model as a state_dict, or as a folder for transformers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, reading, writing
from megatron_ext.commands.writing import Result
from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import dtype_named
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Target
from megatron_ext.options import ExportOptions, PathLike
from megatron_ext.storage import hub
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder
from megatron_ext.transforms import base_model, optimizer_state, rename, schedule_free, whole_model

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Who writes each choice of --format.
_WRITERS = {"safetensors": registry.STATE_DICT, "torch": registry.STATE_DICT, "hf": registry.HUGGING_FACE}


def _is_for_transformers(options: ExportOptions) -> bool:
    return options["format"] == "hf"


def _check_options(options: ExportOptions) -> None:
    arguments.check_choice("format", options["format"])
    if not _is_for_transformers(options) and (options["tokenizer"] or options["config"]):
        raise CheckpointError("--tokenizer and --config go with --format hf.")
    dtype_named(options["dtype"])  # refuses any other name


def _with_stripping_as_renaming(options: ExportOptions) -> ExportOptions:
    """To strip a prefix is to rename it to nothing."""
    prefixes = options["strip_prefix"]
    if isinstance(prefixes, str):
        prefixes = [prefixes]
    renaming = dict.fromkeys(prefixes, "")
    renaming.update(options["rename_prefix"] or {})
    return {**options, "strip_prefix": (), "rename_prefix": renaming}


def _with_base_located(options: ExportOptions) -> ExportOptions:
    """With `base` as the path of a whole model, after a download if it is a name on the hub."""
    if not options["base"]:
        return options
    return {**options, "base": weight_files.whole_model(hub.locate(options["base"]))}


def _refuse_what_transformers_cannot_load(checkpoint: Checkpoint, options: ExportOptions) -> None:
    renames_known_model = options["rename_prefix"] and checkpoint.trainer
    if options["exclude_frozen"] or renames_known_model:
        raise CheckpointError(
            "--format hf writes the whole model under transformers' names. Leave the other choices out."
        )


def _for_evaluation(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """With one value for each weight: the one to run the model with."""
    if not schedule_free.in_train_mode(checkpoint):
        return reading.merged(checkpoint, options, moments=False)
    checkpoint = optimizer_state.carried_over(checkpoint)
    checkpoint = reading.merged(checkpoint, options)
    return schedule_free.for_evaluation(checkpoint)


def _completed(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """With the weights that were never saved taken from the base model. Refuses if any are still missing."""
    base = options["base"]
    if base:
        with well_formed(Path(base)):
            base_tensors, base_files = weight_files.read(Path(base), options["check_crc"])
        checkpoint = base_model.completed(checkpoint, base_tensors).also_reading(*base_files)

    if options["exclude_frozen"]:
        checkpoint = whole_model.without_frozen(checkpoint)
    elif not _is_for_transformers(options) and whole_model.may_hide_gaps(checkpoint):
        config_path = model_folder.find_config(checkpoint, None, base)
        if config_path:
            checkpoint = whole_model.with_gaps_from_config(checkpoint, read_json(config_path))
    return whole_model.refuse_gaps(checkpoint, options["allow_missing"])


def _with_final_names(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """Under the names that the user asked for or, for transformers, a known trainer's model by its roles."""
    with well_formed(checkpoint.location.folder):
        if _is_for_transformers(options) and checkpoint.trainer:
            reader = registry.named(checkpoint.format)
            return reader.by_role(checkpoint)
        if options["rename_prefix"]:
            new_name = rename.by_prefix(options["rename_prefix"], [*checkpoint.parameters, *checkpoint.aliases])
            return rename.renamed(checkpoint.without_native(), new_name)
    return checkpoint


def export(source: PathLike, target: PathLike, **options: Unpack[ExportOptions]) -> Result:
    """Writes the folder `target`, with values from the fp32 masters wherever there are any."""
    options = arguments.with_defaults(options, ExportOptions)
    _check_options(options)
    options = _with_stripping_as_renaming(options)
    destination = writing.begin(target, options)
    writer = registry.named(_WRITERS[options["format"]])

    checkpoint = writing.read_source(source, destination)
    if _is_for_transformers(options):
        _refuse_what_transformers_cannot_load(checkpoint, options)
    writer.kept_ranks(checkpoint, destination)  # keeps none, and refuses a model whose shards cannot be merged

    checkpoint = _for_evaluation(checkpoint, options)
    options = _with_base_located(options)  # only now, so that no download comes before the refusals above
    checkpoint = _completed(checkpoint, options)
    checkpoint = _with_final_names(checkpoint, options)

    destination = Target(destination.path, options)
    laid_out = writing.lay_out(writer, [checkpoint], destination)
    return writing.run(laid_out, destination, "export")
