"""Reads the index of a safetensors file, and lays one out for streaming.

The file is the length of its header, the header in JSON, and then the tensors' bytes with no gaps.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ext.containers.torch_objects import checked_shape, is_too_large
from megatron_ext.core import limits
from megatron_ext.core.dtypes import SAFETENSORS_NAME
from megatron_ext.core.errors import CheckpointError, MalformedError, over_limit
from megatron_ext.core.output import Output
from megatron_ext.core.views import Storage, View
from megatron_ext.storage.files import opened, parse_json

_DTYPE_OF_NAME = {name: dtype for dtype, name in SAFETENSORS_NAME.items()}
_UNDER_A_BYTE = ("F4", "F6_E2M3", "F6_E3M2")
_LENGTH_BYTES = 8
_ALIGNMENT_BYTES = 8
_MOST_LOADED_HEADER_BYTES = 100_000_000  # by the safetensors library
_METADATA = "__metadata__"  # the header's one key that is no tensor


def load(path: Path) -> dict[str, View]:
    """The tensors of a file, by name."""
    with opened(path) as (file, size):
        return parse(file, size, str(path))


def parse(file: BinaryIO, size: int, path: str) -> dict[str, View]:
    """As `load`, from an open file of `size` bytes. Raises MalformedError if it is broken."""
    header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + header_bytes
    if data_start > size:
        raise MalformedError("it is truncated, or not a safetensors file")
    if header_bytes > limits.HEADER_BYTES:
        raise over_limit("its header", f"{limits.HEADER_BYTES >> 20} MiB")
    header = parse_json(file.read(header_bytes))
    header.pop(_METADATA, None)
    if len(header) > limits.TENSORS_PER_FILE:
        raise over_limit("it", f"{limits.TENSORS_PER_FILE:,} tensors")
    views = {name: _view(name, entry, data_start, path) for name, entry in header.items()}
    _check_fill_file(views.values(), data_start, size)
    return views


def _view(name: str, entry: Any, data_start: int, path: str) -> View:
    """The tensor that an entry of the header describes."""
    dtype_name = entry.get("dtype") if isinstance(entry, dict) else None
    if dtype_name in _UNDER_A_BYTE:
        raise CheckpointError(
            f"{name[:200]} in {path} is {dtype_name}, and values of under 8 bits are not supported. "
            "Give the unquantised model, or move the file away."
        )
    if not isinstance(dtype_name, str) or dtype_name not in _DTYPE_OF_NAME:
        raise MalformedError(f"tensor {name[:200]} has an unknown dtype")
    shape = checked_shape(entry.get("shape"))
    byte_range = checked_shape(entry.get("data_offsets"))
    storage = Storage(_DTYPE_OF_NAME[dtype_name], prod(shape), path)
    if is_too_large(shape) or len(byte_range) != 2 or byte_range[1] - byte_range[0] != storage.nbytes:
        raise MalformedError(f"the shape of tensor {name[:200]} does not fit its bytes")
    storage.byte_offset = data_start + byte_range[0]
    return View.of(storage, shape)


def _check_fill_file(views: Iterable[View], data_start: int, file_bytes: int) -> None:
    position = data_start
    for byte_offset, nbytes in sorted((view.storage.byte_offset, view.storage.nbytes) for view in views):
        if byte_offset != position:
            raise MalformedError("its tensors overlap or leave gaps")
        position += nbytes
    if position != file_bytes:
        raise MalformedError(f"it is truncated or overlong: {file_bytes} bytes, not {position}")


def archive(views: Mapping[str, View]) -> Output:
    """The safetensors file of these tensors. Each view must be a whole storage of its own."""
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    extents_in_data = []
    data_bytes = 0
    widest_first = sorted(views, key=lambda name: -views[name].dtype.itemsize)  # which keeps all aligned
    for name in widest_first:
        view = views[name]
        if view.dtype not in SAFETENSORS_NAME or name == _METADATA:
            raise CheckpointError(f"safetensors cannot hold {name} ({view.dtype.name}). Use --format torch.")
        header[name] = {
            "dtype": SAFETENSORS_NAME[view.dtype],
            "shape": list(view.shape),
            "data_offsets": [data_bytes, data_bytes + view.storage.nbytes],
        }
        extents_in_data.append((data_bytes, view.storage))
        data_bytes += view.storage.nbytes
    head = _encoded(header)
    if len(head) > _MOST_LOADED_HEADER_BYTES or len(views) > limits.TENSORS_PER_FILE:
        raise CheckpointError(f"{len(views):,} tensors are over the limit of one file. Lower --max-shard-size.")
    extents = [(len(head) + byte_offset, storage) for byte_offset, storage in extents_in_data]
    return Output(len(head) + data_bytes, [head], extents)


def _encoded(header: dict[str, Any]) -> bytes:
    """All bytes before the data."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
