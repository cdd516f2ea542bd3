"""adapter_config.json, which has what no tensor shows: above all the scale of each update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from typing import Any

from megatron_ext.core import patterns
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.options import PathLike
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json
from megatron_ext.storage.remote import as_path

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_DEFAULT_ADAPTER = "default"
_CLASS_ENDINGS = {  # by task_type
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


@dataclass(frozen=True)
class AdapterConfig:
    """A LoRA adapter's settings, under PEFT's keys."""

    name: str  # the adapter's, in the job
    path: Path
    settings: Mapping[str, Any]

    @property
    def class_ending(self) -> str:
        """As much of the name of the model's class as the config tells. It may be empty."""
        recorded = (self.settings.get("auto_mapping") or {}).get("base_model_class")
        return str(recorded or _CLASS_ENDINGS.get(str(self.settings.get("task_type")), ""))

    def scale(self, target: str, rank: int) -> float:
        """What the update is multiplied by. `target` is the adapted module or parameter, whose tensors have `rank`."""
        stated_rank = self._number_for(target, "r", "rank_pattern")
        if stated_rank != rank:
            raise CheckpointError(
                f"{self.path} gives {target} the rank {stated_rank:g}, and its tensors have the rank {rank}. "
                "Give this run's own config with --adapter-config."
            )
        alpha = self._number_for(target, "lora_alpha", "alpha_pattern")
        if self.settings.get("use_rslora"):
            return alpha / sqrt(rank)
        return alpha / rank

    def _number_for(self, target: str, key: str, patterns_key: str) -> float:
        """The first pattern counts that matches all of the name, or all of it after a dot."""
        number = self.settings.get(key)
        for pattern, its_number in (self.settings.get(patterns_key) or {}).items():
            if patterns.matches(rf"(.*\.)?({pattern})", target):
                number = its_number
                break
        if isinstance(number, bool) or not isinstance(number, (int, float)):
            raise CheckpointError(f"{self.path} gives no number as {key}. Give the config that PEFT saved.")
        return number


def saved_folder(checkpoint: Checkpoint, adapter: str) -> Path | None:
    """Where the job has saved this adapter with PEFT's own code, as Trainer does beside each checkpoint."""
    for folder in (checkpoint.location.folder, checkpoint.location.save):
        if folder is None:
            continue
        its_folder = folder if adapter == _DEFAULT_ADAPTER else folder / adapter
        if folders.is_file(its_folder / CONFIG):
            return its_folder
    return None


def read(checkpoint: Checkpoint, adapter: str, given: PathLike | None) -> AdapterConfig:
    """The user's config, or else the one beside the checkpoint."""
    place = saved_folder(checkpoint, adapter) if given is None else as_path(given)
    if place is None:
        raise CheckpointError(
            f"There is no {CONFIG} with the checkpoint, and only that tells lora_alpha. Write it with "
            "LoraConfig(...).save_pretrained(FOLDER), and give --adapter-config FOLDER."
        )
    path = place / CONFIG if folders.is_folder(place) else place
    settings = read_json(path)
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(
            f"{path} has the peft_type {settings.get('peft_type')}, and only LORA is supported. "
            "--format safetensors gives the tensors under the job's names."
        )
    return AdapterConfig(adapter, path, settings)
