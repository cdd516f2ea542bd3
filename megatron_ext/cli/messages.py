"""All that the command line prints. Text from a checkpoint passes through `plain` or `quoting` on its way."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from megatron_ext.core import quoting
from megatron_ext.core.errors import plain, size_text

if TYPE_CHECKING:
    from megatron_ext import Comparison, Report, Result, Verdict

_LISTED = 40


def say(*lines: str) -> None:
    for line in lines:
        print(plain(line), flush=True)


def warn(text: str) -> None:
    print(f"warning: {plain(text)}", file=sys.stderr, flush=True)


def fail(text: str) -> None:
    print(f"error: {plain(text)}", file=sys.stderr, flush=True)


def as_json(report: Any) -> None:
    print(json.dumps(asdict(report), indent=2))


def listed(lines: list[str]) -> None:
    say(*lines[:_LISTED], *[f"... and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED))


def result(done: Result, seconds: float) -> None:
    what = f"{len(done.files)} file{'s' * (len(done.files) != 1)}, {size_text(done.nbytes)}"
    where = f"{done.path}" + (f" ({done.topology})" if done.topology else "")
    if done.written:
        say(f"Wrote {what}, to {where} in {seconds:.1f} s.")
    else:
        say(f"Dry run: would write {what}, to {where}.")
        listed([f"  {size_text(nbytes):>9}  {name}" for name, nbytes in sorted(done.files.items())])
    if done.bytes_per_gpu is not None:
        say(f"State per GPU: {size_text(done.bytes_per_gpu)} of weights and optimizer state on the fullest.")
    say(*done.launch)
    if done.flags:
        say("Trainer flags:")
        print(f"  {quoting.shell_line(done.flags)}", flush=True)  # `plain` would change the names in it


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs) or "none"


def _facts(facts: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in facts.items() if value is not None)


def report(found: Report) -> None:
    topology, sizes, optimizer = found.topology, found.sizes, found.optimizer
    degrees = [key for key in ("tp", "pp", "dp", "ep") if key != "ep" or found.valid["ep"] != [1]]
    rows = {
        "Checkpoint": f"{found.path} ({found.format})",
        "Writer": ", ".join(
            filter(
                None,
                [found.writer["trainer"], f"DeepSpeed {found.writer['deepspeed'] or '(release not recorded)'}"],
            )
        ),
        "Topology": " ".join(f"{key.upper()}{topology[key]}" for key in degrees)
        + f", ZeRO stage {found.zero_stage}" * (found.zero_stage is not None),
        "Model": _facts(found.model),
        "Precision": found.precision,
        "Step": "not recorded" if found.step is None else f"{found.step}, after {found.consumed_samples} samples",
        "Batch": "not recorded" if found.global_batch is None else f"global batch of {found.global_batch} samples",
        "Optimizer": "none saved",
        "Size": f"{sizes['parameters']:,} parameters ({sizes['trainable_parameters']:,} trainable) "
        f"in {sizes['tensors']} tensors; "
        f"{size_text(sizes['bytes'])} in {sizes['files']} files; {size_text(sizes['bytes_per_gpu'])} per GPU",
    }
    if optimizer:
        shown = {
            **optimizer,
            "states": " ".join(optimizer["states"]) or None,
            "groups": len(optimizer["groups"]),
        }
        rows["Optimizer"] = _facts(shown)
    for index, stage in enumerate(found.stages):
        blocks = f"transformer layers {_ranges(stage['transformer_layers'])}; " * ("num_layers" in found.model)
        rows[f"Stage {index}"] = (
            f"{blocks}layer files {_ranges(stage['layer_files'])}; {stage['parameters']:,} parameters"
        )
    rows |= {f"Valid {key.upper()}": _ranges(found.valid[key]) for key in degrees if key != "dp"}
    say(
        *(f"{label:<11}{text}" for label, text in rows.items()),
        *(f"{'Warning':<11}{text}" for text in found.warnings),
    )
    if found.fits is not None:
        say("", "   TP   PP   DP   EP  state per GPU")
        for fit in found.fits:
            batch = "" if fit["batch_divides"] else "  (the global batch does not divide)"
            say(
                "".join(f"{fit[key]:5d}" for key in ("tp", "pp", "dp", "ep"))
                + f"  {size_text(fit['bytes_per_gpu']):>13}{batch}"
            )


def comparison(found: Comparison) -> None:
    say(*(f"note: {note}" for note in found.notes))
    listed(found.differences)
    if found.same:
        what = "tensors" if found.weights_only else "tensors and the run state"
        say(f"No differences: {found.compared} {what} are the same.")
    else:
        say(f"The checkpoints differ in {len(found.differences)} place{'s' * (len(found.differences) > 1)}.")


def verdict(found: Verdict) -> None:
    say(*(f"note: {note}" for note in found.notes))
    listed([problem.message for problem in found.problems])
    count = len(found.problems)
    ending = "no problem found" if found.ok else f"{count} problem{'s' * (count > 1)}"
    say(f"Checked {found.files} files, {size_text(found.nbytes)}: {ending}.")
