"""The entries of bitsandbytes' optimizers, which may keep state1 and state2 in 8 bits. See core/block_codes.py."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.block_codes import BlockCode, Encoded, SavedBlocks
from megatron_ext.core.dtypes import FLOAT32, UINT8
from megatron_ext.core.geometry import Box
from megatron_ext.core.placement import WHOLE, Block
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, EndToEnd, Stretch
from megatron_ext.core.views import View
from megatron_ext.engine.piecewise import read_checked

_NEST = "__bnb_optimizer_quant_state__"  # recent releases hide their tensors from FSDP under this key
_NESTED_KEYS = re.compile(r"(state|qmap|absmax)[12]|unorm_vec")
_BLOCK_NUMELS = (256, 2048)  # from 0.44, and before
_BOOK_NUMEL = 256


def is_nested(entry: dict[str, Any]) -> bool:
    """Whether an entry has its tensors in a dict of their own."""
    return isinstance(entry.get(_NEST), dict)


def unnested(entry: dict[str, Any]) -> dict[str, Any]:
    """A copy of the entry, as the running optimizer has it."""
    flat = dict(entry)
    if is_nested(entry):
        flat.update(flat.pop(_NEST))
    return flat


def nested(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry as recent releases save it."""
    tensors = {key: value for key, value in entry.items() if _NESTED_KEYS.fullmatch(key)}
    if not tensors:
        return entry
    others = {key: value for key, value in entry.items() if key not in tensors}
    return {**others, _NEST: tensors}


def _book_key(state: str) -> str:
    return state.replace("state", "qmap")


def _scales_key(state: str) -> str:
    return state.replace("state", "absmax")


def take_blocks(entry: dict[str, Any]) -> dict[str, SavedBlocks]:
    """How each 8-bit state of an entry is decoded. Its code book and its scales are taken out of the entry."""
    blocks_by_state = {}
    for state in ("state1", "state2"):
        if blocks := _saved_blocks(entry, state):
            blocks_by_state[state] = blocks
            del entry[_book_key(state)], entry[_scales_key(state)]
    return blocks_by_state


def _saved_blocks(entry: dict[str, Any], state: str) -> SavedBlocks | None:
    codes = as_view(entry.get(state))
    book = as_view(entry.get(_book_key(state)))
    scales = as_view(entry.get(_scales_key(state)))
    if codes is None or book is None or scales is None:
        return None
    if (codes.dtype, book.dtype, scales.dtype) != (UINT8, FLOAT32, FLOAT32) or not codes.contiguous:
        return None
    if book.shape != (_BOOK_NUMEL,):
        return None
    book_values = read_checked(book)
    if not np.all(book_values[:-1] <= book_values[1:]):
        return None
    for block_numel in _BLOCK_NUMELS:
        code = BlockCode(book_values.tobytes(), block_numel)
        if scales.shape == (code.block_count(codes.numel),):
            return SavedBlocks(code, codes, scales)
    return None


def encode(plan: Plan, state: str, codes: View, stretches: Sequence[Stretch], code: BlockCode) -> dict[str, View]:
    """Plans the codes of a target tensor, whose values are `stretches` with zeros between them.

    Gives the code book and the scales, by their keys in the entry.
    """
    block_numel = code.block_numel
    block_count = code.block_count(codes.numel)
    value = {WHOLE: Encoded(EndToEnd(block_count * block_numel, FLOAT32, stretches), code)}

    full_blocks, rest_numel = divmod(codes.numel, block_numel)
    in_full_blocks = Box((0, 0), (full_blocks, block_numel))
    in_last_block = Box((full_blocks, 0), (block_count, rest_numel))
    for box, offset in ((in_full_blocks, 0), (in_last_block, full_blocks * block_numel)):
        plan.place(value, [Block(WHOLE, box, (0, 0))], box.shape, Chain([codes]), offset)

    scales = blank((block_count,), FLOAT32)
    scale_bytes = View(scales.storage, UINT8, 0, (scales.storage.nbytes,), (1,))
    in_scales = Box((0, block_numel), value[WHOLE].shape)
    plan.place(value, [Block(WHOLE, in_scales, (0, 0))], in_scales.shape, Chain([scale_bytes]))
    return {_book_key(state): View.holding(code.book), _scales_key(state): scales}
