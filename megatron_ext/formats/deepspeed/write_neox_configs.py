"""The copies of its configs that GPT-NeoX puts into a tag folder, where its own tools read the degrees."""

from __future__ import annotations

import json
import re

from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

SUFFIXES = (".yml", ".yaml", ".json")
_NUMBER = rb"\d+"
_TEXT = rb"\"[^\"]*\"|'[^']*'|[^\s,}]+"


def updated(config: bytes, checkpoint: DeepSpeedCheckpoint) -> bytes:
    """A config with the checkpoint's degrees, padding and partition method. Every other byte stays."""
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


def _with_value(config: bytes, key: str, old_value_pattern: bytes, value: int | str) -> bytes:
    """Replaces a key's value. The key may be in quotes, and may have dashes for its underscores."""
    key_pattern = key.replace("_", "[-_]").encode()
    pattern = rb"\b(?P<key>%s[\"']?\s*:\s*)(%s)" % (key_pattern, old_value_pattern)
    new_value = json.dumps(value).encode()
    return re.sub(pattern, lambda match: match["key"] + new_value, config)
