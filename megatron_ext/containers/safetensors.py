"""Reads the index of a safetensors file, and lays one out for streaming."""

from __future__ import annotations

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from megatron_ext.containers.torch_objects import checked_shape
from megatron_ext.core import limits
from megatron_ext.core.dtypes import SAFETENSORS_NAME
from megatron_ext.core.errors import CheckpointError, MalformedError
from megatron_ext.core.output import Output
from megatron_ext.core.views import Storage, View
from megatron_ext.storage.files import opened, parse_json

_DTYPE_OF_NAME = {name: dtype for dtype, name in SAFETENSORS_NAME.items()}


def load(path: Path) -> dict[str, View]:
    with opened(path) as (file, size):
        return parse(file, size, str(path))


def parse(file: BinaryIO, size: int, path: str) -> dict[str, View]:
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size:
        raise MalformedError("it is truncated, or not a safetensors file")
    if length > limits.HEADER_BYTES:
        raise MalformedError(f"its header is over the limit of {limits.HEADER_BYTES >> 20} MiB")
    header = parse_json(file.read(length))
    header.pop("__metadata__", None)
    if len(header) > limits.TENSORS_PER_FILE:
        raise MalformedError(f"it is over the limit of {limits.TENSORS_PER_FILE} tensors")
    views = {name: _view(name, entry, 8 + length, path) for name, entry in header.items()}
    position = 8 + length
    for start, nbytes in sorted((view.storage.byte_offset, view.storage.nbytes) for view in views.values()):
        if start != position:
            raise MalformedError("its tensors overlap or leave gaps")
        position += nbytes
    if position != size:
        raise MalformedError(f"it is truncated or overlong: {size} bytes, not {position}")
    return views


def _view(name: str, entry: Any, data_start: int, path: str) -> View:
    kind = entry.get("dtype") if isinstance(entry, dict) else None
    if not isinstance(kind, str) or kind not in _DTYPE_OF_NAME:
        raise MalformedError(f"tensor {name[:200]} has an unknown dtype")
    shape, offsets = checked_shape(entry.get("shape")), checked_shape(entry.get("data_offsets"))
    storage = Storage(_DTYPE_OF_NAME[kind], prod(shape), path)
    too_large = prod(max(size, 1) for size in shape) > limits.ELEMENTS
    if too_large or len(offsets) != 2 or offsets[1] - offsets[0] != storage.nbytes:
        raise MalformedError(f"the shape of tensor {name[:200]} does not fit its bytes")
    storage.byte_offset = data_start + offsets[0]
    return View.of(storage, shape)


def archive(views: Mapping[str, View]) -> Output:
    """Each view must be a whole storage of its own. Wide types come first, which keeps all aligned."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    extents, position = [], 0
    for name, view in sorted(views.items(), key=lambda item: -item[1].dtype.itemsize):
        if view.dtype not in SAFETENSORS_NAME or name == "__metadata__":
            raise CheckpointError(f"safetensors cannot hold {name} ({view.dtype.name}). Use --format torch.")
        offsets = [position, position + view.storage.nbytes]
        header[name] = {
            "dtype": SAFETENSORS_NAME[view.dtype],
            "shape": list(view.shape),
            "data_offsets": offsets,
        }
        extents.append((position, view.storage))
        position = offsets[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    placed = [(len(head) + offset, storage) for offset, storage in extents]
    return Output(len(head) + position, placed, lambda crcs: [(0, head)])
