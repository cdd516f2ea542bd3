"""Vocabulary padding, which depends on TP. Padding rows are trained and take part in the softmax."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import Array
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box, with_dim
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Sliced, with_shape
from megatron_ext.core.tensors import InMemory, Mosaic, Tensor, Transposed, Value, Zeros, cast, with_rows
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.transforms.optimizer_state import WEIGHT_LIKE_STATES

MOST_ROWS = (1 << 31) - 1


def is_vocabulary(parameter: Parameter) -> bool:
    """Whether it has a row for each token, as an embedding or an output layer has."""
    return isinstance(parameter.placement, Sliced) and parameter.placement.role == "vocabulary"


def padded_size(checkpoint: Checkpoint) -> int | None:
    """The vocabulary's rows, padding included. None unless all its tensors agree."""
    row_counts = set()
    for parameter in checkpoint.parameters.values():
        if is_vocabulary(parameter):
            row_counts.add(parameter.placement.parts[WHOLE][0])
    if len(row_counts) != 1:
        return None
    return row_counts.pop()


def with_true_size(checkpoint: Checkpoint, size: int | None) -> Checkpoint:
    """With the number of tokens that the user gave, if it can be right."""
    if size is None:
        return checkpoint
    rows = padded_size(checkpoint)
    recorded_size = checkpoint.vocabulary.tokens
    if rows is not None and 1 <= size <= rows and recorded_size in (None, size):
        return replace(checkpoint, vocabulary=replace(checkpoint.vocabulary, tokens=size))

    if recorded_size:
        contradiction = f"records {recorded_size}"
    elif rows:
        contradiction = f"has {rows} rows"
    else:
        contradiction = "has no padded vocabulary"
    raise CheckpointError(f"--vocab-size {size} cannot be right: the checkpoint {contradiction}.")


def can_pad(checkpoint: Checkpoint) -> bool:
    """Whether the trainer would pad this vocabulary to fit any TP degree."""
    return checkpoint.vocabulary.is_padded and padded_size(checkpoint) is not None


def checked_rows(rows: object, old_rows: int, tokens: int | None, tp: int) -> int:
    """A new padded size. Refuses one that does not divide by `tp`, or that may cut tokens off."""
    if not isinstance(rows, int) or not 0 < rows <= MOST_ROWS:
        raise CheckpointError(f"--padded-vocab-size takes a number of rows or 'keep', not {rows}.")
    if rows % tp:
        raise CheckpointError(f"A vocabulary of {rows} rows does not divide by TP={tp}. Use {rows + -rows % tp}.")
    if tokens and old_rows <= rows < tokens:
        raise CheckpointError(f"{rows} rows are too few for {tokens} tokens. Leave --padded-vocab-size out.")
    refusal = f"Cannot cut the vocabulary from {old_rows} to {rows} rows"
    if tokens and rows < tokens:
        raise CheckpointError(f"{refusal}: the vocabulary has {tokens} tokens.")
    if not tokens and rows < old_rows:
        raise CheckpointError(f"{refusal}: the true size is not recorded: give --vocab-size.")
    return rows


def starts_as_mean(new_rows: str | None) -> bool:
    """What --new-rows says."""
    if new_rows not in (None, "zero", "mean"):
        raise CheckpointError(f"--new-rows takes zero or mean, not {new_rows}.")
    return new_rows != "zero"


def resize_note(old_rows: int, rows: int, new_rows: str | None, could_keep: bool) -> Note:
    """With `could_keep`, the note also says how to avoid the change."""
    if rows < old_rows:
        if could_keep:
            return Note.of("vocabulary-shrinks-avoidably", old_rows=old_rows, rows=rows)
        return Note.of("vocabulary-shrinks", old_rows=old_rows, rows=rows)
    if new_rows == "zero":
        if could_keep:
            return Note.of("vocabulary-grows-by-zeros-avoidably", old_rows=old_rows, rows=rows)
        return Note.of("vocabulary-grows-by-zeros", old_rows=old_rows, rows=rows)
    if could_keep:
        return Note.of("vocabulary-grows-by-means-avoidably", old_rows=old_rows, rows=rows)
    return Note.of("vocabulary-grows-by-means", old_rows=old_rows, rows=rows)


def mean_row(tensor: Tensor, rows: int) -> Array:
    """The mean of the first `rows` rows, in float64."""
    whole = Box.whole(tensor.shape)
    total = np.zeros(tensor.shape[1:], np.float64)
    with Reader() as reader:
        for window in piecewise.windows(whole.along(0, 0, rows)):
            columns = window.within(whole)[2:]  # the index begins with an Ellipsis, and then come the rows
            total[columns] += tensor.read(reader, window).astype(np.float64).sum(0)
    return total / rows


def _states_like_weight(parameter: Parameter) -> list[str]:
    """The states in which a new row starts at the weight's value. In the others it starts at zero."""
    return [state for state in parameter.states if state in (WEIGHT, parameter.best, *WEIGHT_LIKE_STATES)]


def _mean_rows(parameter: Parameter, tokens: int, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """For the weight and the master: a tensor of which each row is the tokens' mean, rounded as the weight is."""
    row = mean_row(parameter.value(parameter.best)[WHOLE], tokens).astype(parameter.dtype())
    rows = InMemory(np.broadcast_to(row, shape))
    return {state: cast(rows, parameter.dtype(state)) for state in _states_like_weight(parameter)}


def _resized(parameter: Parameter, size: int, mean: bool, tokens: int | None) -> Parameter:
    placement = parameter.placement
    assert isinstance(placement, Sliced)
    old_size = placement.shape[0]
    shape = (size, *placement.shape[1:])

    new_rows: dict[str, Tensor] = {}  # by state. Any other state's are zero
    if mean and size > old_size:
        new_rows = _mean_rows(parameter, tokens or old_size, shape)
    values = {}
    for state in parameter.states:
        values[state] = {WHOLE: with_rows(parameter.value(state)[WHOLE], size, new_rows.get(state))}

    return replace(parameter.with_values(values), placement=with_shape(placement, shape))


def with_size(checkpoint: Checkpoint, size: int, mean: bool = False) -> Checkpoint:
    """With `size` rows in the vocabulary: rows are cut off the end, or added with zero moments.

    New rows are zero, or the `mean` row. Its logit is the mean logit, which can never dominate the softmax.
    """
    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if is_vocabulary(parameter):
            parameters[name] = _resized(parameter, size, mean, checkpoint.vocabulary.tokens)
    return replace(checkpoint, parameters=parameters)


def _mean_entry(parameter: Parameter, axis: int, tokens: int) -> Array:
    """The mean over the first `tokens` entries along `axis`, in the master's precision. That axis is kept, as 1."""
    best = parameter.value(parameter.best)[WHOLE]
    if axis == 1:
        best = Transposed(best)
    return np.expand_dims(mean_row(best, tokens), axis).astype(best.dtype)


def _with_entries(value: Value, new_entries: Tensor, axis: int, start: int) -> Value:
    """With `new_entries` from `start` on. They take the place of padding, and reach beyond it if they must."""
    old = value[WHOLE]
    old_size = old.shape[axis]
    stop = start + new_entries.shape[axis]
    whole = Box.whole(with_dim(old.shape, axis, max(old_size, stop)))
    kept = [whole.along(axis, 0, start)]
    if stop < old_size:
        kept.append(whole.along(axis, stop, old_size))
    from_old = [(box, box.start) for box in kept]
    from_new = [(whole.along(axis, start, stop), whole.start)]
    return {WHOLE: Mosaic(whole.shape, old.dtype, [(old, from_old), (new_entries, from_new)])}


def _with_new_tokens(parameter: Parameter, axis: int, tokens: int, count: int) -> Parameter:
    old_shape = parameter.placement.parts[WHOLE]
    added_shape = with_dim(old_shape, axis, count)
    means = InMemory(np.broadcast_to(_mean_entry(parameter, axis, tokens), added_shape))

    states = {}
    for state, replicas in parameter.states.items():
        new_entries: Tensor = Zeros(added_shape, parameter.dtype(state))
        if state in _states_like_weight(parameter):
            new_entries = cast(means, parameter.dtype(state))
        states[state] = replicas.map(partial(_with_entries, new_entries=new_entries, axis=axis, start=tokens))
    shape = with_dim(old_shape, axis, max(old_shape[axis], tokens + count))
    return replace(parameter, states=states, placement=with_shape(parameter.placement, shape))


def with_new_tokens(checkpoint: Checkpoint, axes: Mapping[str, int], tokens: int, count: int) -> Checkpoint:
    """With `count` more after the first `tokens`, each their mean with zero moments. `axes` says which tensors grow.

    A padding row that becomes a token's starts anew too: training has taught the model never to predict it.
    """
    parameters = dict(checkpoint.parameters)
    for name, axis in axes.items():
        parameters[name] = _with_new_tokens(parameters[name], axis, tokens, count)
    note = Note.of("tokens-added", first=tokens, last=tokens + count - 1, names=list(axes))
    return replace(checkpoint, parameters=parameters).noting(note)
