"""Vocabulary padding, which depends on TP. Padding rows are trained and take part in the softmax."""

from __future__ import annotations

from dataclasses import replace
from math import lcm

import numpy as np

from megatron_ext import measure
from megatron_ext.containers.reader import Reader
from megatron_ext.dtypes import Array
from megatron_ext.errors import CheckpointError
from megatron_ext.formats.checkpoint import WEIGHT, Checkpoint, Parameter
from megatron_ext.formats.run_state import UNIVERSAL_INFO, section
from megatron_ext.formats.universal_info import TRUE_SIZE_UNKNOWN
from megatron_ext.geometry import Box
from megatron_ext.placement import WHOLE, Sliced
from megatron_ext.tensors import InMemory, Tensor, cast, with_rows

DIVISOR, PAD_TO, PADDED = "make_vocab_size_divisible_by", "pad_vocab_size_to", "padded_vocab_size"


def is_vocabulary(parameter: Parameter) -> bool:
    return isinstance(parameter.placement, Sliced) and parameter.placement.role == "vocabulary"


def padded_size(checkpoint: Checkpoint) -> int | None:
    """None unless all the vocabulary's tensors agree."""
    rows = {p.placement.parts[WHOLE][0] for p in checkpoint.parameters.values() if is_vocabulary(p)}
    return rows.pop() if len(rows) == 1 else None


def true_size(checkpoint: Checkpoint) -> int | None:
    """BLOOM-era files do not record it."""
    args, run = checkpoint.args, checkpoint.run
    info = section(run, UNIVERSAL_INFO)
    null = args.get("tokenizer_type") == "NullTokenizer" and type(args.get("vocab_size")) is int
    sources = (
        args.get("original_vocab_size"),
        None if info.get(TRUE_SIZE_UNKNOWN) else info.get("original_vocab_size"),
        section(run, "checkpoint_info").get("original_vocab_size"),
        args["vocab_size"] + 1 if null else None,  # it adds an end-of-document token
    )
    return next((size for size in sources if type(size) is int and size > 0), None)


def with_true_size(checkpoint: Checkpoint, size: int | None) -> Checkpoint:
    if size is None:
        return checkpoint
    padded, known = padded_size(checkpoint), true_size(checkpoint)
    if padded is None or not 1 <= size <= padded or known not in (None, size):
        found = f"records {known}" if known else f"has {padded} rows" if padded else "has no padded vocabulary"
        raise CheckpointError(f"--vocab-size {size} cannot be right: the checkpoint {found}.")
    return replace(checkpoint, args={**checkpoint.args, "original_vocab_size": size})


def can_pad(checkpoint: Checkpoint) -> bool:
    divisor = checkpoint.args.get(DIVISOR)
    return type(divisor) is int and divisor > 0 and padded_size(checkpoint) is not None


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _default_size(checkpoint: Checkpoint, old: int, tp: int) -> tuple[int, bool]:
    """What the trainer pads to with its settings unchanged, and whether that is certain."""
    args, true = checkpoint.args, true_size(checkpoint)
    if args.get(PAD_TO):
        return _round_up(old, lcm(args[DIVISOR], tp)), old % tp == 0
    if args[DIVISOR] != 128 and args[DIVISOR] * checkpoint.topology.tp == old:  # set to pin the size, by pinning
        return _round_up(old, tp), False
    if true:
        return _round_up(true, args[DIVISOR] * tp), True
    smallest = max(1, old - args[DIVISOR] * checkpoint.topology.tp + 1)
    size = _round_up(old, args[DIVISOR] * tp)
    return size, size == _round_up(smallest, args[DIVISOR] * tp)


def pinning(checkpoint: Checkpoint, size: int, tp: int) -> dict[str, int]:
    """Arguments with which the trainer pads to exactly `size`."""
    args = checkpoint.args
    if PAD_TO not in args:
        return {DIVISOR: size // tp}
    return {PAD_TO: size, DIVISOR: args[DIVISOR] if size % args[DIVISOR] == 0 else 1}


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
                row = mean_row(parameter.value(parameter.best)[WHOLE], true_size(checkpoint) or place.shape[0])
                rows = InMemory(np.broadcast_to(row.astype(parameter.dtype()), shape))
                rest = {state: cast(rows, parameter.dtype(state)) for state in {WEIGHT, parameter.best}}
            values = {s: {WHOLE: with_rows(parameter.value(s)[WHOLE], size, rest.get(s))} for s in parameter.copies}
            place = replace(place, shape=shape, sizes=((WHOLE, shape[place.dim]),))
            parameters[name] = replace(parameter.with_values(values), placement=place)
    return replace(checkpoint, parameters=parameters)


def repad(checkpoint: Checkpoint, tp: int, wanted: int | str | None, new_rows: str | None) -> Checkpoint:
    """Pads for `tp`: as the trainer would, or to `wanted` rows, which may be 'keep'."""
    if new_rows not in (None, "zero", "mean"):
        raise CheckpointError(f"--new-rows takes zero or mean, not {new_rows}.")
    old, true = padded_size(checkpoint), true_size(checkpoint)
    if old is None or (wanted is None and (tp == checkpoint.topology.tp or not can_pad(checkpoint))):
        if wanted not in (None, "keep"):
            raise CheckpointError("--padded-vocab-size needs a model with one known vocabulary size. Leave it out.")
        return checkpoint
    default, certain = _default_size(checkpoint, old, tp) if can_pad(checkpoint) else (old, True)
    size = default if wanted is None else old if wanted == "keep" else wanted
    if not isinstance(size, int) or not 0 < size < 1 << 31:
        raise CheckpointError(f"--padded-vocab-size takes a number of rows or 'keep', not {size}.")
    if size % tp:
        raise CheckpointError(f"A vocabulary of {size} rows does not divide by TP={tp}. Use {_round_up(size, tp)}.")
    if size < (true or old):
        known = f"the vocabulary has {true} tokens" if true else "the true size is not recorded: give --vocab-size"
        raise CheckpointError(f"Cannot cut the vocabulary from {old} to {size} rows: {known}.")
    args = {**checkpoint.args, PADDED: size}
    if can_pad(checkpoint) and (size != default or not certain):
        args |= pinning(checkpoint, size, tp)
    notes = []
    if wanted is None and not certain and not true and not args.get(PAD_TO):
        notes.append(
            f"The true vocabulary size is not recorded, so all {old} rows are kept and the trainer needs the "
            "vocabulary flag below. With --vocab-size N you get its usual padding."
        )
    keep = " --padded-vocab-size keep avoids that." if old % tp == 0 and wanted is None else ""
    if size < old:
        notes.append(f"The padded vocabulary shrinks from {old} to {size} rows, which moves the loss a little.{keep}")
    elif size > old and new_rows == "zero":
        notes.append(
            f"The padded vocabulary grows from {old} to {size} rows. The new ones are zero, as asked, which moves the "
            f"loss: a lot if logits lie far below zero, as GPT-2's do.{keep}"
        )
    elif size > old:
        notes.append(f"The padded vocabulary grows from {old} to {size} rows. The new ones are the mean row.{keep}")
    return replace(with_size(checkpoint, size, mean=new_rows != "zero"), args=args).noting(*notes)
