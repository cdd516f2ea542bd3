"""The vocabulary's padding at another TP degree, as Megatron's arguments decide it."""

from __future__ import annotations

from collections.abc import Mapping
from math import lcm
from typing import Any, NamedTuple

from megatron_ext.core.checkpoint import Vocabulary
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.target import trainer_args
from megatron_ext.formats.deepspeed.universal.split_rules import TRUE_SIZE_UNKNOWN
from megatron_ext.transforms import vocabulary
from megatron_ext.transforms.vocabulary import can_pad, padded_size, with_size

DIVISOR = "make_vocab_size_divisible_by"  # the trainer pads to a multiple of this times TP
PAD_TO = "pad_vocab_size_to"  # BigScience's fork takes the padded size outright
PADDED = "padded_vocab_size"
TRUE_SIZE = "original_vocab_size"
GIVEN_SIZE = "vocab_size"  # what a tokenizer without files is told
_USUAL_DIVISOR = 128


class _UsualSize(NamedTuple):
    """What the trainer pads to with its settings unchanged."""

    rows: int
    is_certain: bool


def recorded_vocabulary(args: Mapping[str, Any], run: dict[str, Any]) -> Vocabulary:
    """What the trainer's arguments and the first model file say of it. BLOOM-era files do not record the true size."""
    sizes = [args.get(TRUE_SIZE)]
    info = section(run, UNIVERSAL_INFO)
    if not info.get(TRUE_SIZE_UNKNOWN):
        sizes.append(info.get(TRUE_SIZE))
    sizes.append(section(run, "checkpoint_info").get(TRUE_SIZE))
    if args.get("tokenizer_type") == "NullTokenizer" and type(args.get(GIVEN_SIZE)) is int:
        sizes.append(args[GIVEN_SIZE] + 1)  # it adds an end-of-document token
    tokens = next((size for size in sizes if _is_count(size)), None)
    return Vocabulary(tokens, is_padded=_is_count(args.get(DIVISOR)))


def repad(
    checkpoint: DeepSpeedCheckpoint, tp: int, wanted: int | str | None, new_rows: str | None
) -> DeepSpeedCheckpoint:
    """Pads the vocabulary for `tp`: as the trainer would, or to `wanted` rows, which may be 'keep'."""
    starts_as_mean = vocabulary.starts_as_mean(new_rows)
    old_rows = padded_size(checkpoint)
    if old_rows is None:
        if wanted not in (None, "keep"):
            raise CheckpointError("--padded-vocab-size needs a model with one known vocabulary size. Leave it out.")
        return checkpoint
    if checkpoint.vocabulary.rows_before_adding:
        old_rows = checkpoint.vocabulary.rows_before_adding
    elif wanted is None and (tp == checkpoint.topology.tp or not can_pad(checkpoint)):
        return checkpoint

    usual = _usual_size(checkpoint, old_rows, tp)
    chosen_rows = usual.rows if wanted is None else old_rows if wanted == "keep" else wanted
    rows = vocabulary.checked_rows(chosen_rows, old_rows, checkpoint.vocabulary.tokens, tp)
    changes = {PADDED: rows, **_token_counts(checkpoint)}
    if can_pad(checkpoint) and (rows != usual.rows or not usual.is_certain):
        changes.update(_pinning_arguments(checkpoint, rows, tp))

    is_guessing = not usual.is_certain and not checkpoint.vocabulary.tokens
    checkpoint = with_size(checkpoint, rows, mean=starts_as_mean)
    checkpoint = trainer_args.changed(checkpoint, changes)
    if wanted is None and is_guessing and not checkpoint.native.args.get(PAD_TO):
        checkpoint = checkpoint.noting(Note.of("vocabulary-size-not-recorded", rows=old_rows))
    if rows != old_rows:
        could_keep = wanted is None and old_rows % tp == 0 and old_rows >= (checkpoint.vocabulary.tokens or 0)
        checkpoint = checkpoint.noting(vocabulary.resize_note(old_rows, rows, new_rows, could_keep))
    return checkpoint


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _token_counts(checkpoint: DeepSpeedCheckpoint) -> dict[str, int]:
    """The arguments that count the tokens, with those that an edit has added."""
    args = checkpoint.native.args
    counting = [key for key in (TRUE_SIZE, GIVEN_SIZE) if _is_count(args.get(key))]
    return {key: args[key] + checkpoint.vocabulary.added_tokens for key in counting}


def _usual_size(checkpoint: DeepSpeedCheckpoint, old_rows: int, tp: int) -> _UsualSize:
    needed_rows = max(old_rows, checkpoint.vocabulary.tokens or 0)  # new tokens may have outgrown the padding
    if not can_pad(checkpoint):
        return _UsualSize(needed_rows, is_certain=True)
    divisor = checkpoint.native.args[DIVISOR]
    if checkpoint.native.args.get(PAD_TO):
        still_fits = old_rows % tp == 0 and needed_rows == old_rows
        return _UsualSize(_round_up(needed_rows, lcm(divisor, tp)), is_certain=still_fits)

    old_multiple = divisor * checkpoint.topology.tp
    if divisor != _USUAL_DIVISOR and old_multiple == old_rows:  # set to pin the size, by _pinning_arguments
        return _UsualSize(_round_up(needed_rows, tp), is_certain=False)
    if tokens := checkpoint.vocabulary.tokens:
        return _UsualSize(_round_up(tokens, divisor * tp), is_certain=True)

    # The true size is unknown. It does not matter if the smallest and the largest possible one are padded alike.
    fewest_tokens = max(1, old_rows - old_multiple + 1)
    rows = _round_up(old_rows, divisor * tp)
    return _UsualSize(rows, is_certain=rows == _round_up(fewest_tokens, divisor * tp))


def _pinning_arguments(checkpoint: DeepSpeedCheckpoint, rows: int, tp: int) -> dict[str, int]:
    """Arguments with which the trainer pads to exactly `rows`."""
    args = checkpoint.native.args
    if PAD_TO not in args:
        return {DIVISOR: rows // tp}
    divisor = args[DIVISOR] if rows % args[DIVISOR] == 0 else 1
    return {PAD_TO: rows, DIVISOR: divisor}
