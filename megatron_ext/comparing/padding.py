"""Whether vocabulary rows that only one checkpoint has are mere padding.

Padding rows take part in the softmax. The mean row can never dominate it, and training pushes the logits of padding
down. Any other row may ruin the loss: a zero row does wherever the real logits lie far below zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron_ext.core.differences import DifferenceKind
from megatron_ext.core.dtypes import BFLOAT16, Array, epsilon
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import Parameter
from megatron_ext.engine.piecewise import WINDOW
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.comparable import Comparable
from megatron_ext.transforms import vocabulary


@dataclass(frozen=True)
class _ExtraRows:
    """The rows of a parameter from `first_row` on."""

    parameter: Parameter
    first_row: int
    reader: Reader

    def _blocks(self, state: str) -> Iterator[Array]:
        """Whole rows, a window at a time, each row flattened."""
        tensor = self.parameter.whole(state)
        rows = tensor.shape[0]
        rows_in_block = max(1, WINDOW * rows // max(1, tensor.numel))
        for start in range(self.first_row, rows, rows_in_block):
            stop = min(start + rows_in_block, rows)
            self.reader.recycle()
            block = tensor.read(self.reader, Box.whole(tensor.shape).along(0, start, stop))
            yield block.astype(np.float64).reshape(len(block), -1)

    def are_zero(self, state: str) -> bool:
        return not any(block.any() for block in self._blocks(state))

    def were_trained(self) -> bool:
        return not all(self.are_zero(state) for state in self.parameter.moments)

    def include_zero_row(self) -> bool:
        for block in self._blocks(self.parameter.best):
            row_has_values = block.any(axis=1)
            if not row_has_values.all():
                return True
        return False

    def are_mean_of(self, averaged_rows: int) -> bool:
        """Whether each is the mean of the first rows, to the precision of the 16-bit weights that it was rounded to."""
        best = self.parameter.best
        mean = vocabulary.mean_row(self.parameter.whole(best), averaged_rows).reshape(-1)
        tolerance = epsilon(BFLOAT16) * np.abs(mean).max(initial=0)
        return all((np.abs(block - mean) <= tolerance).all() for block in self._blocks(best))


def why_rows_matter(
    side: Comparable, name: str, shared_rows: int, tokens: int | None, reader: Reader
) -> DifferenceKind | None:
    """Why the rows of `name` after the first `shared_rows` make this another model. None if they do not.

    `tokens` is the true size of the vocabulary, if either side knows it.
    """
    if tokens and tokens > shared_rows:
        return DifferenceKind.TOKEN_ROWS
    gives_logits = name not in side.input_embeddings
    if tokens and not gives_logits:
        return None  # no token looks them up

    parameter = side.checkpoint.parameters[name]
    rows = _ExtraRows(parameter, shared_rows, reader)
    were_trained = rows.were_trained()
    if not were_trained:
        # New rows are the mean of the tokens' rows where their number was known, and else of all the old rows.
        averaged_rows = {shared_rows, tokens or shared_rows}
        if any(rows.are_mean_of(count) for count in averaged_rows):
            return None
        if not gives_logits and rows.are_zero(parameter.best):
            return None
    if gives_logits and rows.include_zero_row():
        return DifferenceKind.ZERO_ROWS
    if not tokens:
        return DifferenceKind.POSSIBLE_TOKEN_ROWS
    if parameter.moments and not were_trained:
        return DifferenceKind.UNTRAINED_ROWS
    return None
