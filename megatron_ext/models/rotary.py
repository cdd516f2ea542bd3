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
    return np.asarray(1 / np.float32(architecture.rotary_base) ** exponents)
