"""Fresh generator states for ranks that did not exist, derived from a saved one and so repeatable."""

from __future__ import annotations

import hashlib
import struct
from typing import Any

import numpy as np

from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.dtypes import UINT8
from megatron_ext.core.views import View
from megatron_ext.engine.measure import read_checked

_MERSENNE_BYTES = 5056  # torch's CPU generator
_PHILOX_BYTES = (16, 816)  # its GPU generator, which ends with the seed and the offset


def content(value: Any) -> bytes | None:
    """The bytes of a generator state whose format we know."""
    view = as_view(value)
    if view is None or view.dtype != UINT8 or view.numel not in (_MERSENNE_BYTES, *_PHILOX_BYTES):
        return None
    return view.storage.content or read_checked(view).tobytes()


def reseeded(value: Any, salt: object) -> Any:
    """Every known state in `value` on a stream of its own for each salt. Anything else stays as it is."""
    if isinstance(value, dict):
        return {key: reseeded(inner, salt) if as_view(inner) else inner for key, inner in value.items()}
    if isinstance(value, list):
        return [reseeded(inner, salt) if as_view(inner) else inner for inner in value]
    old = content(value)
    if old is None:
        return value
    digest = hashlib.sha256(old + repr(salt).encode()).digest()
    if len(old) == _MERSENNE_BYTES:
        seed = int.from_bytes(digest[:4], "little")
        words = [seed]
        for index in range(1, 624):  # the generator's own seeding
            words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + index) & 0xFFFFFFFF)
        new = struct.pack("<QiiQ624Q", seed, 1, 1, 0, *words).ljust(_MERSENNE_BYTES, b"\0")
    else:
        new = old[:-16] + digest[:7] + b"\0" + old[-8:]
    return View.holding(np.frombuffer(new, UINT8))
