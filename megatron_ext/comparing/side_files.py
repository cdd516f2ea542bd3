"""Compares the files around a checkpoint's own: a wrapper's scheduler, progress and generators, and configs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_ext.comparing.findings import Findings, side_name
from megatron_ext.containers import safetensors, torch_read
from megatron_ext.containers.compare import differences
from megatron_ext.core import limits
from megatron_ext.core.differences import Difference, DifferenceKind
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.notes import Note
from megatron_ext.engine.piecewise import same_checked_views
from megatron_ext.storage.files import read_json, same_bytes

# Trainer and Accelerate restore a run from these, so a side that lacks one resumes differently.
_RESTORED = (
    r"trainer_state\.json|(scheduler|scaler|optimizer|sampler|dl_state_dict)(_\d+)?\.(pt|bin)"
    r"|custom_checkpoint_\d+\.pkl|rng_state_0\.pth|random_states_0\.pkl"
)
_GENERATORS = r"rng_state_\d+\.pth|random_states_\d+\.pkl"
_TRAINER_LAYOUT_KEYS = ("train_batch_size", "best_model_checkpoint", "best_global_step")
_PARSED_SUFFIXES = (".json", ".safetensors", ".pt", ".pth", ".bin", ".pkl")


def _with_numbered_generators(files: Mapping[str, Path]) -> dict[str, Path]:
    """Trainer leaves the number out of the name where there is one rank."""
    numbered = dict(files)
    if "rng_state.pth" in numbered:
        numbered["rng_state_0.pth"] = numbered.pop("rng_state.pth")
    return numbered


def _content(path: Path, check_crc: bool) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.load(path)
    if path.suffix != ".json":
        return torch_read.load(path, check_crc)
    content = read_json(path, limits.TRAINER_STATE_BYTES)
    if path.name == "trainer_state.json":
        return {key: value for key, value in content.items() if key not in _TRAINER_LAYOUT_KEYS}
    return content


def _file_differences(name: str, a: Path, b: Path, check_crc: bool) -> list[Difference]:
    """By content where we know the format, since equal objects need not be saved as equal bytes."""
    if same_bytes(a, b):
        return []
    if a.suffix not in _PARSED_SUFFIXES:
        return [Difference(DifferenceKind.FILE_BYTES, name)]
    try:
        entries = list(differences(_content(a, check_crc), _content(b, check_crc), same_checked_views))
    except DamagedError as error:
        return [Difference(DifferenceKind.UNREADABLE_FILE, name, facts={"error": str(error)})]
    result = []
    for entry in entries:
        entry = entry.removeprefix(": ")  # what differs at the top of a file has no path
        result.append(Difference(DifferenceKind.FILE_ENTRY, name, facts={"entry": entry}))
    return result


def compare(files_a: Mapping[str, Path], files_b: Mapping[str, Path], check_crc: bool) -> Findings:
    """Compares the files of the same name.

    A file that only one side has counts if a run is restored from it. Generators of further ranks do not.
    """
    files_a = _with_numbered_generators(files_a)
    files_b = _with_numbered_generators(files_b)
    findings = Findings()
    unmatched = []
    for name in sorted({*files_a, *files_b}):
        if name in files_a and name in files_b:
            findings.differences += _file_differences(name, files_a[name], files_b[name], check_crc)
        elif re.fullmatch(_RESTORED, name):
            findings.differences.append(Difference(DifferenceKind.ONE_SIDED, name, side=side_name(name in files_a)))
        elif not re.fullmatch(_GENERATORS, name):
            unmatched.append(name)
    if unmatched:
        findings.notes.append(Note.of("diff-unmatched-files", names=unmatched))
    return findings
