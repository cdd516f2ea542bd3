"""One run of a plan, from the lock to the rename: alone or shared, fresh or continued.

`execute` has the four steps. Rank 0 prepares the staging folder, all ranks write their batches, rank 0 seals the
files, and rank 0 publishes them.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.output import Patches
from megatron_ext.core.plan import Plan
from megatron_ext.engine import collectives, journal, proofs, resources, windows
from megatron_ext.engine.journal import Journal, Receipt
from megatron_ext.engine.launcher import Launch
from megatron_ext.engine.reader import Reader, RecordedCrc
from megatron_ext.engine.staging import VERSION, JobRecord, Staging
from megatron_ext.engine.steps import Outcome, Steps
from megatron_ext.engine.stream import stream
from megatron_ext.engine.threads import in_threads
from megatron_ext.engine.windows import Batch
from megatron_ext.engine.writeback import Writeback
from megatron_ext.storage import first_reads, folders, mounts
from megatron_ext.storage.descriptors import sync
from megatron_ext.storage.store import open_store
from megatron_ext.wording.sentences import sentence

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
Item = TypeVar("Item")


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


def execute(plan: Plan, target: Path, sources: Sequence[Path], request: str, settings: Settings) -> None:
    """Writes a plan to `target`, or continues a stopped run of it. Every rank calls it.

    `request` describes all that decides the output besides `sources`, the files that it is made from.
    """
    run = _Run(plan, target, sources, request, settings)
    run.staging.access.make_parents(target)
    with closing(run.staging.locks), collectives.connect(settings.launch, target) as all_gather:
        steps = Steps(all_gather, settings.launch.rank == 0, target)
        identities = {_Identity(*fields) for fields in all_gather(run.identity)}
        steps.on_all(run.check_unchanged)
        if len(identities) > 1:
            problem = "The ranks were given different commands or sources. Give all the same, or pass --alone."
            steps.failures.append(Outcome(error=problem))

        finished_batches = steps.on_leader(run.prepare)
        if finished_batches is not None:
            steps.on_all(lambda: run.write(set(finished_batches)))
            steps.on_leader(run.seal)
        steps.on_leader(run.publish)

        if run.may_discard and any(failure.is_final for failure in steps.failures):
            run.staging.remove()
    steps.raise_first_failure()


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


def _request_digest(plan: Plan, request: str, batches: list[Batch]) -> str:
    """Changes with the request, the names and headers of the target's files, and the cut into batches."""

    @lru_cache(maxsize=32)  # many files may share a frame
    def frame_without_crcs(frame: Callable[[Sequence[int]], Patches], extent_count: int) -> bytes:
        return b"".join(content for _, content in frame([0] * extent_count))

    digest = hashlib.sha256(ascii(request).encode())
    for name, file in plan.files.items():
        digest.update(ascii(name).encode())
        digest.update(frame_without_crcs(file.frame, len(file.extents)))
    for batch in batches:
        digest.update(ascii(batch.nbytes).encode())
    return digest.hexdigest()


class _Identity(NamedTuple):
    """What must be equal for two processes to share a run, or for one to continue the other's."""

    source_digest: str
    request_digest: str


@dataclass
class _Tally:
    """How far this rank has come with its share of the batches."""

    total_bytes: int
    unfinished_bytes: int  # of all ranks, when this attempt began
    share_bytes: int
    done_bytes: int = 0

    def report(self, progress: Progress | None) -> None:
        """The other ranks are taken to be as far as this one."""
        if progress is None:
            return
        done_by_all = self.unfinished_bytes
        if self.share_bytes:
            done_by_all = self.unfinished_bytes * self.done_bytes // self.share_bytes
        progress(self.total_bytes - self.unfinished_bytes + done_by_all, self.total_bytes)


class _Run:
    """One rank's part in a run. Its public methods are the steps of `execute`."""

    def __init__(self, plan: Plan, target: Path, sources: Sequence[Path], request: str, settings: Settings):
        self.plan = plan
        self.sources = sources
        self.settings = settings
        self.staging = Staging(target, plan, sources, settings.fsync)
        self.resources = resources.choose(
            settings.workers, settings.memory, settings.launch.ranks_on_node, [target, *sources]
        )
        self.batches = windows.batches(plan, windows.BATCH_BYTES)
        self.identity = _Identity(files_digest(sources), _request_digest(plan, request, self.batches))
        self.may_discard = False  # whether the staging folder holds only what this run may throw away
        self.is_moving_in = False  # whether a stopped run had begun to move its result into an existing DST

    def check_unchanged(self) -> None:
        """Refuses a source that changed between a file's first read and the snapshot, which covers the time after."""
        if changed := first_reads.changed(self.settings.as_first_read):
            raise CheckpointError(
                f"The source changed while it was read: {some(changed, 3)}. Wait for its writer, and run it again."
            )

    def _check_target(self) -> None:
        if not self.is_moving_in:
            self.staging.destination.check_contents(self.settings.overwrite)

    def prepare(self) -> list[int] | None:
        """Makes the staging folder ready. Gives the finished batches, or None if the result is in place already."""
        staging = self.staging
        if not folders.exists(staging.root):
            self._check_target()
        staging.make_root()
        if self.settings.lock:
            staging.lock_as_leader()
        record = self._record_of_stopped_run()
        if record is None:
            self.may_discard = True
            self._check_target()
            staging.clear_old()
            return self._start_afresh()
        if staging.was_renamed(record):
            return None
        return self._continue_stopped_run()

    def _record_of_stopped_run(self) -> JobRecord | None:
        """What a stopped run of this same command recorded. One of another command is refused."""
        if self.settings.restart:
            return None
        record = self.staging.read_record()
        if record is None:
            return None
        if record.version != VERSION:
            changed = "megatron-ext's version"
        elif record.source != self.identity.source_digest:
            changed = "the source"
        elif record.request != self.identity.request_digest:
            changed = "the options, or the release of megatron-ext,"
        else:
            return record
        raise CheckpointError(
            f"{self.staging.root} holds a stopped run, and {changed} changed since then. "
            "Repeat that command to continue it, or pass --restart to throw it away."
        )

    def _start_afresh(self) -> list[int]:
        self.staging.clear()
        self._check_space()
        self.may_discard = True
        self.staging.create()
        self.staging.write_record(*self.identity, sealed=False)
        return []

    def _continue_stopped_run(self) -> list[int]:
        self.is_moving_in = folders.exists(self.staging.old)
        self._check_target()
        finished_batches = self._finished_batches()
        if finished_batches is None:
            return self._start_afresh()
        self._check_space()
        self.may_discard = True
        self.staging.narrow_modes()
        return finished_batches

    def _check_space(self) -> None:
        if problem := self.staging.space_problem():
            raise CheckpointError(f"{sentence(problem)} Free some space, or choose another DST.")

    def _finished_batches(self) -> list[int] | None:
        """Those whose bytes are in the staged files. None if something else has changed the files."""
        staging = self.staging
        if not staging.is_intact():
            return None
        last_entry_ns = journal.last_entry_ns(staging.journals)
        changed_later = set()
        for name in self.plan.files:
            if first_reads.version_of(staging.data / name).changed_ns >= last_entry_ns:
                changed_later.add(name)

        def is_staged(entry: journal.Entry) -> bool:
            if entry.is_synced and changed_later.isdisjoint(entry.receipt.file_names()):
                return True
            return proofs.reads_back(entry.receipt, staging.data)

        entries = list(journal.entries(staging.journals))
        verdicts = in_threads(is_staged, entries, self.resources.workers)
        finished = set()
        for entry, staged in zip(entries, verdicts):
            if staged:
                finished.add(entry.receipt.batch_index)
            elif entry.is_synced:  # no crash loses what was synced
                return None
        return sorted(finished)

    def write(self, finished_batches: set[int]) -> None:
        """Streams this rank's share of the unfinished batches into the staged files."""
        settings = self.settings
        staging = self.staging
        if settings.lock:
            staging.lock_as_writer()
        unfinished = [batch for batch in self.batches if batch.index not in finished_batches]
        share = windows.divide(unfinished, settings.launch.world_size)[settings.launch.rank]
        tally = _Tally(windows.nbytes_of(self.batches), windows.nbytes_of(unfinished), windows.nbytes_of(share))
        tally_lock = threading.Lock()
        with (
            closing(Journal(staging.journals, staging.data, settings.fsync)) as own_journal,
            closing(Writeback(staging.data, self.resources.open_files, settings.fsync)) as writeback,
        ):

            def after_batch(batch: Batch, receipt: Receipt) -> None:
                own_journal.record(receipt)
                with tally_lock:
                    tally.done_bytes += batch.nbytes
                    writeback.follow(receipt, tally.share_bytes - tally.done_bytes)
                    tally.report(settings.progress)

            tally.report(settings.progress)
            stream(share, self.plan, staging.data, self.resources, after_batch)

    def seal(self) -> None:
        """Proves that the source was sound and that every byte was written once, then finishes the files."""
        coverage = proofs.coverage(self.staging.journals)
        self._check_source(coverage)
        self._finish_files(coverage)
        self._check_target()
        self.staging.write_record(*self.identity, sealed=True)

    def _check_source(self, coverage: proofs.Coverage) -> None:
        def check_crc(source: RecordedCrc) -> None:
            with Reader(open_files=1) as reader:
                reader.check(source, coverage.read[source])

        in_threads(check_crc, coverage.read, self.resources.workers)
        if files_digest(self.sources) != self.identity.source_digest:
            raise CheckpointError("The source changed while it was read. Wait for its writer, and run it again.")

    def _finish_files(self, coverage: proofs.Coverage) -> None:
        """Adds their headers, to the markers last."""
        fsync = self.settings.fsync

        def finish(name: str) -> None:
            file = self.plan.files[name]
            crcs = proofs.extent_crcs(name, file, coverage.written)
            open_store(fsync=fsync).finish(f"{self.staging.data}/{name}", file.frame(crcs))

        workers = self.resources.workers
        if not fsync and mounts.is_ext4_or_xfs(self.staging.root):
            workers = 1  # no call waits, so threads would only contend for the interpreter
        others = [name for name in self.plan.files if name not in self.plan.markers]
        in_threads(finish, others, workers)
        for name in self.plan.markers:
            finish(name)
        if fsync:
            in_threads(sync, self.staging.data_folders(), workers)

    def publish(self) -> None:
        """Moves the result into place, and removes the staging folder."""
        self.may_discard = False
        self.staging.publish()
        self.staging.remove()
