"""import: a transformers model as a checkpoint that a Megatron trainer starts from."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, writing
from megatron_ext.commands.writing import Result
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.engine.staging import check_apart
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Hints
from megatron_ext.options import ImportOptions, PathLike, values
from megatron_ext.storage import folders, hub
from megatron_ext.trainers import model_folder

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _folder_of(model: PathLike) -> Path:
    """Where the model lies, after a download if it is a name on the hub."""
    arguments.source_path(model)  # refuses what is neither a path nor a name
    folder = hub.locate(values.with_home_expanded(model))
    if not folders.is_file(folder / model_folder.CONFIG):
        raise CheckpointError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")
    return folder


def import_model(model: PathLike, target: PathLike, **options: Unpack[ImportOptions]) -> Result:
    """Writes the save directory `target` from `model`, a folder or a hub name.

    By default the family's own trainer is chosen, and the model's dtype.
    """
    options = arguments.with_defaults(options, ImportOptions)
    destination = writing.begin(target, options)
    reader = registry.named(registry.HUGGING_FACE)
    writer = registry.named(registry.NATIVE)

    folder = _folder_of(model)
    check_apart(destination.path, [], [folder])
    with well_formed(folder):
        checkpoint = reader.read(folder, Location(folder), Hints(check_crc=options["check_crc"]))
        checkpoint = reader.by_role(checkpoint)

    laid_out = writing.lay_out(writer, [checkpoint], destination)
    return writing.run(laid_out, destination, "import")
