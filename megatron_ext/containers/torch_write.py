"""Lays out a torch.save zip archive, so that storages can be streamed into it in any order.

A zip is each record after a header of its own, then a directory of all records, then the directory's place. The
archive has no `.format_version` record: with one, torch may compute the storages' offsets instead of reading them.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from megatron_ext.containers import pickler
from megatron_ext.core.output import Output, Patches
from megatron_ext.core.plan import Plan

_ALIGNMENT_BYTES = 64  # torch.load(mmap=True) maps storages in place
_LOCAL_HEADER_BYTES = 30  # before the name and the extra fields
_FIELD_HEADER_BYTES = 4  # an extra field's id and length
_SEE_ZIP64 = 0xFFFFFFFF  # stands in a field of 32 bits for any value from this one on
_ZIP_VERSION = 45  # 4.5, the first with zip64
_UTF8_NAMES = 0x800
_EPOCH = 0x21  # 1980-01-01: the same input gives the same bytes


def _record_fields(name: bytes, nbytes: int, crc: int, extra: bytes) -> bytes:
    """What a record's header and its directory entry share. The zeros say: not compressed, and made at midnight."""
    size = min(nbytes, _SEE_ZIP64)
    return struct.pack("<5H3I2H", _ZIP_VERSION, _UTF8_NAMES, 0, 0, _EPOCH, crc, size, size, len(name), len(extra))


def _zip64_field(*values: int) -> bytes:
    """The extra field with those of the values that do not fit into 32 bits."""
    large = [value for value in values if value >= _SEE_ZIP64]
    if not large:
        return b""
    return struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large)


def _local_header(name: bytes, nbytes: int, crc: int, byte_offset: int) -> bytes:
    """The header at `byte_offset`. It ends with torch's padding field, so that the data after it is aligned."""
    extra = _zip64_field(nbytes, nbytes)
    unpadded_stop = byte_offset + _LOCAL_HEADER_BYTES + len(name) + len(extra) + _FIELD_HEADER_BYTES
    padding_bytes = -unpadded_stop % _ALIGNMENT_BYTES
    extra += b"FB" + struct.pack("<H", padding_bytes) + b"Z" * padding_bytes
    return b"PK\x03\x04" + _record_fields(name, nbytes, crc, extra) + name + extra


def _directory_entry(name: bytes, nbytes: int, crc: int, byte_offset: int) -> bytes:
    """The entry of the record whose header is at `byte_offset`. It has no comment and no attributes."""
    extra = _zip64_field(nbytes, nbytes, byte_offset)
    signature = b"PK\x01\x02" + struct.pack("<H", _ZIP_VERSION)
    place = struct.pack("<3H2I", 0, 0, 0, 0, min(byte_offset, _SEE_ZIP64))
    return signature + _record_fields(name, nbytes, crc, extra) + place + name + extra


def _ending(records: int, nbytes: int, byte_offset: int) -> bytes:
    """What follows a directory of `nbytes` at `byte_offset`, and tells a reader where that is."""
    zip64_end = struct.pack("<4sQ2H2I", b"PK\x06\x06", 44, _ZIP_VERSION, _ZIP_VERSION, 0, 0)
    zip64_end += struct.pack("<4Q", records, records, nbytes, byte_offset)
    zip64_locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, byte_offset + nbytes, 1)
    short_count = min(records, 0xFFFF)
    short_offset = min(byte_offset, _SEE_ZIP64)
    end = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, short_count, short_count, nbytes, short_offset, 0)
    return zip64_end + zip64_locator + end


class _Records(NamedTuple):
    """Records that lie one after another."""

    headers: Patches  # each record's data follows its header
    directory: bytes
    stop_byte: int


def _lay_out(names: Iterable[str], sizes: Iterable[int], crcs: Iterable[int], byte_offset: int) -> _Records:
    """Places records with these names, sizes in bytes and CRCs from `byte_offset` on."""
    headers = []
    directory = []
    for name, nbytes, crc in zip(names, sizes, crcs, strict=True):
        encoded_name = name.encode()
        header = _local_header(encoded_name, nbytes, crc, byte_offset)
        headers.append((byte_offset, header))
        directory.append(_directory_entry(encoded_name, nbytes, crc, byte_offset))
        byte_offset += len(header) + nbytes
    return _Records(headers, b"".join(directory), byte_offset)


def archive(root: Any, folder: str = "archive") -> Output:
    """The file that torch.save would make of `root`. It names the zip's one `folder` after the file."""
    pickled, storages = root if isinstance(root, pickler.Pickled) else pickler.dump(root)

    # The records whose bytes are known now come first.
    known = {f"{folder}/data.pkl": pickled, f"{folder}/byteorder": b"little", f"{folder}/version": b"3\n"}
    contents = known.values()
    headers, known_directory, known_stop = _lay_out(known, map(len, contents), map(crc32, contents), 0)
    head = b"".join(header + content for (_, header), content in zip(headers, contents))
    storage_sizes = [storage.nbytes for storage in storages]
    record_count = len(known) + len(storages)

    def frame(crcs: Sequence[int]) -> Patches:
        names = (f"{folder}/data/{number}" for number in range(len(storage_sizes)))
        streamed = _lay_out(names, storage_sizes, crcs, known_stop)
        directory = known_directory + streamed.directory
        tail = directory + _ending(record_count, len(directory), streamed.stop_byte)
        return [(0, head), *streamed.headers, (streamed.stop_byte, tail)]

    # No size depends on a CRC, so a frame with any CRCs shows where the storages lie.
    _, *storage_headers, (tail_offset, tail) = frame([0] * len(storages))
    storage_offsets = [byte_offset + len(header) for byte_offset, header in storage_headers]
    return Output(tail_offset + len(tail), list(zip(storage_offsets, storages)), frame)


def save(plan: Plan, path: str, root: Any) -> None:
    """Plans the file `path` as torch.save would write `root` there."""
    plan.add(path, archive(root, PurePosixPath(path).stem))
