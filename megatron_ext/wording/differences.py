"""The line that `diff` prints for each kind of difference."""

from __future__ import annotations

from megatron_ext.core.differences import Difference, DifferenceKind
from megatron_ext.wording.sentences import filled

_VALUES = "{name}/{state}: {count} values differ, by up to {largest_gap:.3g}"
_ROWS = "{name}, rows {first_row} to {last_row}: only in {side}"

# An {entry} is a line of containers/compare.py, which hides secrets as it goes.
DIFFERENCES = {
    DifferenceKind.ONE_SIDED: "{name}: only in {side}",
    DifferenceKind.ONE_SIDED_STATE: "{name}/{state}: only in {side}",
    DifferenceKind.ONE_SIDED_OPTIMIZER: "optimizer state: only in {side}",
    DifferenceKind.SHAPE_OR_DTYPE: "{name}/{state}: {dtype_a} {shape_a} against {dtype_b} {shape_b}",
    DifferenceKind.VALUES: _VALUES,
    DifferenceKind.PRECISION: _VALUES + ", and agree once rounded to {dtype}",
    DifferenceKind.TOKEN_ROWS: _ROWS + ", and the vocabulary has {tokens} tokens",
    DifferenceKind.POSSIBLE_TOKEN_ROWS: _ROWS + ", and they may be tokens (if they are padding, give --vocab-size)",
    DifferenceKind.ZERO_ROWS: _ROWS + ", and zero rows change the loss",
    DifferenceKind.UNTRAINED_ROWS: (
        _ROWS + ", and they are neither trained padding nor the mean row, which changes the loss"
    ),
    DifferenceKind.ENTRY: "{entry}",
    DifferenceKind.RANK_ENTRY: "{entry} (stage {stage}, TP rank {tp_rank}, DP rank {dp_rank})",
    DifferenceKind.OPTIMIZER_ENTRY: "optimizer {entry} (for {names:some1})",
    DifferenceKind.FILE_ENTRY: "{name}: {entry}",
    DifferenceKind.FILE_BYTES: "{name}: the files differ",
    DifferenceKind.UNREADABLE_FILE: "{name}: the files differ, and one cannot be read: {error}",
}


def line(difference: Difference) -> str:
    """A difference in words."""
    text = filled(DIFFERENCES[difference.kind], {**vars(difference), **difference.facts})
    if difference.tag:
        return f"{difference.tag}: {text}"
    return text
