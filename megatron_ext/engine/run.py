"""One run of a plan, from the lock to the rename: alone or shared, fresh or continued.

Every task joins the staging folder, and writes its share of the batches. Then one of them seals the files and
publishes them: rank 0 where MPI keeps the ranks in step, and otherwise whichever task ends last.
"""

from __future__ import annotations

import hashlib
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from isal.isal_zlib import crc32

from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.plan import Plan
from megatron_ext.engine import collectives, journal, proofs, ranges, resources
from megatron_ext.engine.journal import Journal, Receipt
from megatron_ext.engine.launcher import Launch
from megatron_ext.engine.ranges import Batch
from megatron_ext.engine.slots import Slots
from megatron_ext.engine.staging import VERSION, JobRecord, Staging
from megatron_ext.engine.steps import Outcome, Steps
from megatron_ext.engine.stream import Pass, stream
from megatron_ext.engine.tasks import Tasks
from megatron_ext.engine.threads import in_threads
from megatron_ext.engine.writeback import Writeback
from megatron_ext.storage import buckets, first_reads, folders
from megatron_ext.storage.descriptors import sync
from megatron_ext.storage.remote import is_url
from megatron_ext.storage.store import open_store
from megatron_ext.wording.sentences import sentence

Progress = Callable[[int, int], None]  # bytes done, and bytes in all

_DIFFERENT_COMMANDS = "The ranks were given different commands or sources. Give all the same, or pass --alone."
_TRIES_TO_JOIN = 5


@dataclass(frozen=True)
class Settings:
    """How to run. None of it changes a byte of the output."""

    overwrite: bool = False
    restart: bool = False
    fsync: bool = True
    lock: bool = True
    workers: int | None = None
    memory: int | None = None
    launch: Launch = field(default_factory=Launch)
    progress: Progress | None = None
    as_first_read: first_reads.FirstReads = field(default_factory=dict)  # what the sources must still be


class Ending(Enum):
    """How a run has ended for one of the tasks that share it."""

    PUBLISHED = auto()
    PUBLISHED_BY_ANOTHER = auto()
    LEFT_TO_THE_LAST = auto()  # its share is done, and the task that ends last publishes


def execute(plan: Plan, target: Path, sources: Sequence[Path], request: str, settings: Settings) -> Ending:
    """Writes a plan to `target`, or continues a stopped run of it. Every task calls it.

    `request` describes all that decides the output besides `sources`, the files that it is made from.
    """
    staging = Staging(target, plan, sources, settings.fsync)
    staging.access.make_parents(target)
    launch = settings.launch
    with collectives.connect(launch) as all_gather:
        if all_gather:
            launch = replace(launch, name=all_gather(uuid.uuid4().hex)[0])
        tasks = Tasks(staging.tasks, target, launch, is_in_step=all_gather is not None)
        run = _Run(staging, tasks, request, replace(settings, launch=launch))
        with closing(tasks.locks):
            if all_gather is None:
                return _without_messages(run)
            steps = _in_step(run, all_gather)
    steps.raise_first_failure()
    return Ending.PUBLISHED if tasks.is_leader else Ending.PUBLISHED_BY_ANOTHER


def _in_step(run: _Run, all_gather: collectives.AllGather) -> Steps:
    """Rank 0 leads, and all ranks end alike."""
    is_leader = run.tasks.is_leader
    steps = Steps(all_gather, is_leader, run.staging.target)
    identities = set(all_gather(run.identity))
    steps.on_all(run.check_unchanged)
    if len(identities) > 1:
        steps.failures.append(Outcome(error=_DIFFERENT_COMMANDS))
    steps.on_leader(run.join)
    steps.on_all(lambda: None if is_leader else run.tasks.come(run.settings.lock))
    steps.on_all(run.write_share)
    steps.on_leader(run.seal)
    steps.on_leader(lambda: run.publish(label=None))
    if steps.has_failed_for_good:
        run.discard()
    return steps


def _without_messages(run: _Run) -> Ending:
    """Each task goes its own way, and they need not run at the same time.

    If all of them return, the result is published: the last one to end sees that the others have.
    """
    tasks = run.tasks
    label = f"{run.settings.launch.name} {' '.join(run.identity)}"
    if run.staging.is_published_as(label):  # this task is being retried
        if tasks.is_last():
            run.remove_staging()
        return Ending.PUBLISHED_BY_ANOTHER

    steps = Steps(collectives.alone, True, run.staging.target)
    steps.on_all(run.check_unchanged)
    steps.on_all(run.join)
    steps.raise_first_failure()

    is_retried = tasks.is_done()
    if not is_retried:
        steps.on_all(run.write_share)
    if steps.has_failed_for_good:
        tasks.record_failure(str(steps.failures[0].error))
    if not tasks.is_last():
        steps.raise_first_failure()
        if run.settings.launch.starts_together:
            tasks.check_all_came()
        return Ending.LEFT_TO_THE_LAST

    if error := tasks.failure():
        steps.failures.append(Outcome(error=error, is_final=True))
    steps.on_all(lambda: run.seal(trusts_tasks=not is_retried))
    steps.on_all(lambda: run.publish(label))
    if steps.has_failed_for_good:
        run.discard()
    steps.raise_first_failure()
    return Ending.PUBLISHED


def files_digest(sources: Sequence[Path]) -> str:
    """A digest of the files' paths, sizes and times, which changes when one of the files does."""
    digest = hashlib.sha256()
    for path in sorted(set(sources)):
        try:
            version = first_reads.version_of(path)
        except OSError as error:
            raise DamagedError(f"Cannot read {error.filename}: {error.strerror}.") from error
        facts = (str(folders.real_path(path)), version.nbytes, version.modified_ns)
        digest.update(ascii(facts).encode())
    return digest.hexdigest()


def request_digest(plan: Plan, request: str, batches: list[Batch]) -> str:
    """Changes with the request, the names and headers of the target's files, and the cut into batches."""
    digest = hashlib.sha256(ascii((request, ranges.PAGE_BYTES, ranges.RANGE_BYTES)).encode())
    for name, file in plan.files.items():
        head_crc = 0
        for content in file.head:
            head_crc = crc32(content, head_crc)
        digest.update(ascii((name, file.nbytes, head_crc)).encode())
    for batch in batches:
        digest.update(ascii((batch.rows[0][0], batch.nbytes)).encode())
    return digest.hexdigest()


class _Identity(NamedTuple):
    """What must be equal for two processes to share a run, or for one to continue the other's."""

    source_digest: str
    request_digest: str


class _Run:
    """One task's part in a run. Its public methods are the steps of `execute`."""

    def __init__(self, staging: Staging, tasks: Tasks, request: str, settings: Settings):
        self.staging = staging
        self.tasks = tasks
        self.plan = plan = staging.plan
        self.settings = settings
        paths = [staging.target, *staging.sources]
        self.resources = resources.choose(settings.workers, settings.memory, settings.launch.ranks_on_node, paths)
        self.slots = Slots(plan)
        self.batches = ranges.batches(plan, self.slots)
        self.late = {name: late for name, file in plan.files.items() if (late := ranges.late_ranges(name, file))}
        self.identity = _Identity(files_digest(staging.sources), request_digest(plan, request, self.batches))
        # An object's time is too coarse to show a change, so its version is kept too.
        self._remote_sources = {path: version for path, version in settings.as_first_read.items() if is_url(path)}
        self._may_discard = False  # whether the staging folder holds only what this run may throw away

    def check_unchanged(self) -> None:
        """Refuses a source that changed between a file's first read and the snapshot, which covers the time after."""
        if changed := first_reads.changed(self.settings.as_first_read):
            raise CheckpointError(
                f"The source changed while it was read: {some(changed, 3)}. Wait for its writer, and run it again."
            )

    def _check_target(self) -> None:
        if not folders.exists(self.staging.old):  # or a stopped run had begun to move its result into DST
            self.staging.destination.check_contents(self.settings.overwrite)

    def _check_space(self) -> None:
        if problem := self.staging.space_problem():
            raise CheckpointError(f"{sentence(problem)} Free some space, or choose another DST.")

    def _is_renamed(self) -> bool:
        record = self.staging.read_record()
        return record is not None and self.staging.was_renamed(record)

    # Joining.

    def join(self) -> None:
        """Makes the staging folder, or takes up that of another task or a stopped run of this same command."""
        staging = self.staging
        launch_name = self.settings.launch.name
        for _ in range(_TRIES_TO_JOIN):
            if not staging.is_there():
                self._check_target()
                self._check_space()
                staging.make(JobRecord(VERSION, *self.identity, launch_name))
            self.tasks.come(self.settings.lock)
            record = staging.read_record()
            if not self.tasks.has_come(self.settings.lock):
                continue
            if record and (record.launch == launch_name or not self.settings.restart):
                self._continue(record)
                return
            if record:
                staging.destination.check_contents(self.settings.overwrite)
            staging.throw_away(launch_name, is_only_one=self.tasks.is_leader)
        raise CheckpointError(f"{staging.root} could not be started afresh. Remove it, and run the command again.")

    def _continue(self, record: JobRecord) -> None:
        self._check_same_command(record)
        if not self.staging.was_renamed(record) and not self.tasks.is_done():
            self._check_target()
            self._check_space()
        self._may_discard = not folders.exists(self.staging.old)

    def _check_same_command(self, record: JobRecord) -> None:
        if record.version != VERSION:
            changed = "megatron-ext's version"
        elif record.source != self.identity.source_digest:
            changed = "the source"
        elif record.request != self.identity.request_digest:
            changed = "the options, or the release of megatron-ext,"
        else:
            return
        if record.launch == self.settings.launch.name:
            raise CheckpointError(_DIFFERENT_COMMANDS)
        raise CheckpointError(
            f"{self.staging.root} holds a stopped run, and {changed} changed since then. "
            "Repeat that command to continue it, or pass --restart to throw it away."
        )

    # Writing.

    def write_share(self) -> None:
        """Writes this task's share of the batches, but for those that a stopped run has."""
        share = []
        if not self._is_renamed():
            self.staging.make_folders()
            share = self._share()
            self._write(share, self.settings.progress)
        self.tasks.record_done(batch.index for batch in share)

    def _share(self) -> list[Batch]:
        """An equal part of what earlier launches have left undone, and of what they did, which is to be checked."""
        launch = self.settings.launch
        earlier = journal.entries(self.staging.journals, except_launch=launch.name)
        done_earlier = {entry.receipt.batch_index for entry in earlier}
        done = [batch for batch in self.batches if batch.index in done_earlier]
        undone = [batch for batch in self.batches if batch.index not in done_earlier]
        return (
            ranges.divide(done, launch.world_size)[launch.rank] + ranges.divide(undone, launch.world_size)[launch.rank]
        )

    def _unfinished(self, batches: list[Batch]) -> list[Batch]:
        """Those whose bytes are not in the staged files. Their files exist afterwards."""
        staging = self.staging
        indices = {batch.index for batch in batches}
        entries = {}
        journalled_files = set()
        for entry in journal.entries(staging.journals):
            journalled_files |= entry.receipt.file_names()
            if entry.receipt.batch_index in indices:
                entries[entry.receipt.batch_index] = entry

        def is_finished(batch: Batch) -> bool:
            return batch.index in entries and proofs.is_staged(entries[batch.index], self.plan.files, staging.data)

        verdicts = in_threads(is_finished, batches, self.resources.workers if entries else 1)
        lacking = staging.lacking(staging.data, sorted({name for batch in batches for name in batch.file_names()}))
        if journalled_files.intersection(lacking):
            self.tasks.record_remade()
        staging.create(lacking)
        return [batch for batch, finished in zip(batches, verdicts) if not finished]

    def _write(self, batches: list[Batch], progress: Progress | None = None) -> None:
        staging = self.staging
        fsync = self.settings.fsync
        unfinished = self._unfinished(batches)
        share_bytes = ranges.nbytes_of(batches)
        left_bytes = ranges.nbytes_of(unfinished)
        total_bytes = self.plan.nbytes
        lock = threading.Lock()

        def report() -> None:
            if progress:  # the other tasks are taken to be as far as this one
                progress(total_bytes - total_bytes * left_bytes // max(1, share_bytes), total_bytes)

        with (
            closing(Journal(staging.journals, self.settings.launch.name, staging.data, fsync)) as own_journal,
            closing(Writeback(staging.data, self.resources.open_files, fsync)) as writeback,
        ):

            def after_batch(batch: Batch, receipt: Receipt) -> None:
                nonlocal left_bytes
                own_journal.record(receipt)
                with lock:
                    left_bytes -= batch.nbytes
                    writeback.follow(receipt, left_bytes)
                    report()

            report()
            stream(unfinished, Pass(self.plan, self.slots, staging.data, self.late), self.resources, after_batch)

    # Publishing.

    def seal(self, trusts_tasks: bool = True) -> None:
        """Proves that the source was sound and that every byte was written once, and writes the late pages."""
        staging = self.staging
        if self._is_renamed():
            return
        done = set()
        if trusts_tasks and not staging.lacking(staging.data, self.plan.files):
            done = self.tasks.done_batches()
        if unproven := [batch for batch in self.batches if batch.index not in done]:
            staging.make_folders()
            self._write(unproven)

        coverage = proofs.coverage(entry.receipt for entry in journal.entries(staging.journals))
        proofs.check_source_crcs(coverage, self.resources.workers)
        self._write_late_pages(coverage)
        buckets.forget_all()
        if first_reads.changed(self._remote_sources) or files_digest(staging.sources) != self.identity.source_digest:
            raise CheckpointError("The source changed while it was read. Wait for its writer, and run it again.")
        staging.remove_strays()
        staging.narrow_modes()
        self._finish_files()
        self._check_target()
        staging.record_sealed(JobRecord(VERSION, *self.identity, self.settings.launch.name))

    def _write_late_pages(self, coverage: proofs.Coverage) -> None:
        crcs = {name: proofs.extent_crcs(name, self.plan.files[name], coverage.storages) for name in self.late}
        batches = ranges.in_batches([late_range] for late in self.late.values() for late_range in late)
        second_pass = Pass(self.plan, self.slots, self.staging.data, crcs=crcs)
        stream(batches, second_pass, self.resources, lambda batch, receipt: None)

    def _finish_files(self) -> None:
        if self.settings.fsync:
            paths = [f"{self.staging.data}/{name}" for name in self.plan.files]
            in_threads(open_store().finish, paths, self.resources.workers)
            in_threads(sync, self.staging.data_folders(), self.resources.workers)

    def publish(self, label: str | None) -> None:
        """Moves the result into place, and removes the staging folder. The label tells a retried task of this."""
        self._may_discard = False
        self.staging.publish(label)
        self.remove_staging()

    def discard(self) -> None:
        """Removes the staging folder after a failure, if this process has joined it and DST is unchanged."""
        if self._may_discard:
            with suppress(OSError):
                self.remove_staging()

    def remove_staging(self) -> None:
        """Removes the staging folder, and releases this task's lock."""
        self.staging.remove(self.tasks.locks.close)
