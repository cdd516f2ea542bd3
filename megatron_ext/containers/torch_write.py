"""Lays out a torch.save zip archive, so that storages can be streamed into it in any order.

The archive has no `.format_version` record: with one, torch may compute the storages' offsets instead of
reading them.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

from isal.isal_zlib import crc32

from megatron_ext.containers import pickler
from megatron_ext.core.output import Output, Patches
from megatron_ext.core.plan import Plan

_ALIGNMENT = 64  # torch.load(mmap=True) maps storages in place
_ZIP64 = 0xFFFFFFFF
_EPOCH = 0x21  # 1980-01-01: the same input gives the same bytes


def _common(name: bytes, nbytes: int, crc: int, extra: bytes) -> bytes:
    size = min(nbytes, _ZIP64)
    return struct.pack("<5H3I2H", 45, 0x800, 0, 0, _EPOCH, crc, size, size, len(name), len(extra))


def _zip64_field(*values: int) -> bytes:
    large = [value for value in values if value >= _ZIP64]
    return struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""


def _local_header(name: bytes, nbytes: int, crc: int, byte_offset: int) -> bytes:
    extra = _zip64_field(nbytes, nbytes)
    padding = -(byte_offset + 30 + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    return b"PK\x03\x04" + _common(name, nbytes, crc, extra) + name + extra


def _directory_entry(name: bytes, nbytes: int, crc: int, byte_offset: int) -> bytes:
    extra = _zip64_field(nbytes, nbytes, byte_offset)
    tail = struct.pack("<3H2I", 0, 0, 0, 0, min(byte_offset, _ZIP64))
    return b"PK\x01\x02" + struct.pack("<H", 45) + _common(name, nbytes, crc, extra) + tail + name + extra


def _end(count: int, nbytes: int, byte_offset: int) -> bytes:
    short = min(count, 0xFFFF)
    return b"".join(
        [
            struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, nbytes, byte_offset),
            struct.pack("<4sIQI", b"PK\x06\x07", 0, byte_offset + nbytes, 1),
            struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, short, short, nbytes, min(byte_offset, _ZIP64), 0),
        ]
    )


def _lay_out(folder: str, records: Iterable[tuple[str, int, int]], position: int) -> tuple[Patches, bytes, int]:
    """Of (name, nbytes, crc) records from `position` on: their headers, their directory, and where they end."""
    headers, directory = [], []
    for name, nbytes, crc in records:
        record = (f"{folder}/{name}".encode(), nbytes, crc, position)
        header = _local_header(*record)
        headers.append((position, header))
        directory.append(_directory_entry(*record))
        position += len(header) + nbytes
    return headers, b"".join(directory), position


def archive(root: Any, folder: str = "archive") -> Output:
    """The file that torch.save would make of `root`. It names the zip's one `folder` after the file."""
    pickled, storages = pickler.dump(root)
    sizes = [storage.nbytes for storage in storages]
    small = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    headers, listed, start = _lay_out(folder, ((name, len(raw), crc32(raw)) for name, raw in small.items()), 0)
    head = b"".join(header + raw for (_, header), raw in zip(headers, small.values()))
    count = len(small) + len(sizes)

    def frame(crcs: Sequence[int]) -> Patches:
        records = ((f"data/{index}", nbytes, crcs[index]) for index, nbytes in enumerate(sizes))
        headers, directory, stop = _lay_out(folder, records, start)
        return [(0, head), *headers, (stop, listed + directory + _end(count, len(listed) + len(directory), stop))]

    *starts, nbytes = (position + len(content) for position, content in frame([0] * len(sizes))[1:])
    return Output(nbytes, list(zip(starts, storages)), frame)


def save(plan: Plan, path: str, root: Any) -> None:
    """Plans the file `path` as torch.save would write `root` there."""
    plan.add(path, archive(root, PurePosixPath(path).stem))
