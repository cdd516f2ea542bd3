"""One run of a plan whose target is in an object store, which can neither rename nor write in the middle of a file.

So each file is made from start to end, several at a time, and goes up under its own name. The markers appear last,
once the source is proved sound. Until then the target holds a folder of ours, and no command takes it for a checkpoint:

DST/.result.partial/
    job.json   which command this is
    N.json     the receipt of batch N, whose files are there and whole
"""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.plan import Plan
from megatron_ext.engine import journal, proofs, ranges, resources, run
from megatron_ext.engine.journal import Receipt
from megatron_ext.engine.ranges import Batch, Range
from megatron_ext.engine.run import Settings
from megatron_ext.engine.slots import Slots
from megatron_ext.engine.stream import Pass, stream
from megatron_ext.storage import buckets, first_reads, folders, uploads
from megatron_ext.storage.destination import UNFINISHED, Destination
from megatron_ext.storage.files import read_json, read_small
from megatron_ext.storage.remote import RemotePath
from megatron_ext.storage.uploads import Upload

_VERSION = 1  # of job.json and of the receipts
_SIDE_BY_SIDE = 2  # each open upload holds a part in memory


def check_target(target: RemotePath, plan: Plan, overwrite: bool, world_size: int) -> None:
    """Refuses one that cannot be written, or that holds anything but a stopped run."""
    if target.parts[0] == "hf:":
        raise CheckpointError("The hub can only be read. Write to a folder or a bucket, and upload that.")
    if world_size > 1:
        raise CheckpointError("One task writes to a bucket, on many threads. Launch a single one.")
    holds_anything = folders.files_under(target)  # some stores keep empty folders
    if holds_anything and not folders.exists(target / UNFINISHED):
        raise CheckpointError(
            f"DST {target} exists. A bucket cannot replace it in one step, so not even --overwrite does. "
            "Choose another DST, or remove it."
        )
    Destination(target, plan).check_markers_beside(overwrite)


def _batches(plan: Plan, slots: Slots, markers: Collection[str]) -> list[Batch]:
    """Whole files. Those that start with the same source bytes, as TP ranks' do, go side by side to share requests."""
    siblings: dict[Hashable, list[Range]] = defaultdict(list)
    for name, file in plan.files.items():
        siblings[slots.origin_of(file) or name, name in markers].append(Range(name, 0, file.nbytes))
    rows = []
    for files in siblings.values():
        rows += [files[first : first + _SIDE_BY_SIDE] for first in range(0, len(files), _SIDE_BY_SIDE)]
    return [Batch(index, [row], ranges.nbytes_of(row)) for index, row in enumerate(rows)]


class _Uploads:
    """Where the threads put the files' bytes."""

    def __init__(self, target: RemotePath, plan: Plan, progress: run.Progress | None, done_bytes: int) -> None:
        self._target = target
        self._plan = plan
        self._progress = progress
        self._done_bytes = done_bytes
        self._total_bytes = plan.nbytes
        self._lock = threading.Lock()
        self.open: dict[str, Upload] = {}  # those that are not committed, by their paths in the target

    def of(self, name: str) -> Upload:
        if name not in self.open:
            self.open[name] = Upload(self._target / name, self._plan.files[name].nbytes)
        return self.open[name]

    def put(self, path: str, byte_offset: int, nbytes: int, buffers: Sequence[memoryview]) -> None:
        self.of(path.removeprefix(f"{self._target}/")).append(byte_offset, buffers)
        with self._lock:
            self._done_bytes += nbytes
            if self._progress:
                self._progress(self._done_bytes, self._total_bytes)

    def close(self) -> None:
        """A thread ends. The uploads outlive it."""


class _Run:
    def __init__(self, plan: Plan, target: RemotePath, sources: Sequence[Path], request: str, settings: Settings):
        self._plan = plan
        self._target = target
        self._sources = sources
        self._settings = settings
        self._job_file = target / UNFINISHED
        self._folder = self._job_file.parent
        self._names = list(plan.files)
        self._markers = list(dict.fromkeys(plan.markers)) or self._names
        self._slots = Slots(plan)
        self._batches = _batches(plan, self._slots, set(self._markers))
        self._job = {
            "version": _VERSION,
            "source": run.files_digest(sources),
            "request": run.request_digest(plan, request, self._batches),
            "files": [[name, file.nbytes] for name, file in plan.files.items()],
        }

    def _remove(self, names: Sequence[str]) -> None:
        """Removes these files of the result, and then our own folder, of which job.json goes last."""
        buckets.forget_all()
        own = sorted(folders.names_in(self._folder), key=lambda name: name == self._job_file.name)
        uploads.remove([self._target / name for name in names] + [self._folder / name for name in own])

    def begin(self) -> list[Receipt]:
        """Gives the receipts of the files that a stopped run of this command has left whole."""
        if folders.exists(self._job_file):
            earlier = read_json(self._job_file)
            earlier_names = [name for name, _ in earlier.get("files", ()) if ".." not in Path(name).parts]
            if earlier != self._job and not self._settings.restart:
                raise CheckpointError(
                    f"{self._target} holds a stopped run, and the source or the options changed since then. "
                    "Repeat that command to continue it, or pass --restart to throw it away."
                )
            uploads.discard_abandoned(self._target, earlier_names)
            if not self._settings.restart:
                names = [name for name in folders.names_in(self._folder) if name != self._job_file.name]
                receipts = [journal.parse_receipt(read_small(self._folder / name)) for name in names]
                return [receipt for receipt in receipts if self._is_whole(self._batches[receipt.batch_index])]
            self._remove(earlier_names)
        uploads.put(self._job_file, json.dumps(self._job).encode())
        return []

    def _is_whole(self, batch: Batch) -> bool:
        return all(map(self._is_there, batch.file_names()))

    def _is_there(self, name: str) -> bool:
        path = self._target / name
        return folders.is_file(path) and folders.size_of(path) == self._plan.files[name].nbytes

    def _prove(self, receipts: list[Receipt], workers: int) -> None:
        proofs.check_source_crcs(proofs.coverage(receipts), workers)
        buckets.forget_all()
        if changed := first_reads.changed(self._settings.as_first_read):
            raise CheckpointError(f"The source changed while it was read: {some(changed, 3)}. Run it again.")
        if run.files_digest(self._sources) != self._job["source"]:
            raise CheckpointError("The source changed while it was read. Wait for its writer, and run it again.")
        is_marker = set(self._markers)
        if lacking := [name for name in self._names if name not in is_marker and not self._is_there(name)]:
            raise buckets.RemoteError(f"{some(lacking)} has gone from {self._target}. Run the command again.")

    def write(self, receipts: list[Receipt]) -> None:
        """Uploads all files that have no receipt, and commits the markers."""
        done = {receipt.batch_index for receipt in receipts}
        left = [batch for batch in self._batches if batch.index not in done]
        done_bytes = self._plan.nbytes - ranges.nbytes_of(left)
        sink = _Uploads(self._target, self._plan, self._settings.progress, done_bytes)
        is_marker = set(self._markers)

        def after_batch(batch: Batch, receipt: Receipt) -> None:
            for name in batch.file_names():
                sink.of(name).finish()
            receipts.append(receipt)
            if is_marker.isdisjoint(batch.file_names()):
                for name in batch.file_names():
                    sink.open.pop(name).commit()
                uploads.put(self._folder / f"{batch.index}.json", json.dumps(receipt).encode())

        chosen = resources.choose(self._settings.workers, self._settings.memory, 1, [self._target, *self._sources])
        try:
            stream(left, Pass(self._plan, self._slots, self._target, sink=sink), chosen, after_batch)
            self._prove(receipts, chosen.workers)
            for name in self._markers:
                sink.open.pop(name).commit()
        except CheckpointError as error:
            if not isinstance(error, buckets.RemoteError) and not isinstance(error.__cause__, OSError):
                self._remove(self._names)  # the same command would fail again
            raise
        finally:
            for upload in sink.open.values():
                upload.discard()

        for name, content in self._plan.beside.items():
            uploads.put(self._target.parent / name, content)
        self._remove([])
        buckets.forget_all()


def execute(plan: Plan, target: RemotePath, sources: Sequence[Path], request: str, settings: Settings) -> None:
    """As `run.execute`, for one task. `check_target` must have let it."""
    its_run = _Run(plan, target, sources, request, settings)
    its_run.write(its_run.begin())
