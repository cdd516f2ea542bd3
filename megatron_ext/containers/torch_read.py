"""Reads the index of a torch.save file, zip or the older stream, without touching tensor data."""

from __future__ import annotations

import io
import pickle
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from megatron_ext.containers import unpickle, zip_records
from megatron_ext.containers.similar_pickles import SimilarPickles
from megatron_ext.containers.storages import Storages
from megatron_ext.containers.zip_records import LOCAL_HEADER, Records
from megatron_ext.core.errors import MalformedError, UnsupportedError
from megatron_ext.core.views import Storage
from megatron_ext.storage.files import opened, opened_unchecked
from megatron_ext.storage.range_file import RangeFile

_STREAM_MAGIC = 0x1950A86A20F9469CFC6C


class Index(NamedTuple):
    """What a file holds."""

    root: Any  # the saved object, with a View in place of each tensor
    storages: list[Storage]  # all but the empty ones that it shares with a similar file


def load(path: Path, check_crc: bool = True, similar: SimilarPickles | None = None) -> Any:
    """The saved object, with a View in place of each tensor.

    Files that are nearly the same are read much faster one after another, with the same `similar`.
    """
    return index(path, check_crc, similar).root


def index(path: Path, check_crc: bool = True, similar: SimilarPickles | None = None) -> Index:
    """As `load`, with the file's storages."""
    with opened(path) as (file, size):
        return parse(file, size, str(path), check_crc, similar)


def parse(file: BinaryIO, size: int, path: str, check_crc: bool = True, similar: SimilarPickles | None = None) -> Index:
    """As `index`, from an open file of `size` bytes. Raises MalformedError if it is broken."""
    is_zip = file.read(4) == zip_records.SIGNATURE
    file.seek(0)
    storages = Storages(path)
    if is_zip:
        root = _parse_zip(Records(file, size), storages, check_crc, similar)
    else:
        root = _parse_stream(file, size, storages)
    return Index(root, list(storages.by_key.values()))


def parse_part(file: BinaryIO, byte_offset: int, nbytes: int, path: str, check_crc: bool = True) -> Index:
    """As `parse`, for what torch.save has written into the middle of a file."""

    def read_range(start: int, wanted: int) -> bytes:
        file.seek(byte_offset + start)
        return file.read(max(0, min(wanted, nbytes - start)))

    parsed = parse(io.BufferedReader(RangeFile(nbytes, read_range)), nbytes, path, check_crc)
    for storage in parsed.storages:
        storage.byte_offset += byte_offset
    return parsed


def zip_folder_name(path: Path) -> str | None:
    """The zip's one folder, which torch.save names after the file that it writes. None if the file is no zip."""
    with opened_unchecked(path) as file:
        raw = file.read(LOCAL_HEADER.itemsize)
        if len(raw) < LOCAL_HEADER.itemsize or not raw.startswith(zip_records.SIGNATURE):
            return None
        first_record = file.read(np.frombuffer(raw, LOCAL_HEADER)["name_bytes"].item())
    return first_record.partition(b"/")[0].decode(errors="replace")


def _check_byte_order(is_little_endian: bool, is_big_endian: bool) -> None:
    if is_big_endian:
        raise UnsupportedError("it is big-endian", "Load and save it again with torch on a little-endian machine.")
    if not is_little_endian:
        raise MalformedError("it is not marked little-endian")


def _parse_zip(records: Records, storages: Storages, check_crc: bool, similar: SimilarPickles | None) -> Any:
    """The pickle is the record data.pkl, and each storage is a record data/KEY."""
    if b"byteorder" in records:
        byte_order, _ = records.read(b"byteorder")
        _check_byte_order(byte_order == b"little", byte_order == b"big")
    pickled, recorded_crc = records.read(b"data.pkl")
    uses_crcs = check_crc and bool(records.crcs.any())  # torch can be told to write none
    if uses_crcs and crc32(pickled) != recorded_crc:
        raise MalformedError("record data.pkl has a wrong CRC")
    root = similar.load(pickled, storages) if similar else unpickle.load(io.BytesIO(pickled), storages.storage_for)
    _locate_in_zip(records, storages, uses_crcs)
    _check_empty(records, storages.empty_records, uses_crcs)
    return root


def _locate_in_zip(records: Records, storages: Storages, uses_crcs: bool) -> None:
    numbers = records.numbers([storages.record_name(key) for key in storages.by_key])
    found = zip(records.byte_offsets(numbers).tolist(), records.sizes[numbers].tolist(), records.crcs[numbers].tolist())
    for (key, storage), (byte_offset, nbytes, crc) in zip(storages.by_key.items(), found):
        if nbytes != storage.nbytes:
            raise MalformedError(f"storage {key[:40]} has {nbytes} bytes, not {storage.nbytes}")
        storage.byte_offset = byte_offset
        if uses_crcs:
            storage.crc = crc


def _check_empty(records: Records, names: list[bytes], uses_crcs: bool) -> None:
    """Nothing is ever read from these records, but torch.load needs them."""
    if not names:
        return
    numbers = records.numbers(names)
    records.byte_offsets(numbers)
    if records.sizes[numbers].any() or (uses_crcs and records.crcs[numbers].any()):
        raise MalformedError("the record of an empty storage has a size or a CRC")


def _parse_stream(file: BinaryIO, file_bytes: int, storages: Storages) -> Any:
    """Five pickles (magic, version, system, object, storage keys), then each storage after its length."""

    def next_pickle() -> Any:
        return unpickle.load(file, storages.storage_for)

    starts_as_pickle = file.read(1) == pickle.PROTO
    file.seek(0)
    if not starts_as_pickle or next_pickle() != _STREAM_MAGIC:
        raise MalformedError("it is not a torch.save file")
    _version = next_pickle()
    system = next_pickle()
    is_little_endian = system.get("little_endian") if isinstance(system, dict) else None
    _check_byte_order(is_little_endian is True, is_little_endian is False)
    root = next_pickle()
    keys = next_pickle()
    are_names = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not are_names or set(keys) != set(storages.by_key):
        raise MalformedError("its list of storages does not match its tensors")
    _locate_in_stream(file, file_bytes, keys, storages)
    return root


def _locate_in_stream(file: BinaryIO, file_bytes: int, keys: list[str], storages: Storages) -> None:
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
