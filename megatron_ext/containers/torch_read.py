"""Reads the index of a torch.save file, zip or the older stream, without touching tensor data."""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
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
from megatron_ext.storage.files import opened, opened_unchecked

_DTYPE_OF_CLASS = {name: dtype for dtype, name in STORAGE_CLASS.items()}
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extra field that follow
_MAX_DIRECTORY_BYTES = limits.HEADER_BYTES // 2


def load(path: Path, check_crc: bool = True) -> Any:
    """The saved object, with a View in place of each tensor."""
    with opened(path) as (file, size):
        return parse(file, size, str(path), check_crc)


def parse(file: BinaryIO, size: int, path: str, check_crc: bool = True) -> Any:
    """As `load`, from an open file of `size` bytes. Raises MalformedError if it is broken."""
    is_zip = file.read(4) == _ZIP_SIGNATURE
    file.seek(0)
    if is_zip:
        return _parse_zip(file, size, path, check_crc)
    return _parse_stream(file, size, path)


def zip_folder_name(path: Path) -> str | None:
    """The zip's one folder, which torch.save names after the file that it writes. None if the file is no zip."""
    with opened_unchecked(path) as file:
        header = file.read(_LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size:
            return None
        signature, name_bytes, _ = _LOCAL_HEADER.unpack(header)
        if signature != _ZIP_SIGNATURE:
            return None
        first_record = file.read(name_bytes)
    return first_record.partition(b"/")[0].decode(errors="replace")


class _Storages:
    """The storages that a file's pickle refers to. Where each lies is filled in afterwards."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.by_key: dict[str, Storage] = {}

    def resolve(self, identifier: Any) -> Storage:
        """The storage for torch's id of one: ("storage", class, key, device, size)."""
        if not isinstance(identifier, tuple) or len(identifier) < 5 or identifier[0] != "storage":
            raise MalformedError("the pickle refers to something that is not a storage")
        _, kind, key, _device, numel = identifier[:5]
        if not isinstance(kind, Global) or not isinstance(key, str) or not is_count(numel) or any(identifier[5:]):
            raise MalformedError("a storage has a bad description")
        is_untyped = kind.name == "UntypedStorage"
        dtype = UINT8 if is_untyped else _DTYPE_OF_CLASS.get(kind.name)
        if dtype is None:
            raise MalformedError(f"storages of type {kind} are not supported")
        storage = self.by_key.setdefault(key, Storage(dtype, numel, self.path, untyped=is_untyped))
        if storage.numel != numel or (numel > 0 and storage.dtype != dtype):
            raise MalformedError(f"storage {key[:40]} is described in two ways")
        if len(self.by_key) > limits.TENSORS_PER_FILE:
            raise MalformedError(f"it is over the limit of {limits.TENSORS_PER_FILE} tensors")
        return storage


class _BoundedFile(io.RawIOBase):
    """A file that refuses huge reads, so that a zip directory's size field cannot exhaust memory."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_DIRECTORY_BYTES:
            raise MalformedError(f"its zip directory is over the limit of {_MAX_DIRECTORY_BYTES >> 20} MiB")
        return self.file.read(size)


def _zip_directory(file: BinaryIO) -> dict[str, zipfile.ZipInfo]:
    """The records, by their names inside the zip's one folder."""
    try:
        with zipfile.ZipFile(_BoundedFile(file)) as archive:
            return {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except MalformedError:
        raise
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error, OSError) as error:
        raise MalformedError("it is truncated, or its zip directory is corrupt") from error


class _Zip:
    """An open zip archive whose records are not compressed."""

    def __init__(self, file: BinaryIO, file_bytes: int) -> None:
        self.file = file
        self.file_bytes = file_bytes
        self.records = _zip_directory(file)

    def byte_offset_of(self, name: str) -> int:
        """Where a record's data starts. Only the header just before it tells."""
        info = self.records.get(name)
        if info is None:
            raise MalformedError(f"record {name[:40]} is missing")
        if info.compress_type != zipfile.ZIP_STORED:
            raise MalformedError("it was compressed after torch wrote it (load and save it again with torch)")
        if not 0 <= info.header_offset <= self.file_bytes - _LOCAL_HEADER.size:
            raise MalformedError(f"record {name[:40]} lies outside the file")
        self.file.seek(info.header_offset)
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(self.file.read(_LOCAL_HEADER.size))
        byte_offset: int = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        if signature != _ZIP_SIGNATURE or byte_offset + info.file_size > self.file_bytes:
            raise MalformedError(f"record {name[:40]} is corrupt or truncated")
        return byte_offset

    def read(self, name: str) -> bytes:
        """The data of a record that is no storage."""
        byte_offset = self.byte_offset_of(name)
        nbytes = self.records[name].file_size
        if nbytes > limits.PICKLE_BYTES:
            raise MalformedError(f"the pickle is over the limit of {limits.PICKLE_BYTES >> 20} MiB")
        self.file.seek(byte_offset)
        return self.file.read(nbytes)


def _parse_zip(file: BinaryIO, file_bytes: int, path: str, check_crc: bool) -> Any:
    """The pickle is the record data.pkl, and each storage is a record data/KEY."""
    archive = _Zip(file, file_bytes)
    if "byteorder" in archive.records and archive.read("byteorder") != b"little":
        raise MalformedError("it is not marked little-endian")
    pickled = archive.read("data.pkl")
    has_crcs = any(info.CRC for info in archive.records.values())  # torch can be told to write none
    uses_crcs = check_crc and has_crcs
    if uses_crcs and crc32(pickled) != archive.records["data.pkl"].CRC:
        raise MalformedError("record data.pkl has a wrong CRC")
    storages = _Storages(path)
    root = unpickle.load(io.BytesIO(pickled).read, storages.resolve)
    for key, storage in storages.by_key.items():
        name = f"data/{key}"
        storage.byte_offset = archive.byte_offset_of(name)
        info = archive.records[name]
        if info.file_size != storage.nbytes:
            raise MalformedError(f"storage {key[:40]} has {info.file_size} bytes, not {storage.nbytes}")
        if uses_crcs:
            storage.crc = info.CRC
    return root


def _parse_stream(file: BinaryIO, file_bytes: int, path: str) -> Any:
    """Five pickles (magic, version, system, object, storage keys), then each storage after its length."""
    storages = _Storages(path)

    def read(nbytes: int) -> bytes:
        return file.read(min(nbytes, file_bytes))

    def next_pickle() -> Any:
        return unpickle.load(read, storages.resolve)

    starts_as_pickle = file.read(1) == pickle.PROTO
    file.seek(0)
    if not starts_as_pickle or next_pickle() != _STREAM_MAGIC:
        raise MalformedError("it is not a torch.save file")
    _version = next_pickle()
    system = next_pickle()
    root = next_pickle()
    keys = next_pickle()
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise MalformedError("it is not marked little-endian")
    are_names = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not are_names or set(keys) != set(storages.by_key):
        raise MalformedError("its list of storages does not match its tensors")
    _locate_in_stream(file, file_bytes, keys, storages)
    return root


def _locate_in_stream(file: BinaryIO, file_bytes: int, keys: list[str], storages: _Storages) -> None:
    """From the file's position on, each storage follows 8 bytes that count its elements."""
    position = file.tell()
    for key in keys:
        storage = storages.by_key[key]
        storage.byte_offset = position + 8
        if storage.byte_offset + storage.nbytes > file_bytes:
            raise MalformedError("it is truncated")
        file.seek(position)
        if int.from_bytes(file.read(8), "little") != storage.numel:
            raise MalformedError(f"storage {key[:40]} has a wrong length")
        position = storage.byte_offset + storage.nbytes
