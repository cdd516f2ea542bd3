"""The storages that the pickle of a torch.save file refers to."""

from __future__ import annotations

from typing import Any

from megatron_ext.containers.records import Global
from megatron_ext.containers.torch_objects import is_count
from megatron_ext.core import limits
from megatron_ext.core.dtypes import STORAGE_CLASS, UINT8
from megatron_ext.core.errors import MalformedError, UnsupportedError, over_limit
from megatron_ext.core.views import Storage

_DTYPE_OF_CLASS = {name: dtype for dtype, name in STORAGE_CLASS.items()}


class Storages:
    """One file's storages, by their keys. Where each lies is filled in afterwards."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.by_key: dict[str, Storage] = {}
        self.empty_records: list[bytes] = []  # of storages without elements, for which another file's stand in

    @staticmethod
    def record_name(key: str) -> bytes:
        """The name of the zip's record that holds a storage."""
        return f"data/{key}".encode("utf-8", "surrogatepass")

    def clear(self) -> None:
        """Forgets them all."""
        self.by_key.clear()
        self.empty_records.clear()

    def storage_for(self, identifier: Any) -> Storage:
        """The storage for torch's id of one: ("storage", class, key, device, size)."""
        if not isinstance(identifier, tuple) or len(identifier) < 5 or identifier[0] != "storage":
            raise MalformedError("the pickle refers to something that is not a storage")
        _, kind, key, _device, numel = identifier[:5]
        if not isinstance(kind, Global) or not isinstance(key, str) or not is_count(numel) or any(identifier[5:]):
            raise MalformedError("a storage has a bad description")
        is_untyped = kind.name == "UntypedStorage"
        dtype = UINT8 if is_untyped else _DTYPE_OF_CLASS.get(kind.name)
        if dtype is None:
            raise UnsupportedError(f"storages of type {kind} are not supported", "Save the tensors in another type.")
        return self._entered(key, Storage(dtype, numel, self.path, untyped=is_untyped))

    def like(self, key: str, other: Storage) -> Storage:
        """This file's storage, which its pickle describes just as another file's does `other`."""
        return self._entered(key, Storage(other.dtype, other.numel, self.path, untyped=other.untyped))

    def _entered(self, key: str, described: Storage) -> Storage:
        storage = self.by_key.setdefault(key, described)
        if storage.numel != described.numel or (storage.numel > 0 and storage.dtype != described.dtype):
            raise MalformedError(f"storage {key[:40]} is described in two ways")
        if len(self.by_key) > limits.TENSORS_PER_FILE:
            raise over_limit("it", f"{limits.TENSORS_PER_FILE:,} tensors")
        return storage
