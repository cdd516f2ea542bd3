"""The vocabulary's padding at another TP degree, as Megatron's arguments decide it."""

from __future__ import annotations

from collections.abc import Mapping
from math import lcm
from typing import Any

from megatron_ext.core.checkpoint import Vocabulary
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.universal.universal_info import TRUE_SIZE_UNKNOWN
from megatron_ext.transforms.vocabulary import can_pad, padded_size, with_size

DIVISOR, PAD_TO, PADDED = "make_vocab_size_divisible_by", "pad_vocab_size_to", "padded_vocab_size"


def recorded_vocabulary(args: Mapping[str, Any], run: dict[str, Any]) -> Vocabulary:
    """From the trainer's arguments and the first model file. BLOOM-era files do not record the true size."""
    info = section(run, UNIVERSAL_INFO)
    null = args.get("tokenizer_type") == "NullTokenizer" and type(args.get("vocab_size")) is int
    sources = (
        args.get("original_vocab_size"),
        None if info.get(TRUE_SIZE_UNKNOWN) else info.get("original_vocab_size"),
        section(run, "checkpoint_info").get("original_vocab_size"),
        args["vocab_size"] + 1 if null else None,  # it adds an end-of-document token
    )
    tokens = next((size for size in sources if type(size) is int and size > 0), None)
    divisor = args.get(DIVISOR)
    return Vocabulary(tokens, is_padded=type(divisor) is int and divisor > 0)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _default_size(checkpoint: DeepSpeedCheckpoint, old: int, tp: int) -> tuple[int, bool]:
    """What the trainer pads to with its settings unchanged, and whether that is certain."""
    args, true = checkpoint.native.args, checkpoint.vocabulary.tokens
    if args.get(PAD_TO):
        return _round_up(old, lcm(args[DIVISOR], tp)), old % tp == 0
    if args[DIVISOR] != 128 and args[DIVISOR] * checkpoint.topology.tp == old:  # set to pin the size, by pinning
        return _round_up(old, tp), False
    if true:
        return _round_up(true, args[DIVISOR] * tp), True
    smallest = max(1, old - args[DIVISOR] * checkpoint.topology.tp + 1)
    size = _round_up(old, args[DIVISOR] * tp)
    return size, size == _round_up(smallest, args[DIVISOR] * tp)


def pinning(checkpoint: DeepSpeedCheckpoint, size: int, tp: int) -> dict[str, int]:
    """Arguments with which the trainer pads to exactly `size`."""
    args = checkpoint.native.args
    if PAD_TO not in args:
        return {DIVISOR: size // tp}
    return {PAD_TO: size, DIVISOR: args[DIVISOR] if size % args[DIVISOR] == 0 else 1}


def repad(
    checkpoint: DeepSpeedCheckpoint, tp: int, wanted: int | str | None, new_rows: str | None
) -> DeepSpeedCheckpoint:
    """Pads for `tp`: as the trainer would, or to `wanted` rows, which may be 'keep'."""
    if new_rows not in (None, "zero", "mean"):
        raise CheckpointError(f"--new-rows takes zero or mean, not {new_rows}.")
    old, true = padded_size(checkpoint), checkpoint.vocabulary.tokens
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
    args = {**checkpoint.native.args, PADDED: size}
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
    return with_size(checkpoint, size, mean=new_rows != "zero").with_native(args=args).noting(*notes)
