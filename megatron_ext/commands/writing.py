"""The steps that all writing commands share: begin, read the source, and after the transforms lay out and run."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ext.commands import arguments, printed, reading, request
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, plain, well_formed
from megatron_ext.core.notes import Note
from megatron_ext.engine import launcher, upload
from megatron_ext.engine.run import Ending, Settings, execute
from megatron_ext.engine.staging import Staging, check_apart
from megatron_ext.formats.protocol import Format, LaidOut, Target
from megatron_ext.options import PathLike, ReadOptions, RunOptions
from megatron_ext.storage import first_reads, folders
from megatron_ext.storage.remote import RemotePath, as_path
from megatron_ext.wording import sentences

log = logging.getLogger("megatron_ext")

_LONGEST_NAME_BYTES = 200  # leaves room for the longer names of the hidden files beside DST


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
    pending: bool = False  # this task's share is written, and the result appears when the last task ends
    by_this_task: bool = True  # of the tasks that shared the command, this one has published the result

    @property
    def nbytes(self) -> int:
        """The size of all the files together."""
        return sum(self.files.values())

    def __repr__(self) -> str:
        return printed.result(self)


def begin(target: PathLike, options: arguments.Options) -> Target[arguments.Options]:
    """Checks DST, and from here on records which files are read. It must come before the command reads any."""
    path = folders.real_path(arguments.target_path(target, options))
    if not 1 <= len(os.fsencode(path.name)) <= _LONGEST_NAME_BYTES:
        raise CheckpointError(f"DST '{target}' needs a name of 1 to {_LONGEST_NAME_BYTES} bytes.")
    first_reads.start()
    return Target(path, options)


def read_source(source: PathLike, destination: Target[ReadOptions], may_be_model: bool = False) -> Checkpoint:
    """Opens a training run's checkpoint, and makes sure that writing DST cannot harm it."""
    checkpoint = reading.read(source, destination.options)
    if not checkpoint.is_run and not may_be_model:
        raise CheckpointError(f"{source} holds a model's weights, not a training run's checkpoint. Use 'import' first.")

    location = checkpoint.location
    save_directories = [part.save for part in location.parts if part.save]
    if location.file and not location.save:  # it may lie in any folder, such as the current one
        check_apart(destination.path, [location.file], [location.folder])
    else:
        check_apart(destination.path, [part.folder for part in location.parts], [*save_directories, as_path(source)])
    return checkpoint


def lay_out(writer: Format, checkpoints: Sequence[Checkpoint], destination: Target) -> LaidOut:
    """Plans the result's files in the writer's format."""
    with well_formed(checkpoints[0].location.folder):
        return writer.lay_out(checkpoints, destination)


def _refuse_sources_inside(target: Path, source_files: Collection[Path]) -> None:
    for path in source_files:
        if folders.real_path(path).is_relative_to(target):
            raise CheckpointError(f"DST {target} holds {path}, which is read. Choose another DST.")


def _folder_of_this_save(checkpoint: Checkpoint) -> Path:
    """The outermost folder that belongs to this checkpoint alone. A wrapper's does; other saves share any other."""
    location = checkpoint.location
    if location.file and not location.save:
        return location.file
    if checkpoint.wrapper and location.save and location.folder.is_relative_to(location.save):
        return location.save
    return location.folder


def _check_links(checkpoint: Checkpoint, target: Path, source_files: Collection[Path]) -> list[Note]:
    """Refuses a DST inside a linked folder that is copied. Gives a note on links whose files are not."""
    if not checkpoint.is_run:  # only a run's folder is copied along
        return []
    links = folders.links_under(_folder_of_this_save(checkpoint))
    if not links:
        return []

    used = set(source_files)
    for path in source_files:
        used.update(path.parents)
    check_apart(target, [link for link in links if link in used])

    left_out = [link for link in links if link not in used and not folders.is_file(link)]
    if left_out:
        return [Note.of("source-links-left-out", links=left_out)]
    return []


def _check_destination(staging: Staging, options: RunOptions, launch: launcher.Launch) -> list[str]:
    """Refuses a DST that cannot or may not be written. Gives sentences on what writing it would bring about."""
    staging.destination.check_place()
    # Otherwise it depends on how far a stopped run got, or the other tasks have.
    if options["dry_run"] or (launch.kind == "alone" and not folders.exists(staging.root)):
        staging.destination.check_contents(options["overwrite"])

    warnings = []
    for change in staging.destination.repointings():
        note = Note.of("marker-will-change", marker=change.marker, old_tag=change.old_tag, new_tag=change.new_tag)
        warnings.append(sentences.sentence(note))
    if options["dry_run"] and (problem := staging.space_problem()):
        warnings.append(sentences.sentence(problem))
    return warnings


class _CallersProgress:
    """The caller's function. The engine takes any OSError for one of DST's, so the function's own is kept apart."""

    def __init__(self, report: Callable[[int, int], None] | None) -> None:
        self._report = report
        self._error: Exception | None = None

    def __call__(self, done_bytes: int, total_bytes: int) -> None:
        try:
            if self._report:
                self._report(done_bytes, total_bytes)
        except Exception as error:
            self._error = error
            raise

    def __enter__(self) -> _CallersProgress:
        return self

    def __exit__(self, *raised: object) -> None:
        if self._error:
            raise self._error from None


def _engine_settings(options: RunOptions, launch: launcher.Launch, as_first_read: first_reads.FirstReads) -> Settings:
    return Settings(
        overwrite=options["overwrite"],
        restart=options["restart"],
        fsync=options["fsync"],
        lock=options["lock"],
        workers=options["workers"],
        memory=options["memory"],
        launch=launch,
        progress=options["progress"],
        as_first_read=as_first_read,
    )


def _result(laid_out: LaidOut, target: Path, written: bool, warnings: Sequence[str]) -> Result:
    advice = laid_out.advice
    return Result(
        path=target,
        files={name: file.nbytes for name, file in laid_out.plan.files.items()},
        written=written,
        notes=tuple(warnings),
        topology=str(advice.topology) if advice.topology else None,
        bytes_per_gpu=advice.bytes_per_gpu,
        flags=tuple(advice.flags),
        launch=tuple(advice.lines),
    )


def run(laid_out: LaidOut, destination: Target[RunOptions], command: str) -> Result:
    """Makes the last checks, tells the user the notes and, unless it is a dry run, writes the files.

    `command` and the options identify a stopped run to continue.
    """
    plan = laid_out.plan
    checkpoint = laid_out.checkpoint
    options = destination.options
    plan.check()
    warnings = [sentences.sentence(note) for note in checkpoint.notes]
    warnings += sentences.refuse_unaccepted(checkpoint.losses, options["accept_loss"])

    as_first_read = first_reads.stop()
    source_files = list(dict.fromkeys([*checkpoint.files, *as_first_read]))
    _refuse_sources_inside(destination.path, source_files)
    warnings += map(sentences.sentence, _check_links(checkpoint, destination.path, source_files))
    launch = launcher.detect_launch(options["distributed"], options["array"])
    if isinstance(destination.path, RemotePath):
        upload.check_target(destination.path, plan, options["overwrite"], launch.world_size)
    else:
        warnings += _check_destination(Staging(destination.path, plan, source_files, fsync=False), options, launch)

    notify = options["notify"] or log.warning
    for warning in warnings:
        notify(plain(warning))

    result = _result(laid_out, destination.path, not options["dry_run"], warnings)
    if options["dry_run"]:
        return replace(result, by_this_task=launch.rank == 0)
    with _CallersProgress(options["progress"]) as progress:
        settings = _engine_settings({**options, "progress": progress}, launch, as_first_read)
        if isinstance(destination.path, RemotePath):
            upload.execute(plan, destination.path, source_files, request.text(command, options), settings)
            return result
        ending = execute(plan, destination.path, source_files, request.text(command, options), settings)
    return replace(result, pending=ending is Ending.LEFT_TO_THE_LAST, by_this_task=ending is Ending.PUBLISHED)
