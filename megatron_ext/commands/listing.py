"""list: the checkpoints of a run, and the newest of them that is sound."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, printed_runs, reading
from megatron_ext.commands.verify import verify
from megatron_ext.comparing import consistency
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, DamagedError, NotFoundError
from megatron_ext.formats import registry, search
from megatron_ext.options import PathLike, ReadOptions, check
from megatron_ext.storage import first_reads, folders
from megatron_ext.storage.buckets import RemoteError
from megatron_ext.trainers.wrappers import recognition
from megatron_ext.wording import sentences

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What the trainers call a save. A folder of such a name counts even if its job was killed before it wrote a file.
_NAMED_BY_STEP = re.compile(r"(global_step_?|iter_|checkpoint-|step-)(?P<step>[0-9]{1,18})")
_LEVELS = 4


@dataclass(frozen=True)
class Listed:
    """One checkpoint. What a broken one does not tell is None."""

    path: str
    step: int | None
    nbytes: int
    date: str | None  # when its last file was written, in ISO 8601
    format: str | None = None
    topology: str | None = None
    has_optimizer: bool | None = None
    complete: bool = False  # all its files are there, and make one save. Only `verify` reads their bytes
    problem: str | None = None
    is_latest: bool = False  # the run's own marker names it


@dataclass(frozen=True)
class Listing:
    """What `list` has found, oldest first. dataclasses.asdict gives what --json prints."""

    run: str
    checkpoints: list[Listed]
    version: int = 1

    def __repr__(self) -> str:
        return printed_runs.listing(self)


def _folder_found_at(path: Path) -> Path | None:
    """The folder or file that a command would read. None if there is none, or if it would have to choose one."""
    try:
        _, location = registry.find(path, None)
    except RemoteError:
        raise
    except CheckpointError:
        return None
    return None if location.note else location.file or location.folder


def _is_one_checkpoint(path: Path) -> bool:
    if _NAMED_BY_STEP.fullmatch(path.name) and len(search.saves_below(path, registry.is_save)) <= 1:
        return True
    is_trainers = path.name.startswith("checkpoint-") and bool(_NAMED_BY_STEP.fullmatch(path.name))
    return is_trainers or (
        registry.is_save(path) and bool(recognition.wrapper_of(path) or _folder_found_at(path) == path)
    )


def _checkpoints_in(path: Path, levels: int) -> list[Path]:
    if _is_one_checkpoint(path):
        return [path]
    if levels == 0 or not folders.is_listable(path):
        return []
    found = []
    for entry in folders.entries(path):
        is_another_name = folders.is_link(entry) and folders.real_path(entry).parent == folders.real_path(path)
        if not entry.name.startswith(".") and not is_another_name:
            found += _checkpoints_in(entry, levels - 1)
    return found


def _problem(checkpoint: Checkpoint, path: Path) -> str | None:
    if checkpoint.is_run and checkpoint.wrapper is None and folders.exists(path / "training_args.bin"):
        return "trainer_state.json is missing, which Trainer writes last."
    faults = consistency.faults_in_index(checkpoint)
    return sentences.sentence(faults[0].why) if faults else None


def _listed(path: Path, latest: Path | None, options: ReadOptions) -> Listed:
    versions = [first_reads.version_of(file) for file in folders.files_under(path)]
    written_ns = max((version.modified_ns for version in versions), default=0)
    named = _NAMED_BY_STEP.fullmatch(path.name)
    listed = Listed(
        path=str(path),
        step=int(named["step"]) if named else None,
        nbytes=sum(version.nbytes for version in versions),
        date=datetime.fromtimestamp(written_ns // 10**9, timezone.utc).isoformat() if written_ns else None,
        is_latest=latest is not None and latest.is_relative_to(path),
    )
    try:
        checkpoint = reading.read(path, options)
        problem = _problem(checkpoint, path)
    except RemoteError:
        raise
    except CheckpointError as error:
        return replace(listed, problem=str(error))
    return replace(
        listed,
        step=listed.step if checkpoint.progress.step is None else checkpoint.progress.step,
        format=checkpoint.format,
        topology=str(checkpoint.topology) if checkpoint.is_run else None,
        has_optimizer=bool(checkpoint.optimizer or checkpoint.unusable_optimizer),
        complete=problem is None,
        problem=problem,
    )


def list_checkpoints(
    run: PathLike, *, progress: Callable[[int, int], None] | None = None, **options: Unpack[ReadOptions]
) -> Listing:
    """Every checkpoint in a run's folder or below it, from their indexes alone."""
    check(options, ReadOptions)
    arguments.check({**options, "progress": progress})
    if options.get("tag") is not None:
        raise CheckpointError("All of a run's checkpoints are listed. Leave --tag out.")
    folder = folders.absolute(arguments.source_path(run, options))
    if not folders.exists(folder):
        raise NotFoundError(f"{folder} does not exist. Give the folder into which the job saves.")

    paths = _checkpoints_in(folder, _LEVELS)
    parents = dict.fromkeys(path.parent for path in paths if path != folder)
    markers = {parent: _folder_found_at(parent) for parent in parents}
    sizes = [sum(map(folders.size_of, folders.files_under(path))) for path in paths]
    found = []
    total_bytes = sum(sizes)
    for path, done_bytes in zip(paths, accumulate(sizes), strict=True):
        found.append(_listed(path, markers.get(path.parent), options))
        if progress:
            progress(done_bytes, total_bytes)
    return Listing(str(folder), sorted(found, key=lambda each: (each.step or 0, each.date or "")))


def last_good(
    run: PathLike,
    *,
    progress: Callable[[int, int], None] | None = None,
    notify: Callable[[str], None] | None = None,
    **options: Unpack[ReadOptions],
) -> str | None:
    """The path of the newest checkpoint that passes `verify`, if any does. `notify` hears why a newer one did not."""
    checkpoints = list_checkpoints(run, **options).checkpoints
    has_optimizers = any(listed.has_optimizer for listed in checkpoints)
    for listed in reversed(checkpoints):
        if listed.complete and has_optimizers and not listed.has_optimizer:
            problem: str | None = "It has no optimizer state, and others have."
        else:
            problem = _why_not_good(listed, progress, options)
        if problem is None:
            return listed.path
        if notify:
            notify(f"Passing over {listed.path}: {problem}")
    return None


def _why_not_good(listed: Listed, progress: Callable[[int, int], None] | None, options: ReadOptions) -> str | None:
    """A checkpoint that we cannot read at all is refused, and not passed over: it may well be sound."""
    try:
        verdict = verify(listed.path, progress=progress, **options)
    except (NotFoundError, DamagedError) as error:
        return str(error)
    return listed.problem if verdict.ok else verdict.problems[0].message
