"""diff: whether two checkpoints hold the same logical tensors and run state, whatever their layout."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, reading
from megatron_ext.comparing import files, names, run
from megatron_ext.comparing.findings import Findings
from megatron_ext.comparing.tensors import TensorComparer
from megatron_ext.core.errors import CheckpointError, choices, some, well_formed
from megatron_ext.engine.resources import given_cpus
from megatron_ext.engine.run import in_threads
from megatron_ext.formats.deepspeed import neutral
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import moment_scale
from megatron_ext.options import PathLike, ReadOptions, check
from megatron_ext.transforms import vocabulary

if TYPE_CHECKING:
    from typing_extensions import Unpack

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Comparison:
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compared: int = 0  # tensors, counting each state
    weights_only: bool = False

    @property
    def same(self) -> bool:
        return not self.differences


def _has_scaled_moments(checkpoint: DeepSpeedCheckpoint) -> bool:
    unscaled = moment_scale.is_unscaled(checkpoint, checkpoint.native.zero_stage, checkpoint.native.release)
    return checkpoint.format == "native" and unscaled


def _tensors(
    a: DeepSpeedCheckpoint,
    b: DeepSpeedCheckpoint,
    pairs: list[names.Pair],
    weights_only: bool,
    progress: Progress | None,
) -> Findings:
    comparer, workers = TensorComparer(a, b, weights_only), min(given_cpus(), 8)
    nbytes = {}
    for name, parameter in a.parameters.items():
        states = [parameter.best] if weights_only else parameter.states
        nbytes[name] = sum(parameter.numel * parameter.dtype(state).itemsize for state in states)
    done, total, lock = 0, sum(nbytes[name] for name, _ in pairs), threading.Lock()

    def compare_pair(pair: names.Pair) -> Findings:
        nonlocal done
        own = comparer.compare(*pair)
        with lock:
            done += nbytes[pair[0]]
            if progress:
                progress(done, total)
        return own

    findings = Findings()
    for own in in_threads(compare_pair, pairs, workers):
        findings.add(own)
    comparer.check_crcs(workers)
    return findings


def compare(
    a: DeepSpeedCheckpoint,
    b: DeepSpeedCheckpoint,
    *,
    weights_only: bool = False,
    check_crc: bool = True,
    progress: Progress | None = None,
) -> Comparison:
    """Compares one pair of checkpoints. Refuses where it finds no difference and could not look at everything."""
    weights_only = weights_only or not a.is_run or not b.is_run
    a, b = neutral.as_deepspeed(a), neutral.as_deepspeed(b)
    a, b = names.aligned(a, b), names.aligned(b, a)
    pairs, findings = names.match(a, b)
    if not weights_only and _has_scaled_moments(a) != _has_scaled_moments(b):
        with well_formed(a.location.folder):
            a, b = (moment_scale.rescaled(checkpoint, unscaled_target=False) for checkpoint in (a, b))
    findings.add(_tensors(a, b, pairs, weights_only, progress))
    with well_formed(a.location.folder):
        findings.differences += run.module_objects(a, b)
        if not weights_only:
            findings.differences += run.optimizers(a, b, pairs)
            findings.differences += run.ranks(a, b)
            findings.add(files.compare(a, b, check_crc))
    if findings.undecided:
        text = f"{some(findings.undecided)} cannot be compared across TP degrees without a rule. Give --rules."
        if not findings.differences:
            raise CheckpointError(f"{text} Everything else is the same.")
        findings.notes.append(text)
    differences = list(dict.fromkeys(findings.differences))
    return Comparison(differences, sorted(set(findings.notes)), findings.compared, weights_only)


def _with_true_size(
    a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint, size: int | None
) -> tuple[DeepSpeedCheckpoint, DeepSpeedCheckpoint]:
    """--vocab-size describes a padded vocabulary, which an exported model does not have."""
    if a.is_run or not b.is_run:
        a = vocabulary.with_true_size(a, size)
    if b.is_run:
        b = vocabulary.with_true_size(b, size)
    return a, b


def _by_tag(checkpoint: DeepSpeedCheckpoint, options: ReadOptions) -> dict[str, DeepSpeedCheckpoint]:
    """Every model of its save."""
    engines = [checkpoint, *reading.other_engines(checkpoint, options)]
    return {engine.location.folder.name: engine for engine in engines}


def diff(
    a: PathLike,
    b: PathLike,
    *,
    weights_only: bool = False,
    tag_b: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Unpack[ReadOptions],
) -> Comparison:
    """Compares bit for bit. `tag` chooses in A and `tag_b` in B."""
    check(options, ReadOptions)
    arguments.check({"weights_only": weights_only, "vocab_size": options.get("vocab_size")})
    options_a: ReadOptions = {**options, "vocab_size": None}
    options_b: ReadOptions = {**options_a, "tag": tag_b}
    left, right = reading.read_both(a, b, options_a, tag_b)

    def compared(one: DeepSpeedCheckpoint, other: DeepSpeedCheckpoint) -> Comparison:
        one, other = _with_true_size(one, other, options.get("vocab_size"))
        check_crc = options.get("check_crc", True)
        return compare(one, other, weights_only=weights_only, check_crc=check_crc, progress=progress)

    if not left.other_engines and not right.other_engines:
        return compared(left, right)
    engines_a, engines_b = _by_tag(left, options_a), _by_tag(right, options_b)
    if not engines_a.keys() & engines_b.keys():
        side, flag, engines = ("A", "--tag", engines_a) if left.other_engines else ("B", "--tag-b", engines_b)
        raise CheckpointError(f"{side} holds several models. Choose one with {flag}: {choices(engines)}.")
    differences, notes, count = [], set(), 0
    for tag in sorted({*engines_a, *engines_b}):
        if tag in engines_a and tag in engines_b:
            own = compared(engines_a[tag], engines_b[tag])
            differences += [f"{tag}: {line}" for line in own.differences]
            notes.update(own.notes)
            count += own.compared
        else:
            differences.append(f"{tag}: only in {'A' if tag in engines_a else 'B'}")
    return Comparison(differences, sorted(notes), count, weights_only)
