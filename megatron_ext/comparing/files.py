"""Compares the files around the rank files: a wrapper's scheduler, progress and generators, and configs."""

from __future__ import annotations

import filecmp
import re
from pathlib import Path
from typing import Any

from megatron_ext.comparing.findings import Findings, only_in
from megatron_ext.comparing.run import same_checked_views
from megatron_ext.containers import safetensors, torch_read
from megatron_ext.containers.compare import differences
from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.formats.deepspeed import side_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.ranks import CONFIGS
from megatron_ext.formats.deepspeed.target.run_state_writer import LAYOUT_ARGS
from megatron_ext.storage.files import read_json

# Hidden files, the scripts that DeepSpeed copies in, and GPT-NeoX's configs, which are compared as settings.
_PASSED_OVER = rf"(.*/)?\..*|zero_to_(fp32|torch)\.py|{CONFIGS}/.*"
# Trainer and Accelerate restore a run from these, so a side that lacks one resumes differently.
_RESTORED = (
    r"trainer_state\.json|(scheduler|scaler|optimizer|sampler|dl_state_dict)(_\d+)?\.(pt|bin)"
    r"|custom_checkpoint_\d+\.pkl|rng_state_0\.pth|random_states_0\.pkl"
)
_GENERATORS = r"rng_state_\d+\.pth|random_states_\d+\.pkl"
_TRAINER_LAYOUT_KEYS = ("train_batch_size", "best_model_checkpoint", "best_global_step")
_NEOX_LAYOUT_KEYS = (
    *LAYOUT_ARGS,
    *("pipe_parallel_size", "pipe_partition_method", "zero_optimization", "original_vocab_size"),
    *("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "checkpoint_validation_with_forward_pass"),
)


def _files_of(checkpoint: DeepSpeedCheckpoint) -> dict[str, Path]:
    """By their names in the save directory or the tag folder."""
    location = checkpoint.location
    files = {}
    for path in side_files.in_tag_folder(location):
        files[path.relative_to(location.folder).as_posix()] = path
    for path in side_files.in_save_directory(location):
        assert location.save
        files[path.relative_to(location.save).as_posix()] = path
    if "rng_state.pth" in files:  # Trainer leaves the number out where there is one rank
        files["rng_state_0.pth"] = files.pop("rng_state.pth")
    return {name: path for name, path in files.items() if not re.fullmatch(_PASSED_OVER, name)}


def _same_bytes(a: Path, b: Path) -> bool:
    filecmp.clear_cache()
    try:
        return filecmp.cmp(a, b, shallow=False)
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def _content(path: Path, check_crc: bool) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.load(path)
    if path.suffix != ".json":
        return torch_read.load(path, check_crc)
    content = read_json(path, limits.TRAINER_STATE_BYTES)
    if path.name == "trainer_state.json":
        return {key: value for key, value in content.items() if key not in _TRAINER_LAYOUT_KEYS}
    return content


def _file_differences(name: str, a: Path, b: Path, check_crc: bool) -> list[str]:
    """By content where we know the format, since equal objects need not be saved as equal bytes."""
    if _same_bytes(a, b):
        return []
    if a.suffix not in (".json", ".safetensors", ".pt", ".pth", ".bin", ".pkl"):
        return [f"{name}: the files differ"]
    try:
        lines = differences(_content(a, check_crc), _content(b, check_crc), same_checked_views)
        return [f"{name}: {line.removeprefix(': ')}" for line in lines]
    except DamagedError as error:
        return [f"{name}: the files differ, and one cannot be read: {error}"]


def _neox_settings(a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint) -> list[str]:
    """GPT-NeoX records most of what its model computes only in its configs."""
    if not all((checkpoint.location.folder / CONFIGS).is_dir() for checkpoint in (a, b)):
        return []
    sides = [{key: value for key, value in own.native.args.items() if key not in _NEOX_LAYOUT_KEYS} for own in (a, b)]
    return list(differences(sides[0], sides[1], same_checked_views, "args"))


def compare(a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint, check_crc: bool) -> Findings:
    """A file that only one side has counts if a run is restored from it. Generators of further ranks do not."""
    files_a, files_b = _files_of(a), _files_of(b)
    findings = Findings(differences=_neox_settings(a, b))
    unmatched = []
    for name in sorted({*files_a, *files_b}):
        if name in files_a and name in files_b:
            findings.differences += _file_differences(name, files_a[name], files_b[name], check_crc)
        elif re.fullmatch(_RESTORED, name):
            findings.differences.append(only_in(name, name in files_a))
        elif not re.fullmatch(_GENERATORS, name):
            unmatched.append(name)
    if unmatched:
        findings.notes.append(f"Only one side has these files, from which no run is restored: {some(unmatched)}.")
    return findings
