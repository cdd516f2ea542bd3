"""Finds the records of the zip archive that torch.save writes.

A stage 3 save has a record for every tensor in every rank's model file, which makes millions. So their headers are
checked as arrays, where the standard library's zipfile would make an object of each.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from megatron_ext.core import limits
from megatron_ext.core.dtypes import Array
from megatron_ext.core.errors import MalformedError, UnsupportedError, over_limit

SIGNATURE = b"PK\x03\x04"


def _layout(nbytes: int, /, **fields: tuple[int, str]) -> np.dtype[np.void]:
    """A header of `nbytes`, with the byte offset and the type of each field that we use."""
    offsets, formats = zip(*fields.values())
    return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": nbytes})


LOCAL_HEADER = _layout(30, signature=(0, "S4"), name_bytes=(26, "<u2"), extra_bytes=(28, "<u2"))
_ENTRY = _layout(
    46,
    signature=(0, "S4"),
    version=(6, "u1"),
    method=(10, "<u2"),
    crc=(16, "<u4"),
    packed_bytes=(20, "<u4"),
    nbytes=(24, "<u4"),
    name_bytes=(28, "<u2"),
    extra_bytes=(30, "<u2"),
    header_offset=(42, "<u4"),
)
_ENTRY_SIGNATURE = b"PK\x01\x02"
_ENTRY_LENGTHS = struct.Struct("<28x3H")  # of the name, the extra fields and the comment
_END = struct.Struct("<4s8x2I2x")  # signature, and the directory's size and offset
_END_64 = struct.Struct("<4s36x2Q4s16x")  # the same, and the signature of the locator that follows
_LATEST_VERSION = 63
_SEE_ZIP64 = 0xFFFFFFFF
_MAX_COMMENT_BYTES = 0xFFFF
_SKIP_BYTES = 4 << 10  # reading over a smaller gap is cheaper than another call
_CHUNK_BYTES = 1 << 20


def _corrupt() -> MalformedError:
    return MalformedError("it is truncated, or its zip directory is corrupt")


def _headers_at(content: bytes, byte_offsets: Array, layout: np.dtype[np.void]) -> Array:
    at_every_byte = np.ndarray(len(content) - layout.itemsize + 1, layout, content, strides=(1,))
    headers: Array = at_every_byte[byte_offsets]
    return headers


def _read_directory(file: BinaryIO, file_bytes: int) -> bytes:
    """The directory's entries. The end of the file tells where they are."""
    tail_start = max(0, file_bytes - _END_64.size - _END.size - _MAX_COMMENT_BYTES)
    file.seek(tail_start)
    tail = file.read(file_bytes - tail_start)
    end = tail.rfind(b"PK\x05\x06", 0, max(0, len(tail) - _END.size + 4))
    if end < 0:
        raise _corrupt()
    _, nbytes, byte_offset = _END.unpack_from(tail, end)
    if end >= _END_64.size:
        signature, nbytes_64, byte_offset_64, locator = _END_64.unpack_from(tail, end - _END_64.size)
        if signature == b"PK\x06\x06" and locator == b"PK\x06\x07":
            nbytes, byte_offset = nbytes_64, byte_offset_64
            end -= _END_64.size
    if nbytes < _ENTRY.itemsize or byte_offset + nbytes != tail_start + end:
        raise _corrupt()
    if nbytes > limits.ZIP_DIRECTORY_BYTES:
        raise over_limit("its zip directory", f"{limits.ZIP_DIRECTORY_BYTES >> 20} MiB")
    file.seek(byte_offset)
    return file.read(nbytes)


def _entry_offsets(directory: bytes) -> tuple[list[int], list[bytes]]:
    """Where each entry starts, and its name inside the zip's one folder."""
    byte_offsets = []
    names = []
    position = 0
    fixed_bytes = _ENTRY.itemsize
    last_position = len(directory) - fixed_bytes
    while position <= last_position:
        name_bytes, extra_bytes, comment_bytes = _ENTRY_LENGTHS.unpack_from(directory, position)
        byte_offsets.append(position)
        position += fixed_bytes + name_bytes
        names.append(directory[position - name_bytes : position].partition(b"/")[2])
        position += extra_bytes + comment_bytes
    if position != len(directory):
        raise _corrupt()
    return byte_offsets, names


def _zip64_values(extra: bytes) -> list[int]:
    """The values that are too large for an entry's own fields."""
    position = 0
    while position + 4 <= len(extra):
        kind, nbytes = struct.unpack_from("<2H", extra, position)
        position += 4 + nbytes
        if kind == 1 and position <= len(extra):
            return list(struct.unpack_from(f"<{nbytes // 8}Q", extra, position - nbytes))
    return []


class Records:
    """An open zip archive. `crcs` and `sizes` go by the numbers of its records."""

    def __init__(self, file: BinaryIO, file_bytes: int) -> None:
        self._file = file
        self._file_bytes = file_bytes
        directory = _read_directory(file, file_bytes)
        entry_offsets, self._names = _entry_offsets(directory)
        self._number_by_name = dict(zip(self._names, range(len(self._names))))
        self._entries = entries = _headers_at(directory, np.array(entry_offsets), _ENTRY)
        if (entries["signature"] != _ENTRY_SIGNATURE).any() or (entries["version"] > _LATEST_VERSION).any():
            raise _corrupt()

        self.crcs = entries["crc"]
        wide = np.array([entries["nbytes"], entries["packed_bytes"], entries["header_offset"]], np.int64)
        for number in np.flatnonzero((wide == _SEE_ZIP64).any(axis=0)):
            extra_start = entry_offsets[number] + _ENTRY.itemsize + int(entries["name_bytes"][number])
            values = _zip64_values(directory[extra_start : extra_start + int(entries["extra_bytes"][number])])
            (fields,) = np.nonzero(wide[:, number] == _SEE_ZIP64)
            if len(values) < len(fields) or max(values) >= 1 << 62:
                raise _corrupt()
            wide[fields, number] = values[: len(fields)]
        self.sizes, _, self._header_offsets = wide

    def __contains__(self, name: bytes) -> bool:
        return name in self._number_by_name

    def numbers(self, names: Sequence[bytes]) -> Array:
        """The number of each of these records."""
        try:
            return np.fromiter(map(self._number_by_name.__getitem__, names), np.int64, len(names))
        except KeyError as error:
            raise MalformedError(f"record {_shown(error.args[0])} is missing") from error

    def byte_offsets(self, numbers: Array) -> Array:
        """Where each record's data starts. Only the header just before it tells."""
        if not len(numbers):
            return numbers
        if self._entries["method"][numbers].any():
            raise UnsupportedError("it was compressed after torch wrote it", "Load and save it again with torch.")
        header_offsets = self._header_offsets[numbers]
        self._refuse(numbers, header_offsets > self._file_bytes - LOCAL_HEADER.itemsize, "lies outside the file")
        headers = self._local_headers(header_offsets)
        byte_offsets: Array = header_offsets + LOCAL_HEADER.itemsize + headers["name_bytes"] + headers["extra_bytes"]
        overruns = byte_offsets + self.sizes[numbers] > self._file_bytes
        self._refuse(numbers, (headers["signature"] != SIGNATURE) | overruns, "is corrupt or truncated")
        return byte_offsets

    def _refuse(self, numbers: Array, is_wrong: Array, fault: str) -> None:
        if is_wrong.any():
            raise MalformedError(f"record {_shown(self._names[numbers[is_wrong][0]])} {fault}")

    def _local_headers(self, byte_offsets: Array) -> Array:
        """Those that lie close together are read in one call."""
        order = np.argsort(byte_offsets)
        ascending = byte_offsets[order]
        chunks = ascending // _CHUNK_BYTES
        is_last_of_call = (ascending[1:] - ascending[:-1] > _SKIP_BYTES) | (chunks[1:] != chunks[:-1])
        headers = np.empty(len(order), LOCAL_HEADER)
        first = 0
        for last in [*np.flatnonzero(is_last_of_call).tolist(), len(order) - 1]:
            start = int(ascending[first])
            content = self._read(start, int(ascending[last]) - start + LOCAL_HEADER.itemsize)
            headers[order[first : last + 1]] = _headers_at(content, ascending[first : last + 1] - start, LOCAL_HEADER)
            first = last + 1
        return headers

    def _read(self, byte_offset: int, nbytes: int) -> bytes:
        self._file.seek(byte_offset)
        content = self._file.read(nbytes)
        if len(content) != nbytes:
            raise MalformedError("it is truncated")
        return content

    def read(self, name: bytes) -> tuple[bytes, int]:
        """The data of a record that is no storage, and the CRC that is recorded for it."""
        numbers = self.numbers([name])
        nbytes = self.sizes[numbers].item()
        byte_offset = self.byte_offsets(numbers).item()
        if nbytes > limits.PICKLE_BYTES:
            raise over_limit("its pickle", f"{limits.PICKLE_BYTES >> 30} GiB")
        return self._read(byte_offset, nbytes), self.crcs[numbers].item()


def _shown(name: bytes) -> str:
    return name[:40].decode(errors="replace")
