"""One run of a plan, from the lock to the rename: alone or shared, fresh or continued."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.output import Patches
from megatron_ext.core.plan import Plan
from megatron_ext.engine import journal, resources, team, windows
from megatron_ext.engine.checksums import Span, Spans
from megatron_ext.engine.reader import Reader, Stamp
from megatron_ext.engine.staging import VERSION, Staging
from megatron_ext.engine.stream import Receipt, Sink, stream
from megatron_ext.engine.writeback import Writeback
from megatron_ext.storage import first_reads
from megatron_ext.storage.descriptors import transfer
from megatron_ext.storage.files import sync

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
Item = TypeVar("Item")
_CONTINUE = "Nothing is lost: the same command continues where this one stopped."


@dataclass(frozen=True)
class Settings:
    """How to run. None of it changes a byte of the output."""

    overwrite: bool = False
    restart: bool = False
    fsync: bool = True
    lock: bool = True
    workers: int | None = None
    memory: int | None = None
    launch: team.Launch = field(default_factory=team.Launch)
    progress: Progress | None = None
    as_first_read: first_reads.FirstReads = field(default_factory=dict)  # what the sources must still be


def in_threads(function: Callable[[Item], Any], items: Iterable[Item], workers: int) -> list[Any]:
    if workers == 1:
        return list(map(function, items))
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _digest(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(item if isinstance(item, bytes) else ascii(item).encode())
    return digest.hexdigest()


def snapshot(sources: Sequence[Path]) -> str:
    """Changes when a source file does."""

    def describe(path: Path) -> tuple[str, int, int]:
        status = path.stat()
        return str(path.resolve()), status.st_size, status.st_mtime_ns

    try:
        return _digest(map(describe, sorted(set(sources))))
    except OSError as error:
        raise DamagedError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _fingerprint(plan: Plan, request: str, todo: list[windows.Batch]) -> str:
    @lru_cache(maxsize=32)  # many files may share a frame
    def blank(frame: Callable[[Sequence[int]], Patches], extents: int) -> bytes:
        return b"".join(content for _, content in frame([0] * extents))

    def facts() -> Iterable[Any]:
        yield request
        for name, file in plan.files.items():
            yield from (name, blank(file.frame, len(file.extents)))
        yield from (batch.nbytes for batch in todo)

    return _digest(facts())


class _Run:
    def __init__(self, plan: Plan, target: Path, sources: Sequence[Path], request: str, settings: Settings):
        self.plan, self.sources, self.settings = plan, sources, settings
        self.staging = Staging(target, plan, sources, settings.fsync)
        self.resources = resources.choose(
            settings.workers, settings.memory, settings.launch.neighbours, [target, *sources]
        )
        self.batches = windows.batches(plan, windows.BATCH_BYTES)
        self.identity = {"source": snapshot(sources), "request": _fingerprint(plan, request, self.batches)}
        self.owned = False  # whether the staging folder holds only what this run may throw away
        self.is_moving_in = False  # whether a stopped run had begun to move its result into an existing DST

    def check_unchanged(self) -> None:
        """Covers the time from each file's first read to the snapshot, which covers the rest of the run."""
        if changed := first_reads.changed(self.settings.as_first_read):
            raise CheckpointError(
                f"The source changed while it was read: {some(changed, 3)}. Wait for its writer, and run it again."
            )

    def _check_target(self) -> None:
        if not self.is_moving_in:
            self.staging.destination.check_contents(self.settings.overwrite)

    def _stopped_state(self) -> dict[str, Any] | None:
        """What a stopped run of this same command recorded."""
        state = None if self.settings.restart else self.staging.state()
        if state is not None:
            expected = {"version": VERSION, **self.identity}
            words = {"version": "megatron-ext's version", "source": "the source", "request": "the options"}
            if changed := [words[key] for key, value in expected.items() if state.get(key) != value]:
                raise CheckpointError(
                    f"{self.staging.root} holds a stopped run, and {changed[0]} changed since then. "
                    "Repeat that command to continue it, or pass --restart to throw it away."
                )
        return state

    def prepare(self) -> list[int] | None:
        """The finished batches, or None if the result is in place already."""
        staging = self.staging
        if not staging.root.exists():
            self._check_target()
        staging.make_root()
        if self.settings.lock:
            staging.lock("leader", fcntl.LOCK_EX)
            staging.lock("writers", fcntl.LOCK_EX)
        state = self._stopped_state()
        self.owned = state is None
        if state is not None and staging.was_renamed(state):
            return None
        self.is_moving_in = state is not None and staging.old.exists()
        self._check_target()
        finished = None
        if state is None:
            staging.clear_old()
        elif staging.is_intact():
            finished = self._finished_batches()
        if finished is None:
            staging.clear()
        if problem := staging.space_problem():
            raise CheckpointError(f"{problem} Free some space, or choose another DST.")
        self.owned = True
        if finished is None:
            staging.create()
            staging.set_state(self.identity, sealed=False)
            return []
        staging.narrow_modes()
        return finished

    def _finished_batches(self) -> list[int] | None:
        """Those whose bytes are in the staged files. None if something else has changed the files."""
        staging = self.staging
        last_entry_ns = journal.last_entry_ns(staging.journals)
        touched = {name for name in self.plan.files if (staging.data / name).stat().st_ctime_ns >= last_entry_ns}

        def is_there(entry: tuple[Receipt, bool]) -> bool:
            receipt, synced = entry
            if synced and touched.isdisjoint(path for (path, _), _ in receipt.written):
                return True
            return self._reads_back(receipt)

        entries = list(journal.receipts(staging.journals))
        finished = set()
        for (receipt, synced), there in zip(entries, in_threads(is_there, entries, self.resources.workers)):
            if there:
                finished.add(receipt.batch)
            elif synced:
                return None
        return sorted(finished)

    def _reads_back(self, receipt: Receipt) -> bool:
        with Reader(open_files=1) as reader:
            return all(
                reader.checksum(str(self.staging.data / path), byte_offset, span.start, span.stop) == span
                for (path, byte_offset), spans in receipt.written
                for span in spans
            )

    def write(self, finished: set[int]) -> None:
        launch, staging = self.settings.launch, self.staging
        if self.settings.lock:
            staging.lock("writers", fcntl.LOCK_SH)
        todo = [batch for batch in self.batches if batch.index not in finished]
        mine = windows.divide(todo, launch.size)[launch.rank]
        total, left, share = (sum(batch.nbytes for batch in some) for some in (self.batches, todo, mine))
        sinks = {storage: (name, at) for name, file in self.plan.files.items() for at, storage in file.extents}
        log = journal.Journal(staging.journals / uuid.uuid4().hex, staging.data, self.settings.fsync)
        writeback, done = Writeback(staging.data, self.resources.open_files, self.settings.fsync), 0

        def report() -> None:
            if self.settings.progress:  # the other ranks are taken to be as far as this one
                self.settings.progress(total - left + (left * done // share if share else left), total)

        def record(batch: windows.Batch, receipt: Receipt) -> None:
            nonlocal done
            log.record(receipt)
            with log.lock:
                done += batch.nbytes
                writeback.follow(receipt, share - done)
                report()

        try:
            report()
            stream(mine, str(staging.data), sinks, self.resources, record)
        finally:
            writeback.close()
            log.close()

    def seal(self) -> None:
        """Proves that the source was sound and that every byte was written once, then closes the files."""
        written: Spans[Sink] = Spans()
        read: Spans[Stamp] = Spans()
        seen = set()
        for receipt, _ in journal.receipts(self.staging.journals):
            if receipt.batch not in seen:
                seen.add(receipt.batch)
                for sink, spans in receipt.written:
                    written.extend(sink, spans)
                for key, spans in receipt.read:
                    read.extend(key, spans)
        covered = dict(written.drain())

        def check_source(entry: tuple[Stamp, list[Span]]) -> None:
            with Reader(open_files=1) as reader:
                reader.check(*entry)

        def close_file(name: str) -> None:
            file, crcs = self.plan.files[name], []
            for byte_offset, storage in file.extents:
                spans = covered.get((name, byte_offset), []) if storage.nbytes else [Span(0, 0, 0)]
                if [span[:2] for span in spans] != [(0, storage.nbytes)]:
                    raise CheckpointError(f"{name} was not written exactly once at {byte_offset}. Run it again.")
                crcs.append(spans[0].crc)
            descriptor = os.open(os.path.join(self.staging.data, name), os.O_WRONLY)
            try:
                for byte_offset, content in file.frame(crcs):
                    transfer(os.pwritev, descriptor, [memoryview(content)], byte_offset, len(content))
                if self.settings.fsync:
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)

        workers = self.resources.workers
        in_threads(check_source, read.drain(), workers)
        if snapshot(self.sources) != self.identity["source"]:
            raise CheckpointError("The source changed while it was read. Wait for its writer, and run it again.")
        waits = self.settings.fsync or not self.staging.is_local  # if not, threads only contend for the interpreter
        others = [name for name in self.plan.files if name not in self.plan.markers]
        in_threads(close_file, others, workers if waits else 1)
        in_threads(close_file, self.plan.markers, 1)
        if self.settings.fsync:
            in_threads(sync, self.staging.folders(), workers)
        self._check_target()
        self.staging.set_state(self.identity, sealed=True)

    def publish(self) -> None:
        self.owned = False
        self.staging.publish()
        self.staging.remove()


def _attempt(step: Callable[[], Any], target: Path) -> dict[str, Any]:
    """A step's result or failure, as data for the other ranks. After `final` failures nothing is kept."""
    try:
        return {"value": step()}
    except CheckpointError as error:
        passing = isinstance(error.__cause__, OSError)
        return {"error": str(error), "damaged": isinstance(error, DamagedError), "final": not passing}
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space or raise the limit" if full else "Check the folder and its permissions"
        return {"error": f"Cannot write {target}: {error.strerror}. {remedy}. {_CONTINUE}", "final": False}


def execute(plan: Plan, target: Path, sources: Sequence[Path], request: str, settings: Settings) -> None:
    """`request` describes all that decides the output besides `sources`, the files that it is made from."""
    run = _Run(plan, target, sources, request, settings)
    run.staging.access.make_parents(target)
    leader = settings.launch.rank == 0
    failures: list[dict[str, Any]] = []
    with run.staging.locks, team.join(settings.launch, target) as exchange:

        def together(step: Callable[[], Any], everyone: bool = False) -> Any:
            if failures:
                return None
            results = exchange(_attempt(step, target) if everyone or leader else {})
            failures.extend(result for result in results if "error" in result)
            return results[0].get("value")

        identities = exchange(run.identity)
        together(run.check_unchanged, everyone=True)
        if any(identity != run.identity for identity in identities):
            problem = "The ranks were given different commands or sources. Give all the same, or pass --alone."
            failures.append({"error": problem, "final": False})
        finished = together(run.prepare)
        if finished is not None:
            together(lambda: run.write(set(finished)), everyone=True)
            together(run.seal)
        together(run.publish)
        if run.owned and any(failure["final"] for failure in failures):
            run.staging.remove()
    if failures:
        raise (DamagedError if failures[0].get("damaged") else CheckpointError)(failures[0]["error"])
