"""The folder that save_pretrained writes and from_pretrained loads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Location, ModelConfig
from megatron_ext.core.dtypes import dtype_named
from megatron_ext.core.errors import NotFoundError
from megatron_ext.core.plan import Plan
from megatron_ext.formats.huggingface import export_hf, hf_files
from megatron_ext.formats.protocol import Format, Hints, LaidOut, Target
from megatron_ext.formats.weights_alone import WeightsAlone
from megatron_ext.options import ExportOptions
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder, tokenizer_files, transformers_names


class HuggingFaceFormat(WeightsAlone):
    """Weight files with a config.json."""

    name = "huggingface"

    def find(self, path: Path, tag: str | None) -> Location:
        """Takes a folder that has both."""
        if not folders.is_file(path / model_folder.CONFIG) or not weight_files.is_weights_path(path):
            raise NotFoundError(f"{path} holds no transformers model.")
        return Location(path)

    def read(self, path: Path, location: Location, hints: Hints) -> Checkpoint:
        """Reads the names and shapes of the tensors."""
        checkpoint = model_folder.read(self.name, location.folder, hints.check_crc)
        config_path = location.folder / model_folder.CONFIG
        generation_path = location.folder / hf_files.GENERATION
        config_files = [config_path]
        if folders.is_file(generation_path):
            config_files.append(generation_path)
        return replace(checkpoint, config=ModelConfig(tuple(config_files), partial(read_json, config_path)))

    def by_role(self, checkpoint: Checkpoint) -> Checkpoint:
        """Names the tensors as the family in the config says, with fused ones in their parts."""
        return transformers_names.by_role(checkpoint)

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ExportOptions]) -> LaidOut:
        """Plans the folder. Takes a known model by its roles, and any other by the names that transformers gave it."""
        (checkpoint,) = checkpoints
        options = target.options
        dtype = dtype_named(options["dtype"])
        tokenizer = options.get("tokenizer")
        config_path = model_folder.find_config(checkpoint, options.get("config"), options.get("base"))
        template = export_hf.template_of(checkpoint, config_path, options)
        side_files = hf_files.gather(tokenizer, config_path, export_hf.trainer_folder(checkpoint))
        precision_notes = model_folder.precision_note(checkpoint, dtype)

        if checkpoint.architecture:
            checkpoint = export_hf.without_padding(checkpoint, side_files)
            by_role = model_folder.entries(checkpoint, dtype)
            settings = template.settings if template else None
            model = export_hf.from_roles(checkpoint, by_role, settings, bool(options.get("config")), side_files)
        else:
            model = export_hf.from_transformers(checkpoint, model_folder.entries(checkpoint, dtype), template, options)

        special_ids = {}
        if checkpoint.architecture or tokenizer:
            special_ids = tokenizer_files.special_ids(side_files)
        plan = Plan()
        export_hf.write_side_files(plan, model.config, dtype, side_files, special_ids)
        model_folder.lay_out(model.entries, "safetensors", options["max_shard_size"], plan)

        checkpoint = checkpoint.also_reading(*side_files.values())
        if config_path:
            checkpoint = checkpoint.also_reading(config_path)
        return LaidOut(plan, checkpoint.noting(*precision_notes, *model.notes).losing(*model.losses))


FORMAT: Format = HuggingFaceFormat()
