"""diff: whether two checkpoints hold the same logical tensors and run state, whatever their layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, printed, reading
from megatron_ext.comparing import checkpoints
from megatron_ext.comparing.findings import Findings, TensorGap, side_name
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.differences import Difference, DifferenceKind
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.options import PathLike, ReadOptions, check
from megatron_ext.transforms import vocabulary
from megatron_ext.wording import differences, sentences

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Engines = dict[str, Checkpoint]  # the models of one save, by tag


@dataclass(frozen=True)
class Comparison:
    """What `diff` has found, in words. dataclasses.asdict gives what --json prints."""

    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compared: int = 0  # tensors, counting each state
    weights_only: bool = False
    tensors: list[TensorGap] = field(default_factory=list)  # numbers for each state of each tensor

    @property
    def same(self) -> bool:
        """Whether no difference was found."""
        return not self.differences

    def __repr__(self) -> str:
        return printed.comparison(self)


def _in_words(findings: Findings, weights_only: bool) -> Comparison:
    """Each line once."""
    lines = dict.fromkeys(differences.line(difference) for difference in findings.differences)
    notes = {sentences.sentence(note) for note in findings.notes}
    return Comparison(list(lines), sorted(notes), findings.compared, weights_only, findings.gaps)


def _with_true_size(a: Checkpoint, b: Checkpoint, vocab_size: int | None) -> tuple[Checkpoint, Checkpoint]:
    """--vocab-size describes a padded vocabulary, which an exported model does not have.

    If neither side is a run, A is left to refuse it.
    """
    if a.is_run or not b.is_run:
        a = vocabulary.with_true_size(a, vocab_size)
    if b.is_run:
        b = vocabulary.with_true_size(b, vocab_size)
    return a, b


def _engines_of(checkpoint: Checkpoint, options: ReadOptions) -> _Engines:
    engines = [checkpoint, *reading.other_engines(checkpoint, options)]
    return {engine.location.folder.name: engine for engine in engines}


def _refuse_without_common_tag(engines_a: _Engines, engines_b: _Engines) -> None:
    if not engines_a.keys().isdisjoint(engines_b):
        return
    if len(engines_a) > 1:
        raise CheckpointError(f"A holds several models. Choose one with --tag: {choices(engines_a)}.")
    raise CheckpointError(f"B holds several models. Choose one with --tag-b: {choices(engines_b)}.")


def _compare_by_tag(
    engines_a: _Engines, engines_b: _Engines, compare: Callable[[Checkpoint, Checkpoint], Findings]
) -> Findings:
    _refuse_without_common_tag(engines_a, engines_b)
    findings = Findings()
    for tag in sorted({*engines_a, *engines_b}):
        if tag in engines_a and tag in engines_b:
            of_engine = compare(engines_a[tag], engines_b[tag])
            of_engine.differences = [replace(difference, tag=tag) for difference in of_engine.differences]
            findings.add(of_engine)
        else:
            findings.differences.append(Difference(DifferenceKind.ONE_SIDED, tag, side=side_name(tag in engines_a)))
    return findings


def diff(
    a: PathLike,
    b: PathLike,
    *,
    weights_only: bool = False,
    tag_b: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Unpack[ReadOptions],
) -> Comparison:
    """Compares two checkpoints bit for bit, across topologies and formats. `tag` chooses in A and `tag_b` in B."""
    check(options, ReadOptions)
    vocab_size = options.get("vocab_size")
    check_crc = options.get("check_crc", True)
    arguments.check({"weights_only": weights_only, "vocab_size": vocab_size, "progress": progress})

    def compare(side_a: Checkpoint, side_b: Checkpoint) -> Findings:
        side_a, side_b = _with_true_size(side_a, side_b, vocab_size)
        return checkpoints.compare(side_a, side_b, weights_only=weights_only, check_crc=check_crc, progress=progress)

    options_a: ReadOptions = {**options, "vocab_size": None}
    options_b: ReadOptions = {**options_a, "tag": tag_b}
    checkpoint_a, checkpoint_b = reading.read_both(a, b, options_a, tag_b)
    if checkpoint_a.other_engines or checkpoint_b.other_engines:
        engines_a = _engines_of(checkpoint_a, options_a)
        engines_b = _engines_of(checkpoint_b, options_b)
        return _in_words(_compare_by_tag(engines_a, engines_b, compare), weights_only)
    findings = compare(checkpoint_a, checkpoint_b)
    return _in_words(findings, weights_only or checkpoints.has_only_weights_in_common(checkpoint_a, checkpoint_b))
