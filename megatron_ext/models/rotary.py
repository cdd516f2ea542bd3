"""The frequencies of rotary positions: a buffer that some saves hold, and that follows from the architecture."""

from __future__ import annotations

import numpy as np

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.dtypes import Array

BUFFER = "inv_freq"


def frequencies(architecture: Architecture) -> Array:
    """The buffer's values, computed in float32 as the trainers do."""
    width = int(architecture.head_dim * architecture.rotary_fraction)
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    plain = np.asarray(1 / np.float32(architecture.rotary_base) ** exponents)
    scaling = architecture.rotary_scaling
    if scaling is None:
        return plain
    # A wave that fits often into the original context stays. One that fits seldom is stretched by the whole factor.
    turns = scaling.original_max_position_embeddings * plain / (2 * np.pi)
    kept_share = np.interp(turns, (scaling.low_freq_factor, scaling.high_freq_factor), (0, 1))
    return np.asarray(plain * (kept_share + (1 - kept_share) / scaling.factor), np.float32)
