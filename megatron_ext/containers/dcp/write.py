"""Lays out a DCP folder, so that its chunks can be streamed into it in any order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from megatron_ext.containers import pickler, torch_write
from megatron_ext.containers.dcp.index_read import KeyPath
from megatron_ext.containers.dcp.read import INDEX
from megatron_ext.containers.records import Global, Record, Size, instance
from megatron_ext.core import output
from megatron_ext.core.dtypes import DType
from megatron_ext.core.geometry import Box, Shape
from megatron_ext.core.output import Output
from megatron_ext.core.placement import WHOLE, Block
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Tensor
from megatron_ext.core.views import Storage

_METADATA = "torch.distributed.checkpoint.metadata"
_ALIGNMENT_BYTES = 64  # of each item, and so of its data
_SMALLEST_CHUNK_BYTES = 4 << 20  # a rank reads all of each chunk that it needs, and every rank reads the whole index


class _Place(NamedTuple):
    file_name: str
    byte_offset: int
    nbytes: int


class _Chunk(NamedTuple):
    box: Box
    place: _Place


class _Entry(NamedTuple):
    """A tensor, as the index describes it."""

    dtype: DType
    shape: Shape
    chunks: list[_Chunk]


class _Stack(NamedTuple):
    """What one key holds. A single tensor has no new axes."""

    grid: Shape
    members: Mapping[Shape, Tensor]  # by position

    def entry(self, chunks_by_tensor: Mapping[Tensor, list[_Chunk]]) -> _Entry:
        chunks = []
        for position, member in self.members.items():
            next_position = tuple(index + 1 for index in position)
            for box, place in chunks_by_tensor[member]:
                chunks.append(_Chunk(Box(position + box.start, next_position + box.stop), place))
        return _Entry(member.dtype, self.grid + member.shape, chunks)


def row_chunks(tensor: Tensor, ranks: int) -> list[Box]:
    """The rows as FSDP shares them out among `ranks`. Where a rank's share is small, a chunk has those of several."""
    whole = Box.whole(tensor.shape)
    if not tensor.shape or not tensor.numel:
        return [whole]
    rows = tensor.shape[0]
    rows_of_rank = -(-rows // ranks)
    bytes_of_rank = rows_of_rank * prod(tensor.shape[1:]) * tensor.dtype.itemsize
    rows_of_chunk = rows_of_rank * -(-_SMALLEST_CHUNK_BYTES // bytes_of_rank)
    return [whole.along(0, start, min(rows, start + rows_of_chunk)) for start in range(0, rows, rows_of_chunk)]


@lru_cache(maxsize=1024)
def _chunk_item(dtype: DType, shape: Shape) -> Output:
    """The zip around any chunk of this kind."""
    return torch_write.archive(blank(shape, dtype))


def _head_of(item: Output) -> bytes:
    return b"".join(item.head)


@dataclass(frozen=True)
class _ItemTrailers:
    """All that lies between the data of a file's items. Each item has one storage."""

    items: list[Output]
    byte_offsets: list[int]

    @property
    def tail_offset(self) -> int:
        last = self.items[-1].trailers
        assert last
        return self.byte_offsets[-1] + last.tail_offset

    def after(self, index: int, crc: int) -> bytes:
        item = self.items[index]
        assert item.trailers
        descriptor = item.trailers.after(0, crc)
        if index + 1 == len(self.items):
            return descriptor
        gap = bytes(self.byte_offsets[index + 1] - self.byte_offsets[index] - item.nbytes)
        return descriptor + item.trailers.tail([crc]) + gap + _head_of(self.items[index + 1])

    def tail(self, crcs: Sequence[int]) -> bytes:
        last = self.items[-1].trailers
        assert last
        return last.tail(crcs[-1:])


class _DataFile:
    """A file that items are added to: first those whose bytes are known, and then those with data to stream."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.nbytes = 0
        self._head: list[bytes] = []
        self._extents: list[tuple[int, Storage]] = []
        self._trailers = _ItemTrailers([], [])

    def add(self, item: Output, storage: Storage | None = None) -> _Place:
        gap_bytes = -self.nbytes % _ALIGNMENT_BYTES
        byte_offset = self.nbytes + gap_bytes
        self.nbytes = byte_offset + item.nbytes
        if not self._extents:
            self._head += [bytes(gap_bytes), _head_of(item)]
        if storage is None:
            assert not self._extents
        else:
            ((data_start, _),) = item.extents
            self._extents.append((byte_offset + data_start, storage))
            self._trailers.items.append(item)
            self._trailers.byte_offsets.append(byte_offset)
        return _Place(self.name, byte_offset, item.nbytes)

    def output(self) -> Output:
        return Output(self.nbytes, [b"".join(self._head)], self._extents, self._trailers if self._extents else None)


class FolderWriter:
    """Collects the entries of one folder. Tensors follow each other through the files, in the order given."""

    def __init__(self, plan: Plan, prefix: str, ranks: int) -> None:
        """`prefix` is the folder's path inside the target and a slash, or empty. There is a file for each rank."""
        self._plan = plan
        self._prefix = prefix
        self._files = [_DataFile(f"__{rank}_0.distcp") for rank in range(ranks)]
        self._own_files = 0
        self._paths: dict[str, KeyPath] = {}
        self._stacks: dict[str, _Stack] = {}
        self._boxes: dict[Tensor, Sequence[Box]] = {}
        self._new_axes: dict[Tensor, int] = {}  # how many its stack has
        self._blobs: dict[str, _Place] = {}
        self._written_values: dict[int, tuple[Any, _Place]] = {}  # by id, with the value so that the id stays its own

    def has(self, path: KeyPath) -> bool:
        """Whether an entry has the key of this path already."""
        return ".".join(map(str, path)) in self._paths

    def _key(self, path: KeyPath) -> str:
        key = ".".join(map(str, path))
        self._paths[key] = path
        return key

    def add_tensor(self, path: KeyPath, tensor: Tensor, boxes: Sequence[Box] | None = None) -> None:
        """The same tensor under two keys is written once. `boxes` are its chunks, by default runs of rows."""
        self._stacks[self._key(path)] = _Stack((), {(): tensor})
        if tensor not in self._boxes:
            self._boxes[tensor] = boxes or row_chunks(tensor, len(self._files))

    def add_stack(self, key: str, grid: Shape, members: Mapping[Shape, Tensor], ranks: int) -> None:
        """Tensors of one shape, by their positions along new first axes. Each one's rows are cut for `ranks`."""
        self._stacks[self._key((key,))] = _Stack(grid, members)
        boxes = row_chunks(next(iter(members.values())), ranks)
        self._boxes.update(dict.fromkeys(members.values(), boxes))
        self._new_axes.update(dict.fromkeys(members.values(), len(grid)))

    def add_blob(self, path: KeyPath, value: Any) -> None:
        """A value that torch is to unpickle whole. The same object under several keys is written once."""
        if id(value) not in self._written_values:
            self._written_values[id(value)] = (value, self._add_whole(torch_write.archive(value)))
        _, self._blobs[self._key(path)] = self._written_values[id(value)]

    def _add_whole(self, item: Output) -> _Place:
        """An item with tensors inside gets a file of its own, since its end depends on the CRCs of them all."""
        if not item.extents:
            return self._files[-1].add(Output(item.nbytes, [torch_write.content_of(item)]))
        self._own_files += 1
        name = f"__0_{self._own_files}.distcp"
        self._plan.add(self._prefix + name, item)
        return _Place(name, 0, item.nbytes)

    def _place_chunks(self) -> dict[Tensor, list[_Chunk]]:
        """Gives each file about the same bytes."""
        chunks: dict[Tensor, list[_Chunk]] = {}
        for tensor, boxes in self._boxes.items():
            if not tensor.numel:
                chunks[tensor] = [_Chunk(boxes[0], self._add_whole(_chunk_item(tensor.dtype, tensor.shape)))]

        total_bytes = sum(tensor.numel * tensor.dtype.itemsize for tensor in self._boxes)
        placed_bytes = 0
        for tensor, boxes in self._boxes.items():
            if not tensor.numel:
                continue
            value = {WHOLE: tensor}
            chunks[tensor] = []
            for box in boxes:
                view = blank(box.shape, tensor.dtype)
                self._plan.place(value, [Block(WHOLE, box, (0,) * len(box.start))], box.shape, Chain([view]))
                placed_bytes += view.storage.nbytes
                file = self._files[(placed_bytes - 1) * len(self._files) // total_bytes]
                item = _chunk_item(tensor.dtype, (1,) * self._new_axes.get(tensor, 0) + box.shape)
                chunks[tensor].append(_Chunk(box, file.add(item, view.storage)))
        return chunks

    def finish(self) -> None:
        """Adds the data files to the plan, and the index as their marker."""
        chunks = self._place_chunks()
        for file in self._files:
            if file.nbytes:
                self._plan.add(self._prefix + file.name, file.output())
        entries = {key: stack.entry(chunks) for key, stack in self._stacks.items()}
        self._plan.add(self._prefix + INDEX, output.literal(_index(entries, self._blobs, self._paths)))
        self._plan.markers.append(self._prefix + INDEX)


def _tensor_metadata(entry: _Entry) -> Record:
    layout = Record(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    memory_format = Record(Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Global("torch", entry.dtype.name), layout, False, memory_format, False)
    chunks = []
    for box, _ in entry.chunks:
        chunks.append(
            instance(_METADATA, "ChunkStorageMetadata", {"offsets": Size(box.start), "sizes": Size(box.shape)})
        )
    fields = {
        "properties": Record(Global(_METADATA, "TensorProperties"), state=properties, new=True),
        "size": Size(entry.shape),
        "chunks": chunks,
    }
    return instance(_METADATA, "TensorStorageMetadata", fields)


def _storage_info(place: _Place) -> Record:
    fields = {"relative_path": place.file_name, "offset": place.byte_offset, "length": place.nbytes}
    return instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", fields)


def _index(tensors: Mapping[str, _Entry], blobs: Mapping[str, _Place], paths: dict[str, KeyPath]) -> bytes:
    """The pickle of torch's Metadata. Its objects are made one at a time."""

    def entries() -> Iterator[tuple[str, Record]]:
        for key, entry in tensors.items():
            yield key, _tensor_metadata(entry)
        for key in blobs:
            yield key, Record(Global(_METADATA, "BytesStorageMetadata"), new=True)

    def places() -> Iterator[tuple[Record, Record]]:
        for key, entry in tensors.items():
            for number, (box, place) in enumerate(entry.chunks):
                fields = {"fqn": key, "index": number, "offset": Size(box.start)}
                yield instance(_METADATA, "MetadataIndex", fields), _storage_info(place)
        for key, place in blobs.items():
            yield instance(_METADATA, "MetadataIndex", {"fqn": key, "index": None}), _storage_info(place)

    fields = {
        "state_dict_metadata": pickler.LazyDict(entries()),
        "planner_data": paths,
        "storage_data": pickler.LazyDict(places()),
        "storage_meta": None,
        "version": "1.0.0",
    }
    return pickler.dump_tree(instance(_METADATA, "Metadata", fields))
