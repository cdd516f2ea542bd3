"""Keeps one copy of what the heads of many files have in common, such as the client state in each rank's pickle."""

from __future__ import annotations

from megatron_ext.core.output import Content

_BLOCK_BYTES = 256 << 10
_MOST_SHIFT_BYTES = 64 << 10  # how far a rank's own values may move what follows them
_MOST_MODELS = 4


class SharedBytes:
    """Looks for the blocks of each large head in a few earlier heads, which it keeps whole as models."""

    def __init__(self) -> None:
        self._models: list[bytes] = []  # the latest first

    def pieces(self, content: Content) -> list[Content]:
        """The content end to end. If most of it is in an earlier one, those pieces are views of that."""
        if len(content) <= _BLOCK_BYTES or not isinstance(content, bytes):
            return [content]
        for model in self._models:
            if pieces := _pieces_from(model, content):
                return pieces
        self._models = [content, *self._models][:_MOST_MODELS]
        return [content]


def _pieces_from(model: bytes, content: bytes) -> list[Content] | None:
    """None if less than half of the content is found in the model."""
    pieces: list[Content] = []
    own_bytes = 0
    shift = 0
    for start in range(0, len(content), _BLOCK_BYTES):
        block = content[start : start + _BLOCK_BYTES]
        place = start + shift
        if not model.startswith(block, place):
            place = model.find(block, max(0, place - _MOST_SHIFT_BYTES), place + len(block) + _MOST_SHIFT_BYTES)
        if place >= 0:
            pieces.append(memoryview(model)[place : place + len(block)])
            shift = place - start
            continue
        pieces.append(block)
        own_bytes += len(block)
        if 2 * own_bytes > len(content):
            return None
    return pieces
