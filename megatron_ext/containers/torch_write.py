"""Lays out a torch.save zip archive, so that storages can be streamed into it in any order.

A zip is each record after a header of its own, then a directory of all records, then the directory's place. A storage's
CRC follows its data in a descriptor, as in torch's own files. The archive has no `.format_version` record: with one,
torch may compute the storages' offsets instead of reading them.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from megatron_ext.containers import pickler
from megatron_ext.core.dtypes import Array
from megatron_ext.core.output import Output
from megatron_ext.core.plan import Plan

_ALIGNMENT_BYTES = 64  # torch.load(mmap=True) maps storages in place
_LOCAL_HEADER_BYTES = 30  # before the name and the extra fields
_ENTRY_BYTES = 46  # likewise. Its last four are the offset of the header
_FIELD_HEADER_BYTES = 4  # an extra field's id and length
_MOST_DIGITS = 9  # of a storage's key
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


def _rows_named(template: bytes, name_stop: int, keys: Array, digits: int) -> Array:
    """A copy of the template for each key, whose digits end the name in it."""
    rows = np.tile(np.frombuffer(template, np.uint8), (len(keys), 1))
    rows[:, name_stop - digits : name_stop] = keys[:, None] // 10 ** np.arange(digits)[::-1] % 10 + ord("0")
    return rows


@dataclass(frozen=True)
class _EmptyRecords:
    """The records of the storages without elements, which lie together just before the directory.

    At stage 3 every rank's model file has one for each parameter. So they are made as arrays, and only when written.
    """

    prefix: bytes  # of their names
    keys: Array
    byte_offset: int

    def _templates(self) -> Iterator[tuple[Array, int, bytes, bytes]]:
        """For each number of digits: the keys that have so many, that number, a header and a directory entry."""
        most_bytes = len(self.keys) * (_LOCAL_HEADER_BYTES + len(self.prefix) + _MOST_DIGITS)
        stated_offset = _SEE_ZIP64 if self.byte_offset + most_bytes >= _SEE_ZIP64 else 0
        by_digits = np.split(self.keys, np.searchsorted(self.keys, 10 ** np.arange(1, _MOST_DIGITS)))
        for digits, keys in enumerate(by_digits, start=1):
            if len(keys):
                name = self.prefix + b"0" * digits
                header = b"PK\x03\x04" + _record_fields(name, _UTF8_NAMES, 0, 0, b"") + name
                yield keys, digits, header, _directory_entry(name, _UTF8_NAMES, 0, 0, stated_offset)

    @property
    def nbytes(self) -> int:
        """Of their headers and directory entries together."""
        return sum(len(keys) * (len(header) + len(entry)) for keys, _, header, entry in self._templates())

    def headers_and_entries(self) -> tuple[bytes, bytes]:
        """The records end to end, and their part of the directory."""
        headers = []
        entries = []
        position = self.byte_offset
        for keys, digits, header, entry in self._templates():
            headers.append(_rows_named(header, len(header), keys, digits).tobytes())
            name_stop = _ENTRY_BYTES + len(self.prefix) + digits
            rows = _rows_named(entry, name_stop, keys, digits)
            offsets = position + len(header) * np.arange(len(keys))[:, None]
            if len(entry) > name_stop:  # it has a zip64 field
                rows[:, -8:] = offsets.astype("<u8").view(np.uint8)
            else:
                rows[:, _ENTRY_BYTES - 4 : _ENTRY_BYTES] = offsets.astype("<u4").view(np.uint8)
            entries.append(rows.tobytes())
            position += len(headers[-1])
        return b"".join(headers), b"".join(entries)


@dataclass(frozen=True)
class _StorageRecords:
    """All that lies around the storages. `Trailers` says what `after` and `tail` are for."""

    folder: str
    keys: list[int]  # of the storages that have elements
    sizes: list[int]  # in bytes
    header_offsets: list[int]  # and, last, that of the tail
    empty_keys: Array
    known_entries: list[bytes]  # the directory's entries for the records before the storages

    @property
    def tail_offset(self) -> int:
        return self.header_offsets[-1]

    def _name(self, index: int) -> bytes:
        return f"{self.folder}/data/{self.keys[index]}".encode()

    def header(self, index: int) -> bytes:
        """That of a storage, or nothing after the last."""
        if index == len(self.sizes):
            return b""
        return _local_header(self._name(index), _STORAGE_FLAGS, self.sizes[index], 0, self.header_offsets[index])

    def after(self, index: int, crc: int) -> bytes:
        return _descriptor(self.sizes[index], crc) + self.header(index + 1)

    @property
    def _empty_records(self) -> _EmptyRecords:
        return _EmptyRecords(f"{self.folder}/data/".encode(), self.empty_keys, self.tail_offset)

    def _entries(self, crcs: Sequence[int]) -> bytes:
        entries = list(self.known_entries)
        for index, (nbytes, crc) in enumerate(zip(self.sizes, crcs, strict=True)):
            entries.append(_directory_entry(self._name(index), _STORAGE_FLAGS, nbytes, crc, self.header_offsets[index]))
        return b"".join(entries)

    @property
    def tail_bytes(self) -> int:
        """The size of `tail`."""
        nbytes = len(self._entries([0] * len(self.sizes))) + len(_ending(0, 0, 0))
        return nbytes + (self._empty_records.nbytes if len(self.empty_keys) else 0)

    def tail(self, crcs: Sequence[int]) -> bytes:
        headers, entries = self._empty_records.headers_and_entries() if len(self.empty_keys) else (b"", b"")
        directory = self._entries(crcs) + entries
        count = len(self.known_entries) + len(self.keys) + len(self.empty_keys)
        return headers + directory + _ending(count, len(directory), self.tail_offset + len(headers))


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

    has_elements = np.array([storage.numel for storage in storages], bool)
    keys = np.flatnonzero(has_elements).tolist()
    empty_keys = np.flatnonzero(~has_elements).astype(np.int32)
    storages = [storages[key] for key in keys]
    sizes = [storage.nbytes for storage in storages]
    records = _StorageRecords(folder, keys, sizes, [position], empty_keys, known_entries)
    extents = []
    for index, storage in enumerate(storages):
        position += len(records.header(index))
        extents.append((position, storage))
        position += storage.nbytes + len(_descriptor(storage.nbytes, 0))
        records.header_offsets.append(position)

    nbytes = position + records.tail_bytes
    if not keys and not len(empty_keys):
        return Output(nbytes, [*head, records.tail([])])
    return Output(nbytes, [*head, records.header(0)], extents, records)


def content_of(file: Output) -> bytes:
    """All bytes of an archive that has no tensor data."""
    return b"".join(file.head) + (file.trailers.tail([]) if file.trailers else b"")


def save(plan: Plan, path: str, root: Any) -> None:
    """Plans the file `path` as torch.save would write `root` there."""
    plan.add(path, archive(root, PurePosixPath(path).stem))
