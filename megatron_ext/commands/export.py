"""export: a model or a part of it as a state_dict or a folder for transformers, or its adapter for PEFT."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from megatron_ext.commands import arguments, completion, reading, writing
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
from megatron_ext.trainers import model_folder, own_config
from megatron_ext.trainers.peft import names as peft_names
from megatron_ext.transforms import (
    optimizer_state,
    rename,
    schedule_free,
    selection,
    whole_model,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Who writes each choice of --format.
_WRITERS = {
    "safetensors": registry.STATE_DICT,
    "torch": registry.STATE_DICT,
    "hf": registry.HUGGING_FACE,
    "peft": registry.PEFT,
}


def _is_for_transformers(options: ExportOptions) -> bool:
    return options["format"] == "hf"


def _check_options(options: ExportOptions) -> None:
    arguments.check_choice("format", options["format"])
    is_adapter = options["format"] == "peft"
    if options["config"] and not _is_for_transformers(options):
        raise CheckpointError("--config goes with --format hf.")
    if options["tokenizer"] and not _is_for_transformers(options) and not is_adapter:
        raise CheckpointError("--tokenizer goes with --format hf or peft.")
    if (options["adapter"] or options["adapter_config"]) and not is_adapter and not options["merge_lora"]:
        raise CheckpointError("--adapter and --adapter-config go with --format peft or --merge-lora.")
    if is_adapter and (options["base"] or options["merge_lora"]):
        raise CheckpointError("--format peft writes the adapter alone. For a merged model, use --format hf.")
    if options["merge_lora"] and options["exclude_frozen"]:
        raise CheckpointError("--merge-lora writes the whole model. Leave --exclude-frozen out.")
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
    cuts_known_model = (options["only"] or options["drop"]) and checkpoint.trainer
    if options["exclude_frozen"] or renames_known_model or cuts_known_model:
        raise CheckpointError(
            "--format hf writes the whole model under transformers' names. Leave the other choices out."
        )


def for_evaluation(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """With one value for each weight: the one to run the model with."""
    if not schedule_free.in_train_mode(checkpoint):
        return reading.merged(checkpoint, options, moments=False)
    checkpoint = optimizer_state.carried_over(checkpoint)
    checkpoint = reading.merged(checkpoint, options)
    return schedule_free.for_evaluation(checkpoint)


def _as_model_of_its_own(part: Checkpoint, dropped: list[str], options: ExportOptions) -> Checkpoint:
    """A part of a model, with the names and the config that its own class of transformers has."""
    config_path = model_folder.find_config(part, options["config"], options["base"])
    if config_path is None:
        return part
    config = part.config.settings if part.config else read_json(config_path)
    renaming = options["rename_prefix"] or {}
    stripped = [old for old, new in renaming.items() if not new]
    new_name = rename.by_prefix(renaming, [*renaming, *dropped])
    with well_formed(config_path):
        return own_config.for_part(part, list(map(new_name, dropped)), stripped, config, options["allow_missing"])


def _with_final_names(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """Under the names that the user asked for or, for transformers, a known trainer's model by its roles."""
    with well_formed(checkpoint.location.folder):
        if _is_for_transformers(options) and checkpoint.trainer:
            return registry.format_of(checkpoint).by_role(model_folder.with_config(checkpoint, options["config"]))
        if options["rename_prefix"]:
            new_name = rename.by_prefix(options["rename_prefix"], [*checkpoint.parameters, *checkpoint.aliases])
            return rename.renamed(checkpoint.without_native(), new_name)
    return checkpoint


def _without_other_models(checkpoint: Checkpoint, options: ExportOptions) -> tuple[Checkpoint, ExportOptions]:
    """Drops what lies beside the PEFT model before the merge, since the base may fit that too."""
    drop = options["drop"]
    if isinstance(drop, str):
        drop = [drop]
    others = peft_names.other_models(checkpoint, drop)
    remaining = [pattern for pattern in drop if pattern not in others]
    return selection.without_modules(checkpoint, others), {**options, "drop": remaining}


def _wanted_tensors(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """The tensors that the user has asked for, under the names that they get. Refuses if any of them is missing."""
    if options["format"] == "peft":
        part, dropped = selection.selected(checkpoint, options["only"], options["drop"])
        peft_names.refuse_dropping(part, dropped, options["adapter"])
        return _with_final_names(part, options)
    if options["merge_lora"]:
        checkpoint, options = _without_other_models(checkpoint, options)
    checkpoint = completion.completed(checkpoint, options)
    checkpoint, dropped = selection.selected(checkpoint, options["only"], options["drop"])
    checkpoint = whole_model.refuse_gaps(checkpoint, options["allow_missing"])
    checkpoint = _with_final_names(checkpoint, options)
    if dropped and _is_for_transformers(options):
        return _as_model_of_its_own(checkpoint, dropped, options)
    return checkpoint


def checked_options(options: ExportOptions) -> ExportOptions:
    """Refuses those that do not go together."""
    _check_options(options)
    return _with_stripping_as_renaming(options)


def exported(checkpoint: Checkpoint, destination: Target[ExportOptions], command: str) -> Result:
    """Writes a checkpoint that has one value for each weight."""
    if _is_for_transformers(destination.options):
        _refuse_what_transformers_cannot_load(checkpoint, destination.options)
    options = _with_base_located(destination.options)  # only now, so that no download comes before a refusal
    destination = Target(destination.path, options)
    with ExitStack() as until_written:
        if options["merge_lora"]:  # each worker multiplies small matrices. BLAS's threads on top take ten times the CPU
            until_written.enter_context(threadpool_limits(1, user_api="blas"))
        checkpoint = _wanted_tensors(checkpoint, options)
        laid_out = writing.lay_out(registry.named(_WRITERS[options["format"]]), [checkpoint], destination)
        return writing.run(laid_out, destination, command)


def export(source: PathLike, target: PathLike, **options: Unpack[ExportOptions]) -> Result:
    """Writes the folder `target`, with values from the fp32 masters wherever there are any."""
    options = checked_options(arguments.with_defaults(options, ExportOptions))
    destination = writing.begin(target, options)
    checkpoint = writing.read_source(source, destination)
    writer = registry.named(_WRITERS[options["format"]])
    writer.kept_ranks(checkpoint, destination)  # keeps none, and refuses a model whose shards cannot be merged
    return exported(for_evaluation(checkpoint, options), destination, "export")
