"""The copies of its configs that GPT-NeoX puts into a tag folder, where its own tools read the degrees."""

from __future__ import annotations

import json
import re

from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

SUFFIXES = (".yml", ".yaml", ".json")
_NUMBER = r"\d+"
_TEXT = r"\"[^\"]*\"|'[^']*'|[^\s,}]+"


def updated(config: str, checkpoint: DeepSpeedCheckpoint) -> str:
    """A config with the checkpoint's degrees, padding and partition method. All else stays."""
    config = _with_value(config, "model_parallel_size", _NUMBER, checkpoint.topology.tp)
    stages = checkpoint.topology.pp if checkpoint.native.modules.layers else 0  # 0 builds no PipelineModule
    config = _with_value(config, "pipe_parallel_size", _NUMBER, stages)
    for key in ("make_vocab_size_divisible_by", "padded_vocab_size"):
        size = checkpoint.native.args.get(key)
        if type(size) is int:
            config = _with_value(config, key, _NUMBER, size)
    method = checkpoint.native.args.get("pp_partition_method")
    if isinstance(method, str):
        config = _with_value(config, "pipe_partition_method", _TEXT, method)
    return config


def _with_value(config: str, key: str, old_value_pattern: str, value: int | str) -> str:
    """Replaces a key's value. The key may be in quotes, and may have dashes for its underscores."""
    key_pattern = key.replace("_", "[-_]")
    pattern = rf"\b(?P<key>{key_pattern}[\"']?\s*:\s*)({old_value_pattern})"
    new_value = json.dumps(value)
    return re.sub(pattern, lambda match: match["key"] + new_value, config)
