"""What proves a result before it is published: the source was sound, and every byte was written once."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.output import Output
from megatron_ext.engine import journal
from megatron_ext.engine.checksums import Span, Spans
from megatron_ext.engine.journal import Extent, Receipt
from megatron_ext.engine.reader import Reader, RecordedCrc


class Coverage(NamedTuple):
    """What all ranks of all attempts together wrote and read, in joined spans."""

    written: dict[Extent, list[Span]]
    read: dict[RecordedCrc, list[Span]]


def coverage(journals: Path) -> Coverage:
    """Adds up the receipts in a folder of journals. A batch that was done again counts once."""
    written: Spans[Extent] = Spans()
    read: Spans[RecordedCrc] = Spans()
    counted_batches = set()
    for receipt, _ in journal.entries(journals):
        if receipt.batch_index in counted_batches:
            continue
        counted_batches.add(receipt.batch_index)
        for extent, spans in receipt.written:
            written.extend(extent, spans)
        for source, spans in receipt.read:
            read.extend(source, spans)
    return Coverage(dict(written.drain()), dict(read.drain()))


def extent_crcs(name: str, file: Output, written: Mapping[Extent, list[Span]]) -> list[int]:
    """The CRC of each extent of a target file. Refuses one that has a gap or an overlap."""
    crcs = []
    for byte_offset, storage in file.extents:
        if storage.nbytes == 0:
            crcs.append(0)
            continue
        spans = written.get(Extent(name, byte_offset), [])
        if len(spans) != 1 or spans[0].start != 0 or spans[0].stop != storage.nbytes:
            raise CheckpointError(f"{name} was not written exactly once at {byte_offset}. Run it again.")
        crcs.append(spans[0].crc)
    return crcs


def reads_back(receipt: Receipt, data: Path) -> bool:
    """Whether the staged files under `data` hold the bytes that the receipt says were written."""
    with Reader(open_files=1) as reader:
        for extent, spans in receipt.written:
            path = str(data / extent.file_name)
            for span in spans:
                if reader.checksum(path, extent.byte_offset, span.start, span.stop) != span:
                    return False
    return True
