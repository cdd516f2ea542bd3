"""Reads the index of a torch.save file, zip or the older stream, without touching tensor data."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from isal.isal_zlib import crc32

from megatron_ext.containers import unpickle
from megatron_ext.containers.records import Global
from megatron_ext.containers.torch_objects import is_count
from megatron_ext.core import limits
from megatron_ext.core.dtypes import STORAGE_CLASS, UINT8
from megatron_ext.core.errors import MalformedError
from megatron_ext.core.views import Storage
from megatron_ext.storage.files import opened

_DTYPE_OF_CLASS = {name: dtype for dtype, name in STORAGE_CLASS.items()}
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C


def load(path: Path, check_crc: bool = True) -> Any:
    """The saved object, with a View in place of each tensor."""
    with opened(path) as (file, size):
        return parse(file, size, str(path), check_crc)


def parse(file: BinaryIO, size: int, path: str, check_crc: bool = True) -> Any:
    is_zip = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    return _parse_zip(file, size, path, check_crc) if is_zip else _parse_stream(file, size, path)


def _resolver(storages: dict[str, Storage], path: str) -> Callable[[Any], Storage]:
    def resolve(identifier: Any) -> Storage:
        if not isinstance(identifier, tuple) or len(identifier) < 5 or identifier[0] != "storage":
            raise MalformedError("the pickle refers to something that is not a storage")
        _, kind, key, _location, numel = identifier[:5]
        if not isinstance(kind, Global) or not isinstance(key, str) or not is_count(numel) or any(identifier[5:]):
            raise MalformedError("a storage has a bad description")
        untyped = kind.name == "UntypedStorage"
        dtype = UINT8 if untyped else _DTYPE_OF_CLASS.get(kind.name)
        if dtype is None:
            raise MalformedError(f"storages of type {kind} are not supported")
        storage = storages.setdefault(key, Storage(dtype, numel, path, untyped=untyped))
        if storage.numel != numel or (numel and storage.dtype != dtype):
            raise MalformedError(f"storage {key[:40]} is described in two ways")
        if len(storages) > limits.TENSORS_PER_FILE:
            raise MalformedError(f"it is over the limit of {limits.TENSORS_PER_FILE} tensors")
        return storage

    return resolve


class _Bounded(io.RawIOBase):
    """A file that refuses huge reads, so that a zip directory's size field cannot exhaust memory."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def read(self, size: int = -1) -> bytes:
        if size > limits.HEADER_BYTES // 2:
            raise MalformedError(f"its zip directory is over the limit of {limits.HEADER_BYTES >> 21} MiB")
        return self.file.read(size)


def _parse_zip(file: BinaryIO, size: int, path: str, check_crc: bool) -> Any:
    try:
        with zipfile.ZipFile(_Bounded(file)) as archive:
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except MalformedError:
        raise
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error, OSError) as error:
        raise MalformedError("it is truncated, or its zip directory is corrupt") from error

    def locate(name: str) -> tuple[int, zipfile.ZipInfo]:
        info = records.get(name)
        if info is None:
            raise MalformedError(f"record {name[:40]} is missing")
        if info.compress_type != zipfile.ZIP_STORED:
            raise MalformedError("it was compressed after torch wrote it (load and save it again with torch)")
        if not 0 <= info.header_offset <= size - 30:
            raise MalformedError(f"record {name[:40]} lies outside the file")
        file.seek(info.header_offset)
        header = file.read(30)
        byte_offset = info.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
        if header[:4] != b"PK\x03\x04" or byte_offset + info.file_size > size:
            raise MalformedError(f"record {name[:40]} is corrupt or truncated")
        return byte_offset, info

    def content(name: str) -> bytes:
        byte_offset, info = locate(name)
        if info.file_size > limits.PICKLE_BYTES:
            raise MalformedError(f"the pickle is over the limit of {limits.PICKLE_BYTES >> 20} MiB")
        file.seek(byte_offset)
        return file.read(info.file_size)

    if "byteorder" in records and content("byteorder") != b"little":
        raise MalformedError("it is not marked little-endian")
    pickled = content("data.pkl")
    has_crcs = any(info.CRC for info in records.values())  # torch can be told to write none
    if check_crc and has_crcs and crc32(pickled) != records["data.pkl"].CRC:
        raise MalformedError("record data.pkl has a wrong CRC")
    storages: dict[str, Storage] = {}
    root = unpickle.load(io.BytesIO(pickled).read, _resolver(storages, path))
    for key, storage in storages.items():
        storage.byte_offset, info = locate(f"data/{key}")
        storage.crc = info.CRC if has_crcs and check_crc else None
        if info.file_size != storage.nbytes:
            raise MalformedError(f"storage {key[:40]} has {info.file_size} bytes, not {storage.nbytes}")
    return root


def _parse_stream(file: BinaryIO, size: int, path: str) -> Any:
    """Five pickles (magic, version, system, object, storage keys), then each storage after its length."""
    storages: dict[str, Storage] = {}

    def read(count: int) -> bytes:
        return file.read(min(count, size))

    def next_pickle() -> Any:
        return unpickle.load(read, _resolver(storages, path))

    if file.read(1) != b"\x80" or file.seek(0) or next_pickle() != _STREAM_MAGIC:
        raise MalformedError("it is not a torch.save file")
    _version, system, root, keys = (next_pickle() for _ in range(4))
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise MalformedError("it is not marked little-endian")
    if not isinstance(keys, list) or not all(isinstance(k, str) for k in keys) or set(keys) != set(storages):
        raise MalformedError("its list of storages does not match its tensors")
    position = file.tell()
    for key in keys:
        storage = storages[key]
        storage.byte_offset = position + 8
        if storage.byte_offset + storage.nbytes > size:
            raise MalformedError("it is truncated")
        file.seek(position)
        if int.from_bytes(file.read(8), "little") != storage.numel:
            raise MalformedError(f"storage {key[:40]} has a wrong length")
        position = storage.byte_offset + storage.nbytes
    return root
