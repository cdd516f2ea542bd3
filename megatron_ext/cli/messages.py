"""All that the command line prints. Text from a checkpoint passes through `plain` or `quoting` on its way."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from megatron_ext.core import quoting
from megatron_ext.core.errors import plain, size_text

if TYPE_CHECKING:
    from megatron_ext import Comparison, Report, Result, Verdict
    from megatron_ext.formats.description import Fit, StageSummary
    from megatron_ext.trainers.run_summary import RunSummary

_MOST_LISTED = 40  # lines
_LABEL_WIDTH = 11  # of the left column of a report
_UNNAMED_FAMILIES = {"plain": "a PyTorch module", "pipeline": "a PipelineModule"}


def say(*lines: str) -> None:
    """Prints lines to the standard output."""
    for line in lines:
        print(plain(line), flush=True)


def warn(text: str) -> None:
    """Prints a warning to the standard error."""
    print(f"warning: {plain(text)}", file=sys.stderr, flush=True)


def fail(text: str) -> None:
    """Prints why a command failed to the standard error."""
    print(f"error: {plain(text)}", file=sys.stderr, flush=True)


def as_json(outcome: Report | Comparison | Verdict) -> None:
    """Prints all fields of what a command has found, for a program to read."""
    print(json.dumps(asdict(outcome), indent=2))


def _say_first(lines: list[str]) -> None:
    """Prints the start of a list that may be long."""
    say(*lines[:_MOST_LISTED])
    if len(lines) > _MOST_LISTED:
        say(f"... and {len(lines) - _MOST_LISTED} more")


def _say_notes(notes: list[str]) -> None:
    for note in notes:
        say(f"note: {note}")


def _counted(count: int, noun: str) -> str:
    """'1 file' or '2 files'."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def result(done: Result, seconds: float) -> None:
    """Prints what a writing command has made, or would make, and how to launch a job from it."""
    what = f"{_counted(len(done.files), 'file')}, {size_text(done.nbytes)}"
    where = str(done.path)
    if done.topology:
        where += f" ({done.topology})"
    if done.written:
        say(f"Wrote {what}, to {where} in {seconds:.1f} s.")
    else:
        say(f"Dry run: would write {what}, to {where}.")
        _say_first([f"  {size_text(nbytes):>9}  {name}" for name, nbytes in sorted(done.files.items())])
    if done.bytes_per_gpu is not None:
        say(f"State per GPU: {size_text(done.bytes_per_gpu)} of weights and optimizer state on the fullest.")
    say(*done.launch)
    if done.flags:
        say("Trainer flags:")
        print(f"  {quoting.shell_line(done.flags)}", flush=True)  # `plain` would change the names in it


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
    if trainer := inspected.writer["trainer"]:
        return f"{trainer}, DeepSpeed {release}"
    return f"DeepSpeed {release}"


def _topology_text(inspected: Report) -> str:
    degrees = inspected.topology
    text = f"TP{degrees['tp']} PP{degrees['pp']} DP{degrees['dp']}"
    if _has_experts(inspected):
        text += f" EP{degrees['ep']}"
    if inspected.zero_stage is not None:
        text += f", ZeRO stage {inspected.zero_stage}"
    return text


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
    text = f"layer files {_as_ranges(stage['layer_files'])}; {stage['parameters']:,} parameters"
    if has_transformer_layers:
        return f"transformer layers {_as_ranges(stage['transformer_layers'])}; {text}"
    return text


def _say_row(label: str, text: str) -> None:
    say(label.ljust(_LABEL_WIDTH) + text)


def _say_fits(fits: list[Fit]) -> None:
    say("", "   TP   PP   DP   EP  state per GPU")
    for fit in fits:
        line = f"{fit['tp']:5d}{fit['pp']:5d}{fit['dp']:5d}{fit['ep']:5d}  {size_text(fit['bytes_per_gpu']):>13}"
        if not fit["batch_divides"]:
            line += "  (the global batch does not divide)"
        say(line)


def report(inspected: Report) -> None:
    """Prints what `inspect` has found, as a table."""
    _say_row("Checkpoint", f"{inspected.path} ({inspected.format})")
    _say_row("Writer", _writer_text(inspected))
    _say_row("Topology", _topology_text(inspected))
    _say_row("Model", _model_text(inspected))
    _say_row("Precision", inspected.precision)
    _say_row("Step", _step_text(inspected))
    _say_row("Batch", _batch_text(inspected))
    _say_row("Optimizer", _optimizer_text(inspected))
    _say_row("Size", _size_text(inspected))
    for index, stage in enumerate(inspected.stages):
        _say_row(f"Stage {index}", _stage_text(stage, "num_layers" in inspected.model))
    _say_row("Valid TP", _as_ranges(inspected.valid["tp"]))
    _say_row("Valid PP", _as_ranges(inspected.valid["pp"]))
    if _has_experts(inspected):
        _say_row("Valid EP", _as_ranges(inspected.valid["ep"]))
    for warning in inspected.warnings:
        _say_row("Warning", warning)
    if inspected.fits is not None:
        _say_fits(inspected.fits)


def comparison(outcome: Comparison) -> None:
    """Prints what `diff` has found."""
    _say_notes(outcome.notes)
    _say_first(outcome.differences)
    if outcome.same:
        what = "tensors" if outcome.weights_only else "tensors and the run state"
        say(f"No differences: {outcome.compared} {what} are the same.")
    else:
        say(f"The checkpoints differ in {_counted(len(outcome.differences), 'place')}.")


def verdict(outcome: Verdict) -> None:
    """Prints what `verify` has found."""
    _say_notes(outcome.notes)
    _say_first([problem.message for problem in outcome.problems])
    ending = "no problem found" if outcome.ok else _counted(len(outcome.problems), "problem")
    say(f"Checked {outcome.files} files, {size_text(outcome.nbytes)}: {ending}.")
