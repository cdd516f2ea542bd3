"""The folder that save_pretrained writes and from_pretrained loads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint, Location, ModelConfig, Vocabulary
from megatron_ext.core.dtypes import dtype_named
from megatron_ext.core.errors import NotFoundError
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.plan import Plan
from megatron_ext.formats.huggingface import export_hf, hf_files
from megatron_ext.formats.protocol import Hints, KeptRanks, LaidOut, Target
from megatron_ext.models import hf_config, hf_slots
from megatron_ext.options import ExportOptions
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder
from megatron_ext.transforms import tensor_parallel


class HuggingFaceFormat:
    name = "huggingface"

    def find(self, path: Path, tag: str | None) -> Location:
        if not (path / model_folder.CONFIG).is_file() or not weight_files.is_one(path):
            raise NotFoundError(f"{path} holds no transformers model.")
        return Location(path)

    def read(self, path: Path, location: Location, hints: Hints) -> Checkpoint:
        folder = location.folder
        checkpoint = model_folder.read(self.name, folder, hints.check_crc)
        files = [folder / name for name in (model_folder.CONFIG, hf_files.GENERATION) if (folder / name).is_file()]
        return replace(checkpoint, config=ModelConfig(read_json(files[0]), tuple(files))).also_reading(*files)

    def by_role(self, checkpoint: Checkpoint) -> Checkpoint:
        assert checkpoint.config
        family = hf_config.family_of(checkpoint.config.settings)
        architecture = hf_config.to_architecture(checkpoint.config.settings, family)
        tensors = {name: parameter.value(WEIGHT)[WHOLE] for name, parameter in checkpoint.parameters.items()}
        values = hf_slots.read(tensors, architecture, family)
        parameters = {role: Parameter.of_parts(value) for role, value in values.items()}
        vocabulary = Vocabulary(architecture.vocabulary)
        return replace(checkpoint, parameters=parameters, architecture=architecture, vocabulary=vocabulary)

    def kept_ranks(self, checkpoint: Checkpoint, target: Target[ExportOptions]) -> KeptRanks:
        tensor_parallel.check(checkpoint, 1, "export")
        return KeptRanks()

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ExportOptions]) -> LaidOut:
        """Takes a known model by its roles, and any other by the names that transformers gave it."""
        (checkpoint,) = checkpoints
        options, plan = target.options, Plan()
        dtype, tokenizer = dtype_named(options["dtype"]), options.get("tokenizer")
        config_path = model_folder.find_config(checkpoint, options.get("config"), options.get("base"))
        template = read_json(config_path) if config_path else None
        files = hf_files.gather(tokenizer, config_path, export_hf.trainer_folder(checkpoint))
        notes = model_folder.precision_note(checkpoint, dtype)
        if checkpoint.architecture:
            checkpoint = export_hf.without_padding(checkpoint, files)
            named = model_folder.entries(checkpoint, dtype)
            entries, config, more = export_hf.from_roles(
                checkpoint, named, template, bool(options.get("config")), files
            )
        else:
            named = model_folder.entries(checkpoint, dtype)
            changes, allow_missing = options.get("rename_prefix") or {}, options.get("allow_missing", False)
            entries, config, more = export_hf.from_transformers(checkpoint, named, template, changes, allow_missing)
        ids = hf_files.special_ids(files) if checkpoint.architecture or tokenizer else {}
        export_hf.write_side_files(plan, config, dtype, files, ids)
        model_folder.lay_out(entries, "safetensors", options["max_shard_size"], plan)
        checkpoint = checkpoint.also_reading(*files.values(), *filter(None, [config_path]))
        return LaidOut(plan, checkpoint.noting(*notes, *more))


FORMAT = HuggingFaceFormat()
