"""What proves a result before it is published: the source was sound, and every byte was written once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.output import Output
from megatron_ext.engine.checksums import Span, Spans, trimmed
from megatron_ext.engine.journal import Entry, Receipt
from megatron_ext.engine.reader import Reader, RecordedCrc
from megatron_ext.engine.threads import in_threads
from megatron_ext.storage import first_reads, folders


class Coverage(NamedTuple):
    """What all ranks of all attempts together wrote and read, in joined spans."""

    storages: dict[tuple[str, int], list[Span]]  # by the name of a file with late pages, and the index of its extent
    read: dict[RecordedCrc, list[Span]]


def coverage(receipts: Iterable[Receipt]) -> Coverage:
    """Adds them up. A batch that was done again counts once."""
    storages: Spans[tuple[str, int]] = Spans()
    read: Spans[RecordedCrc] = Spans()
    counted_batches = set()
    for receipt in receipts:
        if receipt.batch_index in counted_batches:
            continue
        counted_batches.add(receipt.batch_index)
        for name, spans_by_index in receipt.storages:
            for index, span in spans_by_index:
                storages.add((name, index), span)
        for source, spans in receipt.read:
            read.extend(source, spans)
    return Coverage(dict(storages.drain()), dict(read.drain()))


def check_source_crcs(covered: Coverage, workers: int) -> None:
    """Raises if a storage that was read from is damaged."""

    def check_crc(source: RecordedCrc) -> None:
        with Reader(open_files=1) as reader:
            # Files that share source bytes, as the two ends of a pipeline do, cut them at slightly other places.
            checksum = partial(reader.checksum, source.path, source.byte_offset)
            reader.check(source, trimmed(covered.read[source], checksum))

    in_threads(check_crc, covered.read, workers)


def extent_crcs(name: str, file: Output, storages: Mapping[tuple[str, int], list[Span]]) -> list[int]:
    """The CRC of each extent of a target file. Refuses one that has a gap or an overlap."""
    crcs = []
    for index, (byte_offset, storage) in enumerate(file.extents):
        if storage.nbytes == 0:
            crcs.append(0)
            continue
        spans = storages.get((name, index), [])
        if len(spans) != 1 or spans[0].start != 0 or spans[0].stop != storage.nbytes:
            raise CheckpointError(f"{name} was not written exactly once at {byte_offset}. Run it again.")
        crcs.append(spans[0].crc)
    return crcs


def is_staged(entry: Entry, files: Mapping[str, Output], data: Path) -> bool:
    """Whether the staged files under `data` hold the bytes that the journal says were written."""
    is_unchanged = True
    for name in entry.receipt.file_names():
        if not folders.is_file(data / name):
            return False
        version = first_reads.version_of(data / name)
        if version.nbytes != files[name].nbytes:
            return False
        if version.changed_ns >= entry.last_entry_ns:
            is_unchanged = False
    return (entry.is_synced and is_unchanged) or _reads_back(entry.receipt, data)


def _reads_back(receipt: Receipt, data: Path) -> bool:
    with Reader(open_files=1) as reader:
        for name, spans in receipt.written:
            for span in spans:
                if reader.checksum(str(data / name), 0, span.start, span.stop) != span:
                    return False
    return True
