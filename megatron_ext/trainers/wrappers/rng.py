"""Fresh generator states for ranks that did not exist, derived from a saved one and so repeatable."""

from __future__ import annotations

import hashlib
import struct
from typing import Any

import numpy as np

from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.dtypes import UINT8
from megatron_ext.core.views import View
from megatron_ext.engine.piecewise import read_checked

_MERSENNE_BYTES = 5056  # torch's CPU generator
_MERSENNE_WORDS = 624
_PHILOX_BYTES = (16, 816)  # its GPU generator, which ends with the seed and the offset


def content(value: Any) -> bytes | None:
    """The bytes of a generator state whose format we know. None for anything else."""
    view = as_view(value)
    if view is None or view.dtype != UINT8 or view.numel not in (_MERSENNE_BYTES, *_PHILOX_BYTES):
        return None
    if view.storage.content:
        return view.storage.content
    return read_checked(view).tobytes()


def reseeded(value: Any, salt: object) -> Any:
    """A state, or a dict or list of them, on a stream of its own for each salt. Anything else stays as it is."""
    if isinstance(value, dict):
        return {key: _reseeded_state(state, salt) for key, state in value.items()}
    if isinstance(value, list):
        return [_reseeded_state(state, salt) for state in value]
    return _reseeded_state(value, salt)


def _reseeded_state(state: Any, salt: object) -> Any:
    old = content(state)
    if old is None:
        return state
    digest = hashlib.sha256(old + repr(salt).encode()).digest()
    if len(old) == _MERSENNE_BYTES:
        new = _mersenne_state(seed=int.from_bytes(digest[:4], "little"))
    else:
        new = _with_philox_seed(old, seed=int.from_bytes(digest[:7], "little"))
    return View.holding(np.frombuffer(new, UINT8))


def _mersenne_state(seed: int) -> bytes:
    """The state that torch.manual_seed(seed) leaves on the CPU."""
    words = [seed]
    for index in range(1, _MERSENNE_WORDS):  # the generator's own seeding
        previous = words[-1]
        words.append((1812433253 * (previous ^ (previous >> 30)) + index) & 0xFFFFFFFF)
    head = struct.pack("<QiiQ", seed, 1, 1, 0)  # torch's fields seed, left, seeded and next
    state = head + struct.pack(f"<{_MERSENNE_WORDS}Q", *words)
    return state.ljust(_MERSENNE_BYTES, b"\0")


def _with_philox_seed(state: bytes, seed: int) -> bytes:
    offset = state[-8:]
    return state[:-16] + seed.to_bytes(8, "little") + offset
