"""convert: a run for another trainer. reshape, to-universal and import are its special cases."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from megatron_ext.commands import arguments, reading, writing
from megatron_ext.commands.export import export
from megatron_ext.commands.import_model import imported
from megatron_ext.commands.writing import Result
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, NotFoundError, choices, well_formed
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Format, KeptRanks, Target
from megatron_ext.options import ConvertOptions, ExportOptions, ImportOptions, PathLike, keywords
from megatron_ext.storage import hub
from megatron_ext.trainers import model_folder, transformers_names
from megatron_ext.trainers.megatron.model import MEGATRON_CORE, TRAINERS
from megatron_ext.transforms import tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Who writes each choice of --to.
_WRITERS = {
    "deepspeed": registry.NATIVE,
    "universal": registry.UNIVERSAL,
    "megatron-core": registry.MEGATRON_CORE,
    "dcp": registry.DCP,
    "torch": registry.TORCH,
    "hf": registry.HUGGING_FACE,
}


def described(writer: Format) -> str:
    """A format as a refusal names it."""
    (word,) = [word for word, name in _WRITERS.items() if name == writer.name]
    return f"the format '{word}'"


def _by_role(portable: Checkpoint, config: PathLike | None) -> Checkpoint:
    """A trainer with names of its own knows their roles. Any other run has those of transformers."""
    checkpoint = model_folder.with_config(portable, config)
    if checkpoint.trainer:
        checkpoint = registry.format_of(checkpoint).by_role(checkpoint)
    if checkpoint.architecture is None:
        checkpoint = transformers_names.by_role(checkpoint)
    return checkpoint.without_native()


def for_writer(checkpoint: Checkpoint, writer: Format, destination: Target) -> Checkpoint:
    """With one value for each tensor and, if it is not the writer's own, free of the source's format.

    A run gets the target's names where it goes to or from one of the Megatron trainers. Any other keeps its own.
    """
    options = destination.options
    trainer = options.get("trainer")
    if writer.is_own(checkpoint) and (trainer is None or TRAINERS[trainer] == checkpoint.trainer):
        arguments.refuse_unused(options, set(writer.options) - {"add_zero_biases", "config"}, "the run's own trainer")
        return reading.merged(checkpoint, options, writer.kept_ranks(checkpoint, destination))

    tensor_parallel.check(checkpoint, 1, "convert")
    checkpoint = reading.merged(checkpoint, options, KeptRanks())
    with well_formed(checkpoint.location.folder):
        portable = registry.format_of(checkpoint).portable(checkpoint)
        if trainer is None and checkpoint.trainer not in TRAINERS.values():
            return portable.without_native()
        by_role = _by_role(portable, options.get("config"))
        return by_role if writer.takes_roles else transformers_names.from_roles(by_role)


def converted(source: PathLike, destination: Target, writer_name: str | None, command: str) -> Result:
    """Reads a run, and writes it in a format: by default, in the one in which its own trainer loads it."""
    first = writing.read_source(source, destination)
    writer = registry.named(writer_name) if writer_name else registry.format_to_resume(first)
    arguments.refuse_unused(destination.options, writer.options, described(writer))

    others = []
    if writer.takes_several_models and writer.is_own(first):  # then all are taken, and the user need not choose
        others = reading.other_engines(first, destination.options)
        first = replace(first, other_engines=())
    checkpoints = [for_writer(checkpoint, writer, destination) for checkpoint in (first, *others)]
    laid_out = writing.lay_out(writer, checkpoints, destination)
    return writing.run(laid_out, destination, command)


def _is_model_alone(source: PathLike, options: ConvertOptions) -> bool:
    """Whether the source is a transformers model that no run saved, be it here or on the hub."""
    if hub.is_repository(source):
        return True
    try:
        its_format, _ = registry.find(arguments.source_path(source, options), options["tag"])
    except NotFoundError:
        return False
    return its_format.name == registry.HUGGING_FACE


def _only(options: ConvertOptions, taken: Collection[str], target: str) -> Any:
    """The options for a command that takes only some of them. Refuses any other that was given."""
    arguments.refuse_unused(options, taken, target)
    return {keyword: value for keyword, value in options.items() if keyword in taken}


def convert(source: PathLike, target: PathLike, **options: Unpack[ConvertOptions]) -> Result:
    """Writes `target` for the trainer that `to` names, with the optimizer's state and the rest of the run."""
    options = arguments.with_defaults(options, ConvertOptions)
    if options["to"] is None:
        raise CheckpointError(f"Say what to convert to: --to {choices(keywords.by_keyword()['to'].choices)}.")
    arguments.check_choice("to", options["to"])
    writer_name = _WRITERS[cast(str, options["to"])]

    if writer_name == registry.HUGGING_FACE:
        return export(source, target, format="hf", **_only(options, ExportOptions.__annotations__, "'--to hf'"))

    if options["trainer"] is not None:
        arguments.check_choice("trainer", options["trainer"])
    if writer_name == registry.MEGATRON_CORE:
        options["trainer"] = options["trainer"] or MEGATRON_CORE
    if options["trainer"] and registry.format_of_trainer(options["trainer"]).name != writer_name:
        raise CheckpointError(f"The {options['trainer']} trainer does not load '--to {options['to']}'. Leave one out.")
    if writer_name in (registry.NATIVE, registry.MEGATRON_CORE) and _is_model_alone(source, options):
        importing = _only(options, ImportOptions.__annotations__, "a model alone")
        return imported(source, writing.begin(target, arguments.with_defaults(importing, ImportOptions)), writer_name)
    return converted(source, writing.begin(target, options), writer_name, "convert")
