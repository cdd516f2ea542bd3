"""What each command gives, as text. The command line prints it, and so does a notebook.

Text from a checkpoint passes through `plain` or `quoting` on its way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from megatron_ext.core import quoting
from megatron_ext.core.errors import plain, size_text

if TYPE_CHECKING:
    from megatron_ext.commands.diff import Comparison
    from megatron_ext.commands.inspect import Report
    from megatron_ext.commands.verify import Verdict
    from megatron_ext.commands.writing import Result
    from megatron_ext.formats.description import Fit, StageSummary
    from megatron_ext.trainers.run_summary import RunSummary

MOST_LISTED = 40  # lines
_LABEL_WIDTH = 11  # of the left column of a report
_UNNAMED_FAMILIES = {"plain": "a PyTorch module", "pipeline": "a PipelineModule"}


def text(lines: Iterable[str]) -> str:
    """The lines, safe for a terminal."""
    return "\n".join(map(plain, lines))


def _first(lines: list[str]) -> list[str]:
    """The start of a list that may be long."""
    if len(lines) <= MOST_LISTED:
        return lines
    return [*lines[:MOST_LISTED], f"... and {len(lines) - MOST_LISTED} more"]


def _notes(sentences: Iterable[str]) -> list[str]:
    """A line for each."""
    return [f"note: {sentence}" for sentence in sentences]


def counted(count: int, noun: str) -> str:
    """'1 file' or '2 files'."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def result(done: Result, seconds: float | None = None) -> str:
    """What a writing command has made, or would make, and how to launch a job from it."""
    what = f"{counted(len(done.files), 'file')}, {size_text(done.nbytes)}"
    where = str(done.path)
    if done.topology:
        where += f" ({done.topology})"
    if done.pending:
        return text([f"This task's share of {where} is done. The task that ends last publishes the result."])
    if not done.written:
        lines = [f"Dry run: would write {what}, to {where}."]
        lines += _first([f"  {size_text(nbytes):>9}  {name}" for name, nbytes in sorted(done.files.items())])
    elif seconds is None:
        lines = [f"Wrote {what}, to {where}."]
    else:
        lines = [f"Wrote {what}, to {where} in {seconds:.1f} s."]
    if done.bytes_per_gpu is not None:
        lines.append(f"State per GPU: {size_text(done.bytes_per_gpu)} of weights and optimizer state on the fullest.")
    lines += done.launch
    if not done.flags:
        return text(lines)
    return f"{text(lines)}\nTrainer flags:\n  {quoting.shell_line(done.flags)}"  # `plain` would change the names in it


def _as_ranges(numbers: list[int]) -> str:
    """'1, 2, 4-8'."""
    if not numbers:
        return "none"
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = []
    for run in runs:
        if len(run) > 2:
            words.append(f"{run[0]}-{run[-1]}")
        else:
            words.extend(map(str, run))
    return ", ".join(words)


def _known_facts(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{key} {value}" for key, value in facts.items() if value is not None)


def _has_experts(inspected: Report) -> bool:
    return inspected.valid["ep"] != [1]


def _writer_text(inspected: Report) -> str:
    release = inspected.writer["deepspeed"] or "(release not recorded)"
    backend = inspected.writer["backend"] or f"DeepSpeed {release}"
    if trainer := inspected.writer["trainer"]:
        return f"{trainer}, {backend}"
    return backend


def _topology_text(inspected: Report) -> str:
    degrees = inspected.topology
    words = f"TP{degrees['tp']} PP{degrees['pp']} DP{degrees['dp']}"
    if _has_experts(inspected):
        words += f" EP{degrees['ep']}"
    if inspected.zero_stage is not None:
        words += f", ZeRO stage {inspected.zero_stage}"
    return words


def _run_words(run: RunSummary) -> list[str]:
    """Such as 'Qwen3', 'LoRA r=16' and 'base weights not saved'."""
    words = []
    if run["model"]:
        words.append(run["model"])
    if adapter := run["adapter"]:
        words.append(f"{adapter['method']} r={'/'.join(map(str, adapter['ranks']))}")
    elif run["quantised_weights"]:
        words.append("quantised frozen weights")
    if not run["frozen_weights_saved"]:
        words.append("base weights not saved" if run["adapter"] else "frozen weights not saved")
    return words


def _model_text(inspected: Report) -> str:
    """The sizes of a Megatron trainer's model. Any other is named as its user would name it."""
    words = _run_words(inspected.run) if inspected.run else []
    family = inspected.model["family"]
    if family not in _UNNAMED_FAMILIES:
        return ", ".join([*words, _known_facts(inspected.model)])
    if not inspected.run or not inspected.run["model"]:
        words.insert(0, _UNNAMED_FAMILIES[family])
    if trainer := inspected.writer["trainer"]:
        words.insert(0, trainer)
    return ", ".join(words)


def _step_text(inspected: Report) -> str:
    if inspected.step is None:
        return "not recorded"
    if inspected.consumed_samples is None:
        return str(inspected.step)
    return f"{inspected.step}, after {inspected.consumed_samples} samples"


def _batch_text(inspected: Report) -> str:
    if inspected.global_batch is None:
        return "not recorded"
    return f"global batch of {inspected.global_batch} samples"


def _optimizer_text(inspected: Report) -> str:
    optimizer = inspected.optimizer
    if optimizer is None:
        return "none saved"
    states = " ".join(optimizer["states"]) if optimizer["states"] else None
    return _known_facts({**optimizer, "states": states, "groups": len(optimizer["groups"])})


def _size_text(inspected: Report) -> str:
    sizes = inspected.sizes
    parameters = f"{sizes['parameters']:,} parameters ({sizes['trainable_parameters']:,} trainable)"
    files = f"{size_text(sizes['bytes'])} in {sizes['files']} files"
    return f"{parameters} in {sizes['tensors']} tensors; {files}; {size_text(sizes['bytes_per_gpu'])} per GPU"


def _stage_text(stage: StageSummary, has_transformer_layers: bool) -> str:
    words = f"layer files {_as_ranges(stage['layer_files'])}; {stage['parameters']:,} parameters"
    if has_transformer_layers:
        return f"transformer layers {_as_ranges(stage['transformer_layers'])}; {words}"
    return words


def _fit_lines(fits: list[Fit]) -> list[str]:
    lines = ["", "   TP   PP   DP   EP  state per GPU"]
    for fit in fits:
        line = f"{fit['tp']:5d}{fit['pp']:5d}{fit['dp']:5d}{fit['ep']:5d}  {size_text(fit['bytes_per_gpu']):>13}"
        if not fit["batch_divides"]:
            line += "  (the global batch does not divide)"
        lines.append(line)
    return lines


def report(inspected: Report) -> str:
    """What `inspect` has found, as a table."""
    rows = [
        ("Checkpoint", f"{inspected.path} ({inspected.format})"),
        ("Writer", _writer_text(inspected)),
        ("Topology", _topology_text(inspected)),
        ("Model", _model_text(inspected)),
        ("Precision", inspected.precision),
        ("Step", _step_text(inspected)),
        ("Batch", _batch_text(inspected)),
        ("Optimizer", _optimizer_text(inspected)),
        ("Size", _size_text(inspected)),
    ]
    for index, stage in enumerate(inspected.stages):
        rows.append((f"Stage {index}", _stage_text(stage, "num_layers" in inspected.model)))
    rows.append(("Valid TP", _as_ranges(inspected.valid["tp"])))
    rows.append(("Valid PP", _as_ranges(inspected.valid["pp"])))
    if _has_experts(inspected):
        rows.append(("Valid EP", _as_ranges(inspected.valid["ep"])))
    for warning in inspected.warnings:
        rows.append(("Warning", warning))

    lines = [label.ljust(_LABEL_WIDTH) + value for label, value in rows]
    if inspected.fits is not None:
        lines += _fit_lines(inspected.fits)
    return text(lines)


def comparison(outcome: Comparison) -> str:
    """What `diff` has found."""
    if outcome.same:
        what = "tensors" if outcome.weights_only else "tensors and the run state"
        summary = f"No differences: {outcome.compared} {what} are the same."
    else:
        summary = f"The checkpoints differ in {counted(len(outcome.differences), 'place')}."
    return text([*_notes(outcome.notes), *_first(outcome.differences), summary])


def verdict(outcome: Verdict) -> str:
    """What `verify` has found."""
    problems = _first([problem.message for problem in outcome.problems])
    ending = "no problem found" if outcome.ok else counted(len(outcome.problems), "problem")
    summary = f"Checked {outcome.files} files, {size_text(outcome.nbytes)}: {ending}."
    return text([*_notes(outcome.notes), *problems, summary])
