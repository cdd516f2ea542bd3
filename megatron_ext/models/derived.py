"""Buffers that a model computes from its config as it is built, so that a job has them without loading them."""

from __future__ import annotations

import re

_DERIVED = re.compile(r"(.*\.)?(inv_freq|position_ids|(attn|attention)\.(masked_)?bias)")


def is_derived(name: str) -> bool:
    """Whether a buffer's name is that of rotary frequencies, a causal mask or a range of positions."""
    return _DERIVED.fullmatch(name) is not None
