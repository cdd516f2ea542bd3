"""import: a transformers model as a checkpoint that a Megatron trainer starts from."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, cast

from megatron_ext.commands import arguments, writing
from megatron_ext.commands.writing import Result
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.engine.staging import check_apart
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Hints, Target
from megatron_ext.models import hf_config
from megatron_ext.options import ImportOptions, PathLike, values
from megatron_ext.storage import folders, hub
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.megatron import choice
from megatron_ext.trainers.megatron.model import MEGATRON_CORE, TRAINERS

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DEEPSPEEDS = ("zero_stage", "for_deepspeed", "pp_partition_method", "qkv_layout")  # options that rule out the other


def _folder_of(model: PathLike, options: ImportOptions, weights: bool) -> Path:
    """Where the model lies, after a download if it is a name on the hub."""
    arguments.source_path(model, options)  # refuses what is neither a path nor a name
    folder = hub.locate(values.with_home_expanded(model), weights)
    if not folders.is_file(folder / model_folder.CONFIG):
        raise CheckpointError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")
    return folder


def _trainer_for(folder: Path, options: ImportOptions, writer_name: str | None) -> str:
    """The user's, or else one that can run the model. The config alone decides, and refuses what none can."""
    with well_formed(folder):
        config = read_json(folder / model_folder.CONFIG)
        family = hf_config.family_of(config)
        architecture = hf_config.to_architecture(config, family)
    names = family.shapes(architecture)
    adds_biases = options["add_zero_biases"]

    trainer: str | None = options["trainer"]
    if trainer is None:
        is_for_deepspeed = writer_name == registry.NATIVE or any(options.get(key) is not None for key in _DEEPSPEEDS)
        candidates = [each for each in (family.trainer, *TRAINERS) if each != MEGATRON_CORE or not is_for_deepspeed]
        trainer = choice.able_trainer(architecture, names, candidates, adds_biases)
    choice.refuse_inexpressible(architecture, names, trainer, adds_biases)
    return trainer


def imported(model: PathLike, destination: Target[ImportOptions], writer_name: str | None) -> Result:
    """Writes a model for a trainer, in the given format or else in the chosen trainer's."""
    trainer = _trainer_for(_folder_of(model, destination.options, weights=False), destination.options, writer_name)
    writer = registry.format_of_trainer(trainer)
    options = cast(ImportOptions, {**destination.options, "trainer": trainer})
    arguments.refuse_unused(options, writer.options, f"the {trainer} trainer")

    folder = _folder_of(model, options, weights=True)
    check_apart(destination.path, [], [folder])
    reader = registry.named(registry.HUGGING_FACE)
    with well_formed(folder):
        checkpoint = reader.read(folder, Location(folder), Hints(check_crc=options["check_crc"]))
        checkpoint = reader.by_role(checkpoint)
    destination = Target(destination.path, options)
    return writing.run(writing.lay_out(writer, [checkpoint], destination), destination, "import")


def import_model(model: PathLike, target: PathLike, **options: Unpack[ImportOptions]) -> Result:
    """Writes the save directory `target` from `model`, a folder or a hub name.

    By default it is for the family's own trainer if that can run the model, and in the model's dtype.
    """
    options = arguments.with_defaults(options, ImportOptions)
    return imported(model, writing.begin(target, options), writer_name=None)
