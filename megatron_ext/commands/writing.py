"""The last step of every writing command: check the paths, and run the plan."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from megatron_ext import __version__, losses
from megatron_ext.commands import reading
from megatron_ext.commands.options import PathLike, ReadOptions, RunOptions
from megatron_ext.errors import CheckpointError, plain
from megatron_ext.executor import run, team
from megatron_ext.executor.staging import Staging, check_apart
from megatron_ext.formats import side_files
from megatron_ext.formats.checkpoint import Checkpoint
from megatron_ext.planner.plan import Plan

log = logging.getLogger("megatron_ext")


@dataclass(frozen=True)
class Result:
    """What a command wrote or, in a dry run, would write."""

    path: Path
    files: dict[str, int]  # bytes, by path inside `path`
    written: bool
    notes: tuple[str, ...] = ()
    topology: str | None = None
    bytes_per_gpu: int | None = None
    flags: tuple[str, ...] = ()  # the trainer's command-line arguments
    launch: tuple[str, ...] = ()  # what else the job needs, in words

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())


def target_path(target: PathLike) -> Path:
    path = Path(target).resolve()
    if not path.name or len(path.name.encode()) > 200:
        raise CheckpointError(f"DST '{target}' needs a name of 1 to 200 bytes.")
    return path


def open_pair(source: PathLike, target: PathLike, options: ReadOptions) -> tuple[Checkpoint, Path]:
    """A DeepSpeed checkpoint, and a path that cannot harm it."""
    checkpoint, path = reading.read(source, options), target_path(target)
    if checkpoint.format == "state_dict":
        raise CheckpointError(f"{source} holds a model's weights, not a DeepSpeed checkpoint. Use 'import' first.")
    location = checkpoint.location
    check_apart(path, [location.folder], [*filter(None, [location.save]), Path(source)])
    return checkpoint, path


def finish(plan: Plan, checkpoint: Checkpoint, target: Path, request: object, options: RunOptions) -> Result:
    """`request` holds the command's own arguments. With the options, they identify a run that may be continued."""
    plan.check()
    location, notes = checkpoint.location, list(checkpoint.notes)
    notes += losses.refuse_unaccepted(checkpoint.losses, options.get("accept_loss"))
    sources = list(checkpoint.files)
    if checkpoint.format != "state_dict":
        sources += [*side_files.in_tag_folder(location), *side_files.in_save_directory(location)]
    if inside := next((path for path in checkpoint.files if path.resolve().is_relative_to(target)), None):
        raise CheckpointError(f"DST {target} holds {inside}, which is read. Choose another DST.")
    dry_run, overwrite = options.get("dry_run", False), options.get("overwrite", False)
    if dry_run:
        staging = Staging(target, plan, fsync=False)
        staging.check_target(overwrite)
        notes += filter(None, [staging.space_problem()])
    for note in notes:
        (options.get("notify") or log.warning)(plain(note))
    if not dry_run:
        settings = run.Settings(
            overwrite=overwrite,
            restart=options.get("restart", False),
            fsync=options.get("fsync", True),
            lock=options.get("lock", True),
            workers=options.get("workers"),
            memory=options.get("memory"),
            launch=team.detect() if options.get("distributed") else team.Launch(),
            progress=options.get("progress"),
        )
        neutral = {
            *RunOptions.__optional_keys__,
            "tag",
            "rules",
        }  # the last two show in the files that are read
        deciding = {key: value for key, value in options.items() if key not in neutral and value is not None}
        deciding.setdefault("check_crc", True)
        deciding["accept_loss"] = sorted(name.value for name in losses.accepted_names(options.get("accept_loss")))
        run.execute(plan, target, sources, repr((__version__, request, sorted(deciding.items()))), settings)
    return Result(target, {name: file.nbytes for name, file in plan.files.items()}, not dry_run, tuple(notes))
