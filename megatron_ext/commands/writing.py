"""The last step of every writing command: check the paths, and run the plan."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_ext import __version__
from megatron_ext.commands import arguments, reading
from megatron_ext.core import losses
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, plain, some, well_formed
from megatron_ext.core.plan import Plan
from megatron_ext.engine import run, team
from megatron_ext.engine.staging import Staging, check_apart
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Format, Target
from megatron_ext.options import PathLike, ReadOptions, RunOptions
from megatron_ext.storage import first_reads, folders
from megatron_ext.wording import sentences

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
    """Begins a writing command, before it reads anything. Gives DST as an absolute path."""
    path = Path(os.path.realpath(arguments.local_path(target, "DST")))
    if not path.name or len(os.fsencode(path.name)) > 200:
        raise CheckpointError(f"DST '{target}' needs a name of 1 to 200 bytes.")
    first_reads.start()
    return path


def open_pair(source: PathLike, target: PathLike, options: ReadOptions) -> tuple[Checkpoint, Path]:
    """A DeepSpeed checkpoint, and a path that cannot harm it."""
    path = target_path(target)
    checkpoint = reading.read(source, options)
    if not checkpoint.is_run:
        raise CheckpointError(f"{source} holds a model's weights, not a DeepSpeed checkpoint. Use 'import' first.")
    location = checkpoint.location
    check_apart(path, [location.folder], [*filter(None, [location.save]), Path(source)])
    return checkpoint, path


def _as_first_read() -> first_reads.FirstReads:
    """Markers do not count: a running job may move on to its next save."""
    markers = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")
    return {path: version for path, version in first_reads.stop().items() if path.name not in markers}


def _request_text(request: object, options: Mapping[str, Any]) -> str:
    """All that decides the output, besides the source's files."""
    neutral = {*RunOptions.__optional_keys__, "tag", "replace", "function"}  # these show in the files or the request
    deciding = {key: value for key, value in options.items() if key not in neutral and value is not None}
    deciding = {key: value for key, value in deciding.items() if value not in ((), [], {}) and value is not False}
    deciding["check_crc"] = options.get("check_crc", True)
    deciding["accept_loss"] = sorted(name.value for name in losses.accepted_names(options.get("accept_loss")))
    if "rules" in deciding:
        deciding["rules"] = run.snapshot([Path(deciding["rules"])])
    return repr((__version__, request, sorted(deciding.items())))


def _check_links(checkpoint: Checkpoint, target: Path, sources: Collection[Path]) -> list[str]:
    """Refuses a DST inside a linked folder that is copied. Gives a note on links whose files are not."""
    location = checkpoint.location
    if checkpoint.format != registry.NATIVE:
        return []
    root = location.save if location.save and checkpoint.wrapper else location.folder
    links = folders.links_under(root)
    if not links:
        return []
    used = {*sources, *(parent for path in sources for parent in path.parents)}
    check_apart(target, [link for link in links if link in used])
    if left_out := [link for link in links if link not in used and not link.is_file()]:
        return [f"Nothing is taken from these links in the source: {some(left_out)}."]
    return []


def write(writer: Format, checkpoints: Sequence[Checkpoint], target: Target, request: str) -> Result:
    """Lays the checkpoints out, and runs the plan. With the options, `request` identifies a run to continue."""
    with well_formed(checkpoints[0].location.folder):
        laid_out = writer.lay_out(checkpoints, target)
    result = _run(laid_out.plan, laid_out.checkpoint, target.path, request, target.options)
    advice = laid_out.advice
    return replace(
        result,
        topology=str(advice.topology) if advice.topology else None,
        bytes_per_gpu=advice.bytes_per_gpu,
        flags=tuple(advice.flags),
        launch=tuple(advice.lines),
    )


def _run(plan: Plan, checkpoint: Checkpoint, target: Path, request: str, options: RunOptions) -> Result:
    arguments.check(options)
    plan.check()
    notes = [sentences.sentence(note) for note in checkpoint.notes]
    notes += sentences.refuse_unaccepted(checkpoint.losses, options.get("accept_loss"))
    as_first_read = _as_first_read()
    sources = list(dict.fromkeys([*checkpoint.files, *as_first_read]))
    if inside := next((path for path in sources if path.resolve().is_relative_to(target)), None):
        raise CheckpointError(f"DST {target} holds {inside}, which is read. Choose another DST.")
    notes += _check_links(checkpoint, target, sources)
    dry_run, overwrite = options.get("dry_run", False), options.get("overwrite", False)
    staging = Staging(target, plan, sources, fsync=False)
    staging.destination.check_place()
    if dry_run or not staging.root.exists():  # else it depends on how far the stopped run got
        staging.destination.check_contents(overwrite)
    for change in staging.destination.repointings():
        notes.append(f"{change.marker} named '{change.old_tag}', and will name '{change.new_tag}'.")
    if dry_run and (problem := staging.space_problem()):
        notes.append(problem)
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
            as_first_read=as_first_read,
        )
        run.execute(plan, target, sources, _request_text(request, options), settings)
    return Result(target, {name: file.nbytes for name, file in plan.files.items()}, not dry_run, tuple(notes))
