"""For `diff`: a save without all that only describes its layout, which a reshape may change."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from megatron_ext.core.checkpoint import Location
from megatron_ext.formats.comparable import Comparable, Entries, RunState
from megatron_ext.formats.deepspeed import run_state, side_files, steps
from megatron_ext.formats.deepspeed.layout import NATIVE, DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.ranks import CONFIGS
from megatron_ext.formats.deepspeed.target import moment_scale, trainer_args
from megatron_ext.formats.deepspeed.target.generators import TRACKER
from megatron_ext.storage import folders
from megatron_ext.trainers.megatron import trainer_settings
from megatron_ext.trainers.megatron.model import FPDT, WORD_EMBEDDINGS

# The trainer's arguments that the writer changes with the layout.
_LAYOUT_ARGS = (
    *trainer_args.VOCABULARY_AND_PIPELINE,
    "tensor_model_parallel_size",
    "model_parallel_size",
    "pipeline_model_parallel_size",
    "data_parallel_size",
    "transformer_pipeline_model_parallel_size",
    "world_size",
    "rank",
    "local_rank",
    "zero_stage",
    "qkv_layout",
    "moe_expert_parallel_size",
    "enable_expert_tensor_parallelism",
    *trainer_args.CONFIG_COPIES,
)
# Of a model file's keys, the engine's describe the layout, but for those that count the run's progress.
# GPT-NeoX's validation logits follow from the weights, and are one TP rank's slice of the padded vocabulary.
_LAYOUT_KEYS = (*run_state.ENGINE_KEYS, run_state.UNIVERSAL_INFO, "checkpoint_info", "checkpoint_validation_logits")
_PROGRESS_KEYS = ("lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_steps", "global_samples")

# What Megatron and GPT-NeoX keep for each rank by itself.
_PRIVATE_KEYS = ("args", "rng_state", "random_rng_state", "np_rng_state", "torch_rng_state", "cuda_rng_state", TRACKER)

_NEOX_LAYOUT_KEYS = (
    *_LAYOUT_ARGS,
    "pipe_parallel_size",
    "pipe_partition_method",
    "zero_optimization",
    "original_vocab_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "checkpoint_validation_with_forward_pass",
)

# Hidden files, the scripts that DeepSpeed copies in, and GPT-NeoX's configs, which are compared as settings.
_PASSED_OVER = rf"(.*/)?\..*|zero_to_(fp32|torch)\.py|{CONFIGS}/.*"


def _has_scaled_moments(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether its gradients were divided by a loss scale that was never applied. See moment_scale."""
    if checkpoint.format != NATIVE:
        return False
    return moment_scale.is_unscaled(checkpoint, checkpoint.native.zero_stage, checkpoint.native.release)


def _with_true_moments(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    return moment_scale.at_true_size(checkpoint)


def comparable(checkpoint: DeepSpeedCheckpoint) -> Comparable:
    """The checkpoint, with its tensors' roles if Megatron or GPT-NeoX saved it."""
    unscale_moments = _with_true_moments if _has_scaled_moments(checkpoint) else None
    model = checkpoint.native.model
    if model is None:
        return Comparable(checkpoint, unscale_moments=unscale_moments)
    roles = {}
    for name in (*checkpoint.parameters, *checkpoint.aliases):
        if role := trainer_settings.neutral_name(model, name):
            roles[name] = role
    input_embeddings = []
    if not model.tied:
        input_embeddings = [name for name, role in roles.items() if role == WORD_EMBEDDINGS]
    return Comparable(checkpoint, roles, input_embeddings, unscale_moments)


def _is_layout_argument(key: str) -> bool:
    return key in _LAYOUT_ARGS or key.startswith(FPDT)


def _without_layout(model_file: dict[str, Any]) -> Entries:
    entries = {key: value for key, value in model_file.items() if key not in _LAYOUT_KEYS}
    with_counts = run_state.NO_STEPS | model_file
    for key in _PROGRESS_KEYS:
        if with_counts.get(key) is not None:
            entries[key] = with_counts[key]
    if args := run_state.args_of(model_file):
        entries["args"] = {key: value for key, value in args.items() if not _is_layout_argument(key)}
    return entries


def _neox_settings(checkpoint: DeepSpeedCheckpoint) -> Entries | None:
    """GPT-NeoX records most of what its model computes only in its configs. None if the save has none."""
    if not folders.is_folder(checkpoint.location.folder / CONFIGS):
        return None
    return {key: value for key, value in checkpoint.native.args.items() if key not in _NEOX_LAYOUT_KEYS}


def _side_files(location: Location) -> dict[str, Path]:
    """By their names in the tag folder or the save directory."""
    files = side_files.in_tag_folder(location) | side_files.in_save_directory(location)
    return {name: path for name, path in files.items() if not re.fullmatch(_PASSED_OVER, name)}


def _uncut_state(checkpoint: DeepSpeedCheckpoint) -> Entries:
    """Each rank's optimizer as it was saved, if the parameters do not show all of it."""
    optimizer = checkpoint.optimizer
    if optimizer is None or not (optimizer.incomplete or optimizer.losses_if_cut):
        return {}
    return {f"mp_rank_{rank:02d}": list(states) for rank, states in checkpoint.native.zero.as_saved.items()}


def run_state_of(checkpoint: DeepSpeedCheckpoint) -> RunState:
    """The model files' entries, the optimizer's counts, and the files around them."""
    ranks = {}
    for place, model_files in checkpoint.native.ranks.items():
        ranks[place] = [_without_layout(model_file) for model_file in model_files]
    return RunState(
        ranks=ranks,
        private_keys=_PRIVATE_KEYS,
        keys_by_dp_rank=("rng_state",),
        optimizer_steps=steps.optimizer_steps(checkpoint),
        uncut_state=_uncut_state(checkpoint),
        settings=_neox_settings(checkpoint),
        side_files=_side_files(checkpoint.location),
    )
