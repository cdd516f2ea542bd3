"""A DCP folder's tensors and blobs. An item's zip header is read along with its data, and not before."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.containers import torch_read
from megatron_ext.containers.dcp import index_read, tiling
from megatron_ext.containers.dcp.index_read import KeyPath, Place, TensorEntry
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core import limits
from megatron_ext.core.dtypes import UINT8, Array, DType
from megatron_ext.core.errors import CheckpointError, DamagedError, MalformedError, some
from megatron_ext.core.geometry import Box, Shape
from megatron_ext.core.reading import Reader
from megatron_ext.core.tensors import Stored, Tensor
from megatron_ext.core.views import Storage, View
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE, opened, read_small

INDEX = ".metadata"
DATA_SUFFIX = ".distcp"
ANY_FILE = r"\.metadata|__\d+_\d+\.distcp"

_RANK_IN_NAME = re.compile(r"__(\d{1,6})_\d+\.distcp")
_DESCRIPTOR = struct.Struct("<4sI")  # what follows a zip record's data: a signature, and its CRC
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_OTHER_SAVE = f"or {INDEX} is from another save"


def is_folder(path: Path) -> bool:
    """Whether torch has saved into this folder, or has begun to."""
    if not folders.is_listable(path):
        return False
    return any(entry.name == INDEX or entry.suffix == DATA_SUFFIX for entry in folders.entries(path) if _is_file(entry))


def _is_file(path: Path) -> bool:
    return path.name != INDEX or folders.is_file(path)  # Eclipse makes folders of that name


def files_in(path: Path) -> list[Path]:
    """The data files that are there, and the index, whether they fit each other or not."""
    return [entry for entry in folders.entries(path) if entry.name == INDEX or entry.suffix == DATA_SUFFIX]


def _read_index(path: Path) -> index_read.Index:
    if not folders.exists(path / INDEX):
        if folders.matching(path, f"__*{INDEX}"):
            raise CheckpointError(
                f"{path} has an index for each rank, as use_collectives=False writes. Save it again without that."
            )
        raise DamagedError(
            f"{path} has no {INDEX}, which torch writes last. Either the save did not finish, or a copy has left out "
            f"hidden files, as 'cp *' does. {RESTORE}"
        )
    with opened(path / INDEX):
        index = index_read.parse(read_small(path / INDEX, limits.PICKLE_BYTES))
        proved = set()
        for key, entry in index.tensors.items():
            its_tiling = (entry.shape, len(entry.starts), entry.starts.tobytes(), entry.sizes.tobytes())
            if its_tiling not in proved:
                tiling.check(key, entry)
                proved.add(its_tiling)
    if any(name.endswith(".safetensors") for name in index.file_names):
        raise CheckpointError(f"{path} keeps its chunks in safetensors. Save it with torch's default serialization.")
    return index


class _Header(NamedTuple):
    """What all items of one dtype, shape and length have in common, if their bytes before the data are the same."""

    content: bytes
    view: View  # of the item in which it was found


class Folder:
    """An opened DCP folder, whose data files are all there and of the right sizes."""

    def __init__(self, path: Path, check_crc: bool = True) -> None:
        self.path = path
        self.index = _read_index(path)
        self._check_crc = check_crc
        self._data_files = [path / name for name in self.index.file_names]
        self._data_paths = list(map(str, self._data_files))
        self._headers: dict[tuple[DType, Shape, int], _Header] = {}
        self._check_data_files()

    def _check_data_files(self) -> None:
        missing = [path.name for path in self._data_files if not folders.exists(path)]
        if missing:
            raise DamagedError(f"{some(missing, 12)} is missing from {self.path}, {_OTHER_SAVE}. {RESTORE}")
        file_numbers, byte_offsets, lengths = self.index.places.T
        expected_sizes = np.zeros(len(self._data_files), np.int64)
        np.maximum.at(expected_sizes, file_numbers, byte_offsets + lengths)
        for path, expected_bytes in zip(self._data_files, expected_sizes.tolist()):
            with opened(path) as (_, nbytes):
                sizes = f"{path} has {nbytes:,} bytes, and {INDEX} lists {expected_bytes:,}"
            if nbytes < expected_bytes:
                raise DamagedError(f"{sizes}: the file was truncated, {_OTHER_SAVE}. {RESTORE}")
            if nbytes > expected_bytes:
                raise DamagedError(f"{sizes}: the file {_OTHER_SAVE}. {RESTORE}")

    @property
    def files(self) -> list[Path]:
        """The data files, and then the index."""
        return [*self._data_files, self.path / INDEX]

    @property
    def ranks(self) -> int:
        """How many ranks saved it, as far as the files' names tell."""
        matches = map(_RANK_IN_NAME.fullmatch, self.index.file_names)
        return 1 + max((int(match[1]) for match in matches if match), default=0)

    def keys(self) -> list[str]:
        """Those of the tensors, and then those of the blobs. They are not in the order in which they were saved."""
        return [*self.index.tensors, *self.index.blobs]

    def path_of(self, key: str) -> KeyPath:
        """Where an entry lay in the nested dict that was saved."""
        return self.index.paths.get(key, (key,))

    def tensor(self, key: str) -> Chunked:
        """A whole tensor."""
        return Chunked(self, key, self.index.tensors[key])

    def blob(self, key: str) -> Any:
        """A value that was no tensor, unpickled as data."""
        return self._item(key, self.index.blobs[key]).root

    def _item(self, key: str, place: Place) -> torch_read.Index:
        with opened(self._data_files[place.file_number]) as (file, _):
            try:
                path = self._data_paths[place.file_number]
                return torch_read.parse_part(file, place.byte_offset, place.nbytes, path, self._check_crc)
            except MalformedError as error:
                raise MalformedError(f"the item of {key} cannot be read ({error}), {_OTHER_SAVE}") from error

    def parsed_chunk(self, key: str, number: int) -> View:
        """One chunk of a tensor, from all of its item's zip."""
        entry = self.index.tensors[key]
        place = Place(*entry.places[number].tolist())
        shape = tuple(entry.sizes[number].tolist())
        view = as_view(self._item(key, place).root)
        if view is None or (view.dtype, view.shape) != (entry.dtype, shape):
            raise DamagedError(
                f"{self._data_files[place.file_number]} has something else where {INDEX} lists a {entry.dtype.name} "
                f"chunk of {key} of shape {list(shape)}: the file {_OTHER_SAVE}. {RESTORE}"
            )
        return view

    def chunk(self, key: str, number: int, reader: Reader) -> View:
        """One chunk of a tensor. If its header is that of an earlier item, only its CRC is left to be looked up."""
        entry = self.index.tensors[key]
        place = Place(*entry.places[number].tolist())
        item = View.of(Storage(UINT8, place.nbytes, self._data_paths[place.file_number], place.byte_offset), ())
        kind = (entry.dtype, tuple(entry.sizes[number].tolist()), place.nbytes)

        if header := self._headers.get(kind):
            storage = header.view.storage
            data_start = len(header.content)
            runs = [(item, 0, data_start), (item, data_start + storage.nbytes, _DESCRIPTOR.size)]
            around_data = reader.peek(runs, UINT8).tobytes()
            signature, crc = _DESCRIPTOR.unpack(around_data[data_start:])
            if around_data.startswith(header.content) and signature == _DESCRIPTOR_SIGNATURE:
                byte_offset = place.byte_offset + data_start
                crc = None if storage.crc is None else crc
                own = Storage(storage.dtype, storage.numel, item.storage.path, byte_offset, crc, storage.untyped)
                return replace(header.view, storage=own)

        view = self.parsed_chunk(key, number)
        data_start = view.storage.byte_offset - place.byte_offset
        if data_start + view.storage.nbytes + _DESCRIPTOR.size <= place.nbytes:
            self._headers[kind] = _Header(reader.peek([(item, 0, data_start)], UINT8).tobytes(), view)
        return view

    def storages(self) -> Iterator[Storage]:
        """All tensor data, from every item's whole zip. Raises at the first item that is broken."""
        for key, entry in self.index.tensors.items():
            for number in range(len(entry.places)):
                yield self.parsed_chunk(key, number).storage
        for key, place in self.index.blobs.items():
            yield from self._item(key, place).storages


class Chunked(Tensor):
    """A tensor of a DCP folder."""

    __slots__ = ("_folder", "_key", "_starts", "_stops")

    def __init__(self, folder: Folder, key: str, entry: TensorEntry) -> None:
        super().__init__(entry.shape, entry.dtype)
        self._folder = folder
        self._key = key
        self._starts = entry.starts
        self._stops = entry.starts + entry.sizes

    @property
    def chunk_count(self) -> int:
        """Empty chunks count too."""
        return len(self._starts)

    def as_view(self) -> View:
        """The saved tensor, for one that has a single chunk."""
        return self._folder.parsed_chunk(self._key, 0)

    def seams(self, dim: int) -> set[int]:
        return set(self._starts[:, dim].tolist())

    def gather(self, box: Box, out: Array, reader: Reader) -> None:
        overlap = np.maximum(self._starts, box.start) < np.minimum(self._stops, box.stop)
        for number in np.flatnonzero(overlap.all(axis=1)).tolist():
            chunk = Box(tuple(self._starts[number].tolist()), tuple(self._stops[number].tolist()))
            piece = chunk.intersect(box)
            assert piece is not None
            stored = Stored(self._folder.chunk(self._key, number, reader))
            stored.gather(piece.moved(chunk.start, (0,) * len(self.shape)), out[piece.within(box)], reader)
