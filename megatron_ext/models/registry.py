"""Every model family, by its model_type."""

from __future__ import annotations

from importlib import import_module

from megatron_ext.models.family import Family

# Each is a file of families/, which defines its family under the same name in capitals.
# Export takes the first that can express the model.
_MODEL_TYPES = (
    "gpt2",
    "bloom",
    "llama",
    "gpt_neox",
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "mixtral",
    "qwen3_moe",
)


def _load(model_type: str) -> Family:
    module = import_module(f"megatron_ext.models.families.{model_type}")
    family: Family = getattr(module, model_type.upper())
    return family


FAMILIES = {model_type: _load(model_type) for model_type in _MODEL_TYPES}
