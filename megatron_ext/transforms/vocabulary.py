"""Vocabulary padding, which depends on TP. Padding rows are trained and take part in the softmax."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import Array
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Sliced
from megatron_ext.core.tensors import InMemory, Tensor, cast, with_rows
from megatron_ext.engine import measure
from megatron_ext.engine.reader import Reader


def is_vocabulary(parameter: Parameter) -> bool:
    return isinstance(parameter.placement, Sliced) and parameter.placement.role == "vocabulary"


def padded_size(checkpoint: Checkpoint) -> int | None:
    """None unless all the vocabulary's tensors agree."""
    rows = {p.placement.parts[WHOLE][0] for p in checkpoint.parameters.values() if is_vocabulary(p)}
    return rows.pop() if len(rows) == 1 else None


def with_true_size(checkpoint: Checkpoint, size: int | None) -> Checkpoint:
    """With the number of tokens that the user gave, if it can be right."""
    if size is None:
        return checkpoint
    padded, known = padded_size(checkpoint), checkpoint.vocabulary.tokens
    if padded is None or not 1 <= size <= padded or known not in (None, size):
        found = f"records {known}" if known else f"has {padded} rows" if padded else "has no padded vocabulary"
        raise CheckpointError(f"--vocab-size {size} cannot be right: the checkpoint {found}.")
    return replace(checkpoint, vocabulary=replace(checkpoint.vocabulary, tokens=size))


def can_pad(checkpoint: Checkpoint) -> bool:
    """Whether the trainer would pad this vocabulary to fit any TP degree."""
    return checkpoint.vocabulary.is_padded and padded_size(checkpoint) is not None


def mean_row(tensor: Tensor, rows: int) -> Array:
    """The mean of the first `rows` rows, in float64."""
    total = np.zeros(tensor.shape[1:], np.float64)
    with Reader() as reader:
        for box in measure.windows(Box.whole(tensor.shape).along(0, 0, rows)):
            total[box.within(Box.whole(tensor.shape))[2:]] += tensor.read(reader, box).astype(np.float64).sum(0)
    return total / rows


def with_size(checkpoint: Checkpoint, size: int, mean: bool = False) -> Checkpoint:
    """Rows are cut off the end, or added with zero moments.

    New rows are zero, or the mean row. Its logit is the mean logit, which can never dominate the softmax.
    """
    parameters = dict(checkpoint.parameters)
    for name, parameter in parameters.items():
        if isinstance(place := parameter.placement, Sliced) and is_vocabulary(parameter):
            shape, rest = (size, *place.shape[1:]), {}
            if mean and size > place.shape[0]:
                row = mean_row(parameter.value(parameter.best)[WHOLE], checkpoint.vocabulary.tokens or place.shape[0])
                rows = InMemory(np.broadcast_to(row.astype(parameter.dtype()), shape))
                rest = {state: cast(rows, parameter.dtype(state)) for state in {WEIGHT, parameter.best}}
            values = {s: {WHOLE: with_rows(parameter.value(s)[WHOLE], size, rest.get(s))} for s in parameter.states}
            place = replace(place, shape=shape, sizes=((WHOLE, shape[place.dim]),))
            parameters[name] = replace(parameter.with_values(values), placement=place)
    return replace(checkpoint, parameters=parameters)
