"""The whole model that a run stands for: its own weights, those of its base, and its adapter merged in."""

from __future__ import annotations

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.core.parameter import WEIGHT
from megatron_ext.options import ExportOptions
from megatron_ext.storage.files import read_json
from megatron_ext.storage.remote import as_path
from megatron_ext.trainers import base_checks, model_folder, own_config
from megatron_ext.trainers.peft import config as peft_config
from megatron_ext.trainers.peft import merge, saved_adapter
from megatron_ext.trainers.peft import names as peft_names
from megatron_ext.trainers.peft.config import AdapterConfig
from megatron_ext.transforms import base_model, whole_model


def _with_base(checkpoint: Checkpoint, options: ExportOptions, adapter: AdapterConfig | None = None) -> Checkpoint:
    """With the weights that were never saved taken from the base model, if one was given."""
    base = options["base"]
    if not base:
        return checkpoint
    config_path = model_folder.base_config(checkpoint, options["config"], base)
    config = read_json(config_path) if config_path else {}
    if config.get("quantization_config") and options["merge_lora"]:
        raise CheckpointError(f"{config_path} describes a quantised model. Give --base the unquantised one.")
    only_in_adapter_files = saved_adapter.of_all_adapters(checkpoint, adapter)
    with well_formed(as_path(base)):
        base_tensors, base_files = weight_files.read(as_path(base), options["check_crc"])
        completed = base_model.completed(checkpoint, base_tensors, config)
        checkpoint = saved_adapter.with_changed_weights(completed.checkpoint, only_in_adapter_files)
        for name in completed.taken:
            base_model.check_fits_adapter(name, checkpoint.parameters[name].whole(WEIGHT), checkpoint)
        checkpoint = base_checks.with_other_embedding(checkpoint, completed.in_base, completed.saved_through_ties)
        checkpoint = base_checks.with_unsaved_tokens(
            checkpoint, completed.in_base, config, model_folder.base_folder(base)
        )
    return checkpoint.also_reading(*base_files)


def _adapter(checkpoint: Checkpoint, options: ExportOptions) -> AdapterConfig:
    name = peft_names.chosen_adapter(checkpoint, options["adapter"])
    return peft_config.read(checkpoint, name, options["adapter_config"])


def _with_lora_merged(checkpoint: Checkpoint, adapter: AdapterConfig, options: ExportOptions) -> Checkpoint:
    """The plain model that computes what the base does with the adapter."""
    checkpoint = saved_adapter.with_frozen_matrices(checkpoint, adapter)
    checkpoint = merge.ready_for_base(checkpoint, adapter, has_base=bool(options["base"]))
    checkpoint = _with_base(checkpoint, options, adapter)
    whole_model.refuse_gaps(checkpoint, options["allow_missing"])
    with well_formed(adapter.path):
        return merge.merged(checkpoint, adapter)


def completed(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """With all the weights that can be had, and a record of those that cannot."""
    class_ending = ""
    if options["merge_lora"]:
        adapter = _adapter(checkpoint, options)
        class_ending = adapter.class_ending
        checkpoint = _with_lora_merged(checkpoint, adapter, options)
    else:
        checkpoint = _with_base(checkpoint, options)
    if options["exclude_frozen"]:
        return whole_model.without_frozen(checkpoint)

    config_path = model_folder.find_config(checkpoint, options["config"], options["base"])
    if config_path is None or checkpoint.trainer:
        return checkpoint
    is_for_transformers = options["format"] == "hf"
    has_only_bases_config = model_folder.find_config(checkpoint, options["config"], None) is None
    if has_only_bases_config and is_for_transformers:
        with well_formed(config_path):
            return own_config.for_task(checkpoint, read_json(config_path), class_ending)
    if whole_model.may_hide_gaps(checkpoint) and not is_for_transformers:
        return whole_model.with_gaps_from_config(checkpoint, read_json(config_path))
    return checkpoint
