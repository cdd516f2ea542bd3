"""Lays out a torch.save zip archive, so that storages can be streamed into it in any order.

A zip is each record after a header of its own, then a directory of all records, then the directory's place. A storage's
CRC follows its data in a descriptor, as in torch's own files. The archive has no `.format_version` record: with one,
torch may compute the storages' offsets instead of reading them.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from isal.isal_zlib import crc32

from megatron_ext.containers import pickler
from megatron_ext.core.output import Output
from megatron_ext.core.plan import Plan

_ALIGNMENT_BYTES = 64  # torch.load(mmap=True) maps storages in place
_LOCAL_HEADER_BYTES = 30  # before the name and the extra fields
_FIELD_HEADER_BYTES = 4  # an extra field's id and length
_SEE_ZIP64 = 0xFFFFFFFF  # stands in a field of 32 bits for any value from this one on
_ZIP_VERSION = 45  # 4.5, the first with zip64
_UTF8_NAMES = 0x800
_STORAGE_FLAGS = _UTF8_NAMES | 0x8  # a descriptor follows the data
_EPOCH = 0x21  # 1980-01-01: the same input gives the same bytes


def _record_fields(name: bytes, flags: int, nbytes: int, crc: int, extra: bytes) -> bytes:
    """What a record's header and its directory entry share. The zeros say: not compressed, and made at midnight."""
    size = min(nbytes, _SEE_ZIP64)
    return struct.pack("<5H3I2H", _ZIP_VERSION, flags, 0, 0, _EPOCH, crc, size, size, len(name), len(extra))


def _zip64_field(*values: int) -> bytes:
    """The extra field with those of the values that do not fit into 32 bits."""
    large = [value for value in values if value >= _SEE_ZIP64]
    if not large:
        return b""
    return struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large)


def _local_header(name: bytes, flags: int, nbytes: int, crc: int, byte_offset: int) -> bytes:
    """The header at `byte_offset`. It ends with torch's padding field, so that the data after it is aligned."""
    extra = _zip64_field(nbytes, nbytes)
    unpadded_stop = byte_offset + _LOCAL_HEADER_BYTES + len(name) + len(extra) + _FIELD_HEADER_BYTES
    padding_bytes = -unpadded_stop % _ALIGNMENT_BYTES
    extra += b"FB" + struct.pack("<H", padding_bytes) + b"Z" * padding_bytes
    return b"PK\x03\x04" + _record_fields(name, flags, nbytes, crc, extra) + name + extra


def _descriptor(nbytes: int, crc: int) -> bytes:
    """What follows a record whose header could not give its CRC."""
    return struct.pack("<4s3I" if nbytes < _SEE_ZIP64 else "<4sI2Q", b"PK\x07\x08", crc, nbytes, nbytes)


def _directory_entry(name: bytes, flags: int, nbytes: int, crc: int, byte_offset: int) -> bytes:
    """The entry of the record whose header is at `byte_offset`. It has no comment and no attributes."""
    extra = _zip64_field(nbytes, nbytes, byte_offset)
    signature = b"PK\x01\x02" + struct.pack("<H", _ZIP_VERSION)
    place = struct.pack("<3H2I", 0, 0, 0, 0, min(byte_offset, _SEE_ZIP64))
    return signature + _record_fields(name, flags, nbytes, crc, extra) + place + name + extra


def _ending(records: int, nbytes: int, byte_offset: int) -> bytes:
    """What follows a directory of `nbytes` at `byte_offset`, and tells a reader where that is."""
    zip64_end = struct.pack("<4sQ2H2I", b"PK\x06\x06", 44, _ZIP_VERSION, _ZIP_VERSION, 0, 0)
    zip64_end += struct.pack("<4Q", records, records, nbytes, byte_offset)
    zip64_locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, byte_offset + nbytes, 1)
    short_count = min(records, 0xFFFF)
    short_offset = min(byte_offset, _SEE_ZIP64)
    end = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, short_count, short_count, nbytes, short_offset, 0)
    return zip64_end + zip64_locator + end


@dataclass(frozen=True)
class _StorageRecords:
    """All that lies around the storages. `Trailers` says what `after` and `tail` are for."""

    folder: str
    sizes: list[int]  # in bytes
    header_offsets: list[int]  # and, last, that of the directory
    known_entries: list[bytes]  # the directory's entries for the records before the storages

    @property
    def tail_offset(self) -> int:
        return self.header_offsets[-1]

    def _name(self, index: int) -> bytes:
        return f"{self.folder}/data/{index}".encode()

    def header(self, index: int) -> bytes:
        """That of a storage, or nothing after the last."""
        if index == len(self.sizes):
            return b""
        return _local_header(self._name(index), _STORAGE_FLAGS, self.sizes[index], 0, self.header_offsets[index])

    def after(self, index: int, crc: int) -> bytes:
        return _descriptor(self.sizes[index], crc) + self.header(index + 1)

    def tail(self, crcs: Sequence[int]) -> bytes:
        entries = list(self.known_entries)
        for index, (nbytes, crc) in enumerate(zip(self.sizes, crcs, strict=True)):
            entries.append(_directory_entry(self._name(index), _STORAGE_FLAGS, nbytes, crc, self.header_offsets[index]))
        directory = b"".join(entries)
        return directory + _ending(len(entries), len(directory), self.tail_offset)


def archive(root: Any, folder: str = "archive") -> Output:
    """The file that torch.save would make of `root`. It names the zip's one `folder` after the file."""
    pickled, storages = root if isinstance(root, pickler.Pickled) else pickler.dump(root)

    # The records whose bytes are known now come first.
    head = []
    known_entries = []
    position = 0
    for key, content in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
        record = (f"{folder}/{key}".encode(), _UTF8_NAMES, len(content), crc32(content), position)
        header = _local_header(*record)
        head += [header, content]
        known_entries.append(_directory_entry(*record))
        position += len(header) + len(content)

    records = _StorageRecords(folder, [storage.nbytes for storage in storages], [position], known_entries)
    extents = []
    for index, storage in enumerate(storages):
        position += len(records.header(index))
        extents.append((position, storage))
        position += storage.nbytes + len(_descriptor(storage.nbytes, 0))
        records.header_offsets.append(position)

    tail = records.tail([0] * len(storages))
    if not storages:
        return Output(position + len(tail), [*head, tail])
    return Output(position + len(tail), [*head, records.header(0)], extents, records)


def save(plan: Plan, path: str, root: Any) -> None:
    """Plans the file `path` as torch.save would write `root` there."""
    plan.add(path, archive(root, PurePosixPath(path).stem))
