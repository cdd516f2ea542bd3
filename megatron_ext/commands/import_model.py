"""import: a transformers model as a checkpoint that a Megatron trainer starts from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, writing
from megatron_ext.commands.writing import Result
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.engine.staging import check_apart
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Hints, Target
from megatron_ext.options import (
    ImportOptions,
    PathLike,
    check,
)
from megatron_ext.storage import hub
from megatron_ext.trainers import model_folder

if TYPE_CHECKING:
    from typing_extensions import Unpack


def import_model(model: PathLike, target: PathLike, **options: Unpack[ImportOptions]) -> Result:
    """Writes the save directory `target` from `model`, a folder or a hub name.

    By default the family's own trainer is chosen, and the model's dtype.
    """
    check(options, ImportOptions)
    arguments.check(options)
    path, folder = writing.target_path(target), hub.locate(model)
    if not (folder / model_folder.CONFIG).is_file():
        raise CheckpointError(f"{folder} has no config.json. Give the folder that save_pretrained wrote.")
    check_apart(path, [], [folder])
    reader = registry.named(registry.HUGGING_FACE)
    with well_formed(folder):
        checkpoint = reader.read(folder, Location(folder), Hints(check_crc=options.get("check_crc", True)))
        checkpoint = reader.by_role(checkpoint)
    return writing.write(registry.named(registry.NATIVE), [checkpoint], Target(path, options), "import")
