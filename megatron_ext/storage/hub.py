"""Finds a model that is given as a folder or as a name on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from megatron_ext.core.errors import CheckpointError
from megatron_ext.storage import remote

# Patterns for what save_pretrained writes.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
    "*.codes",
    "tekken.json",
    "*vocab*.json",
    "vocab*.txt",
    "merges.txt",
    "dict.txt",
    "normalizer.json",
    "emoji.json",
    "byte_maps.json",
    "word_*.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json", "*_tokenizer/*")
_CONFIG_FILES = ("config.json", "generation_config.json")


def locate(model: str | os.PathLike[str], weights: bool = True) -> Path:
    """The model's path on this machine, after a download if it is a name on the hub.

    Without `weights`, only the config and the tokenizer are downloaded.
    """
    if remote.as_path(model).exists():
        return remote.as_path(model).absolute()
    if not _is_hub_name(str(model)):
        raise CheckpointError(f"{model} does not exist. Give a model's folder, or its name on the Hugging Face hub.")
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise CheckpointError(f"{model} is no folder. To fetch it from the hub, install megatron-ext[hub].") from error
    try:
        if weights:
            return _download_weights(str(model), snapshot_download)
        patterns = [*_CONFIG_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES]
        return Path(snapshot_download(str(model), allow_patterns=patterns))
    except Exception as error:  # the client raises its own errors and those of whichever HTTP library it uses
        raise CheckpointError(
            f"{model} is no folder, and the hub did not give it ({_first_line(error)}). "
            "Check the name, or download it first."
        ) from error


def is_repository(model: str | os.PathLike[str]) -> bool:
    """Whether it is a name of the form 'owner/model', and no path on this machine begins so."""
    owner, slash, _ = str(model).partition("/")
    return bool(slash) and _is_hub_name(str(model)) and not Path(owner).exists()


def _is_hub_name(name: str) -> bool:
    """Whether it has the form 'model' or 'owner/model', and is not plainly a file's name."""
    if name.endswith((".json", ".safetensors", ".bin")):
        return False
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None


def _download_weights(name: str, download: Callable[..., str]) -> Path:
    """Many models have their weights in both formats, so torch's files are fetched only if there are no others."""
    folder = Path(download(name, allow_patterns=[*_CONFIG_FILES, "model*.safetensors", "model.*.json"]))
    if not any(folder.glob("model*.safetensors")):
        download(name, allow_patterns=["pytorch_model*.bin", "pytorch_model.*.json"])
    return folder


def _first_line(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0]
