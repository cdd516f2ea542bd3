"""Helpers for a running DeepSpeed job. They need the `train` extra; docs/training.md describes them."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("megatron_ext.training needs torch and DeepSpeed: install megatron-ext[train].") from error

from megatron_ext.live.drift import measure_drift, sync_replicas
from megatron_ext.live.export import gather_state_dict, save_model
from megatron_ext.live.load import LoadReport, load_checkpoint
from megatron_ext.live.resave import resave_in_new_format
from megatron_ext.live.save import save_checkpoint
from megatron_ext.live.weights import Weights, edit_weights, load_state_dict, map_weights

__all__ = [
    "LoadReport",
    "Weights",
    "edit_weights",
    "gather_state_dict",
    "load_checkpoint",
    "load_state_dict",
    "map_weights",
    "measure_drift",
    "resave_in_new_format",
    "save_checkpoint",
    "save_model",
    "sync_replicas",
]
