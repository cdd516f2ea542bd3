"""Reads the configuration files that GPT-NeoX copies into a tag folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_text

# The files hold only what differs from NeoX's defaults. Without them, none of these may be assumed.
_DEFAULTS = {
    "gpt_j_residual": False,
    "pos_emb": "learned",
    "rotary_pct": 1.0,
    "rotary_emb_base": 10000,
    "norm": "layernorm",
    "rms_norm_epsilon": 1e-8,
    "activation": "gelu",
    "bias_gelu_fusion": False,
}
_NEOX_VERSION_2 = (0, 8, 0)  # of its DeepSpeed. DeeperSpeed 0.3.15 goes with NeoX version 1


def read(configs_folder: Path, release: Release) -> dict[str, Any]:
    """The settings of all files in the folder, over NeoX's defaults. Empty if there are none."""
    if not folders.is_folder(configs_folder):
        return {}
    settings: dict[str, Any] = {}
    for path in folders.files_under(configs_folder):
        if path.suffix in (".yml", ".yaml", ".json"):
            settings.update(_settings_in(path))
    if not settings:
        return {}
    head_parallelism = "column" if release.since(_NEOX_VERSION_2) else "row"
    return {**_DEFAULTS, "output_layer_parallelism": head_parallelism, **settings}


def _settings_in(path: Path) -> dict[str, Any]:
    import yaml  # slow to import, and only NeoX needs it

    try:
        text = read_text(path)
        content = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise CheckpointError(f"Cannot parse {path}: {error}. Mend it, or move it away.") from error
    if not isinstance(content, dict):
        return {}
    return {str(key).replace("-", "_"): value for key, value in content.items()}
