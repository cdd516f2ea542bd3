"""Finds a model that is given as a folder or as a name on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from pathlib import Path

from megatron_ext.core.errors import CheckpointError

# Patterns for what save_pretrained writes.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "*.codes", "tekken.json", "*vocab*.json", "vocab*.txt"),
    *("merges.txt", "dict.txt", "normalizer.json", "emoji.json", "byte_maps.json", "word_*.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")


def locate(model: str | os.PathLike[str], weights: bool = True) -> Path:
    """Without `weights`, only the config and the tokenizer are downloaded."""
    if Path(model).exists():
        return Path(model).absolute()
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(model)) or str(model).endswith(
        (".json", ".safetensors", ".bin")
    ):
        raise CheckpointError(f"{model} does not exist. Give a model's folder, or its name on the Hugging Face hub.")
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise CheckpointError(f"{model} is no folder. To fetch it from the hub, install megatron-ext[hub].") from error
    wanted = ["config.json", "generation_config.json"]
    try:
        if not weights:
            return Path(snapshot_download(str(model), allow_patterns=[*wanted, *TOKENIZER_FILES, *PROCESSOR_FILES]))
        folder = Path(snapshot_download(str(model), allow_patterns=[*wanted, "model*.safetensors", "model.*.json"]))
        if not any(folder.glob("model*.safetensors")):
            snapshot_download(str(model), allow_patterns=["pytorch_model*.bin", "pytorch_model.*.json"])
    except Exception as error:  # the client raises its own errors and those of whichever HTTP library it uses
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CheckpointError(
            f"{model} is no folder, and the hub did not give it ({reason}). Check the name, or download it first."
        ) from error
    return folder
