"""Whether vocabulary rows that only one checkpoint has are mere padding.

Padding rows take part in the softmax. The mean row can never dominate it, and training pushes the logits of padding
down. Any other row may ruin the loss: a zero row does wherever the real logits lie far below zero.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from megatron_ext.core.dtypes import BFLOAT16, Array, epsilon
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import Tensor
from megatron_ext.engine.measure import WINDOW
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.trainers.megatron.model import WORD_EMBEDDINGS
from megatron_ext.transforms import vocabulary


def _rows_from(tensor: Tensor, first_row: int, reader: Reader) -> Iterator[Array]:
    """In blocks of whole rows, each row flattened."""
    rows = tensor.shape[0]
    step = max(1, WINDOW * rows // max(1, tensor.numel))
    for start in range(first_row, rows, step):
        reader.recycle()
        block = tensor.read(reader, Box.whole(tensor.shape).along(0, start, min(start + step, rows)))
        yield block.astype(np.float64).reshape(len(block), -1)


def _are_mean(tensor: Tensor, first_row: int, averaged_rows: int, reader: Reader) -> bool:
    """To the precision of 16-bit weights, to which new rows are rounded."""
    mean = vocabulary.mean_row(tensor, averaged_rows).reshape(-1)
    tolerance = epsilon(BFLOAT16) * np.abs(mean).max(initial=0)
    return all((np.abs(block - mean) <= tolerance).all() for block in _rows_from(tensor, first_row, reader))


def _have_moments(parameter: Parameter, first_row: int, reader: Reader) -> bool:
    for state in parameter.moments:
        if any(block.any() for block in _rows_from(parameter.whole(state), first_row, reader)):
            return True
    return False


def _have_zero_row(tensor: Tensor, first_row: int, reader: Reader) -> bool:
    return any(not block.any(axis=1).all() for block in _rows_from(tensor, first_row, reader))


def _gives_logits(checkpoint: DeepSpeedCheckpoint, name: str) -> bool:
    model = checkpoint.native.model
    return model is None or model.tied or model.naming.canonical(name) != WORD_EMBEDDINGS


def why_rows_matter(
    checkpoint: DeepSpeedCheckpoint, name: str, shared_rows: int, true_size: int | None, reader: Reader
) -> str | None:
    """Why the rows of `name` after the first `shared_rows` make this another model. None if they do not."""
    if true_size and true_size > shared_rows:
        return f"the vocabulary has {true_size} tokens"
    gives_logits = _gives_logits(checkpoint, name)
    if true_size and not gives_logits:
        return None
    parameter = checkpoint.parameters[name]
    tensor = parameter.whole(parameter.best)
    trained = _have_moments(parameter, shared_rows, reader)
    counts = {shared_rows, true_size or shared_rows}
    if not trained and any(_are_mean(tensor, shared_rows, count, reader) for count in counts):
        return None
    if not gives_logits and not trained and not any(b.any() for b in _rows_from(tensor, shared_rows, reader)):
        return None
    if gives_logits and _have_zero_row(tensor, shared_rows, reader):
        return "zero rows change the loss"
    if not true_size:
        return "they may be tokens (if they are padding, give --vocab-size)"
    if parameter.moments and not trained:
        return "they are neither trained padding nor the mean row, which changes the loss"
    return None
