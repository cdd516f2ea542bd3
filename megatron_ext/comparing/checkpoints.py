"""Compares two checkpoints, A and B: first their names, then their tensors, then the state of their runs."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.comparing import alignment, names, run_state, side_files, tensors
from megatron_ext.comparing.findings import Findings, Pair
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.core.notes import Note
from megatron_ext.engine.scan import ReportProgress
from megatron_ext.formats import registry
from megatron_ext.formats.comparable import Comparable, RunState
from megatron_ext.trainers import model_folder, transformers_names
from megatron_ext.trainers.wrappers import run_files
from megatron_ext.wording import sentences


def has_only_weights_in_common(a: Checkpoint, b: Checkpoint) -> bool:
    """Whether one side is a model that no run saved."""
    return not a.is_run or not b.is_run


def _with_true_moments(side: Comparable) -> Comparable:
    if side.unscale_moments is None:
        return side
    return replace(side, checkpoint=side.unscale_moments(side.checkpoint))


def _at_one_scale(a: Comparable, b: Comparable) -> tuple[Comparable, Comparable]:
    """Moments that are scaled on one side only are brought to their true size."""
    if a.unscale_moments and b.unscale_moments:
        return a, b
    with well_formed(a.checkpoint.location.folder):
        return _with_true_moments(a), _with_true_moments(b)


def _portable_run(checkpoint: Checkpoint) -> run_state.Run:
    portable = registry.format_of(checkpoint).portable(checkpoint)
    # A GradScaler's state is compared as the optimizer's loss scale, which is where DeepSpeed has it.
    client_state = {key: value for key, value in portable.client_state.items() if not run_files.loss_scale_of(value)}
    files = {name: path for name, path in portable.side_files.items() if name != run_files.SCALER}
    portable = replace(portable, client_state=client_state, side_files=files)
    return run_state.Run(portable, RunState.of_portable(portable))


def _compare_runs(a: Checkpoint, b: Checkpoint, pairs: list[Pair], check_crc: bool) -> Findings:
    """Two trainers' runs are compared in what a conversion carries over."""
    if registry.format_of(a).is_own(b):
        run_a = run_state.Run(a, registry.format_of(a).run_state(a))
        run_b = run_state.Run(b, registry.format_of(b).run_state(b))
    else:
        run_a = _portable_run(a)
        run_b = _portable_run(b)
    findings = Findings()
    findings.differences += run_state.optimizer_differences(run_a, run_b, pairs)
    findings.differences += run_state.rank_differences(run_a, run_b)
    findings.differences += run_state.settings_differences(run_a, run_b)
    findings.add(side_files.compare(run_a.state.side_files, run_b.state.side_files, check_crc))
    return findings


def _has_transformers_names(side: Comparable, other: Comparable) -> bool:
    """Whether it is a run of a transformers model, and the other one of a Megatron trainer."""
    if side.roles is not None or other.roles is None or not side.checkpoint.is_run:
        return False
    shares_names = not side.checkpoint.parameters.keys().isdisjoint(other.checkpoint.parameters)
    return not shares_names and model_folder.find_config(side.checkpoint, None, None) is not None


def _by_role(side: Comparable) -> Comparable:
    portable = registry.format_of(side.checkpoint).portable(side.checkpoint)
    if side.roles is not None:
        return replace(side, checkpoint=portable, unscale_moments=None)
    portable = transformers_names.by_role(model_folder.with_config(portable, None))
    return Comparable(portable, roles={})


def _compare_by_role(a: Comparable, b: Comparable, weights_only: bool, progress: ReportProgress | None) -> Findings:
    """Such trainers have the tensors and the optimizer in common, and nothing else of a run."""
    with well_formed(a.checkpoint.location.folder):
        a, b = _by_role(a), _by_role(b)
    pairs, findings = names.match(a, b)
    findings.add(tensors.compare(a, b, pairs, weights_only, progress))
    if not weights_only:
        run_a, run_b = (run_state.Run(side.checkpoint, RunState.of_portable(side.checkpoint)) for side in (a, b))
        findings.differences += run_state.optimizer_differences(run_a, run_b, pairs)
        findings.notes.append(Note.of("diff-by-role"))
    return findings


def _note_or_refuse_undecided(findings: Findings) -> None:
    """Notes the tensors that could not be compared, or refuses if the verdict would hang on them."""
    if not findings.undecided:
        return
    note = Note.of("diff-no-rule", names=findings.undecided)
    if not findings.differences:
        raise CheckpointError(f"{sentences.sentence(note)} Everything else is the same.")
    findings.notes.append(note)


def compare(
    a: Checkpoint,
    b: Checkpoint,
    *,
    weights_only: bool = False,
    check_crc: bool = True,
    progress: ReportProgress | None = None,
) -> Findings:
    """Finds every difference between two checkpoints. Refuses where it finds none and could not look at everything."""
    weights_only = weights_only or has_only_weights_in_common(a, b)
    as_read_a = registry.format_of(a).comparable(a)
    as_read_b = registry.format_of(b).comparable(b)
    if _has_transformers_names(as_read_a, as_read_b) or _has_transformers_names(as_read_b, as_read_a):
        return _compare_by_role(as_read_a, as_read_b, weights_only, progress)
    side_a = alignment.aligned(as_read_a, as_read_b)
    side_b = alignment.aligned(as_read_b, as_read_a)
    pairs, findings = names.match(side_a, side_b)

    if not weights_only:
        side_a, side_b = _at_one_scale(side_a, side_b)
    findings.add(tensors.compare(side_a, side_b, pairs, weights_only, progress))

    with well_formed(a.location.folder):
        findings.differences += run_state.module_object_differences(a, b)
        if not weights_only:
            findings.add(_compare_runs(side_a.checkpoint, side_b.checkpoint, pairs, check_crc))
    _note_or_refuse_undecided(findings)
    return findings
