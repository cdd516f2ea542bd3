"""The consolidated model out of a running job, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.commands import arguments
from megatron_ext.containers import safetensors
from megatron_ext.core.dtypes import BY_NAME, DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.output import Output
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.views import View
from megatron_ext.engine.ranges import PAGE_BYTES
from megatron_ext.live.collectives import failing_together
from megatron_ext.live.model import Arguments, LiveModel, byte_view
from megatron_ext.options import PathLike
from megatron_ext.storage import access, changes, folders
from megatron_ext.storage.destination import Destination
from megatron_ext.storage.publish import partial_path, publish
from megatron_ext.storage.store import open_store
from megatron_ext.trainers import model_folder

_FILE_NAME = "model.safetensors"


class _Gathered(NamedTuple):
    """One whole tensor of the model."""

    names: list[str]  # its own, and those that are tied to it
    tensor: torch.Tensor | None  # on the CPU of rank 0. The other ranks have None


def _export_dtypes(model: LiveModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The dtype that each tensor is exported in. Only floats are narrowed."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise CheckpointError(f"dtype takes torch.float32, torch.bfloat16 or torch.float16, not {dtype}.")
    dtypes = {}
    for name, entry in model.entries.items():
        model.placement(name)  # refuses a tensor whose split is not known, before any is gathered
        if dtype != torch.float32 and entry.dtype.is_floating_point:
            dtypes[name] = dtype
        else:
            dtypes[name] = entry.whole_dtype
    return dtypes


def _names_of(model: LiveModel, name: str) -> list[str]:
    return [name, *(alias for alias, holder in model.aliases.items() if holder == name)]


def _gather_each(model: LiveModel, dtypes: Mapping[str, torch.dtype]) -> Iterator[_Gathered]:
    """Every step is a collective call."""
    for name, dtype in dtypes.items():
        whole = model.gather(name)
        if dtype == torch.float16 and (whole.to(dtype).isinf() & whole.isfinite()).any():
            raise CheckpointError(f"{name} has values too large for float16. Use bfloat16 or float32.")
        if dist.get_rank() == 0:
            yield _Gathered(_names_of(model, name), whole.to("cpu", dtype))
        else:
            yield _Gathered(_names_of(model, name), None)


def gather_state_dict(
    engine: Any, *, dtype: torch.dtype = torch.float32, args: Arguments = None, rules: PathLike | None = None
) -> dict[str, torch.Tensor] | None:
    """Gives rank 0 the whole state_dict on the CPU, and the other ranks None. Call it on every rank."""
    model = LiveModel(engine, args, rules)
    state_dict = {}
    for names, tensor in _gather_each(model, _export_dtypes(model, dtype)):
        if tensor is not None:
            state_dict.update(dict.fromkeys(names, tensor))
    if dist.get_rank() != 0:
        return None
    return state_dict


def _dtype_of(dtype: torch.dtype) -> DType:
    return BY_NAME[str(dtype).removeprefix("torch.")]


def _blank_views(model: LiveModel, dtypes: Mapping[str, torch.dtype]) -> dict[str, View]:
    """A place in the file for each name. safetensors cannot share bytes, so a tied name gets a copy."""
    holders = {}
    for holder in dtypes:
        holders.update(dict.fromkeys(_names_of(model, holder), holder))
    views = {}
    for name, holder in holders.items():
        whole_shape = model.placement(holder).shard_shape(0, 1)
        views[name] = blank(whole_shape, _dtype_of(dtypes[holder]))
    return views


def _replaced_files(target: Path, output: Output, overwrite: bool) -> list[Path]:
    """Those of an earlier export. Under transformers' file name, that may be a set of shards."""
    replaced = []
    if target.name == _FILE_NAME and folders.is_folder(target.parent):
        destination = Destination(target.parent, Plan({_FILE_NAME: output}, replaces=model_folder.exported_model))
        destination.check_other_files()
        replaced = [target.parent / name for name in destination.replaced()]
    elif folders.exists(target):
        replaced = [target]
    if folders.is_folder(target):
        raise CheckpointError(f"{target} is a folder. Choose another path.")
    if replaced and not overwrite:
        raise CheckpointError(f"{replaced[0]} exists. Choose another path, or pass overwrite=True.")
    return replaced


class _ModelFile:
    """The safetensors file, which grows page by page under a hidden name. Only rank 0 calls its methods."""

    def __init__(self, target: Path, views: Mapping[str, View]) -> None:
        self._target = target
        self._partial = partial_path(target)
        self._output = safetensors.archive(views)
        self._position = 0
        self._page = bytearray(b"".join(self._output.head))  # what is not written yet, from `_position` on
        self._replaced: list[Path] = []
        self._store = open_store()

    def begin(self, overwrite: bool, cleanup: ExitStack) -> None:
        """Makes the empty file. `cleanup` removes it, unless it has been published by then."""
        self._replaced = _replaced_files(self._target, self._output, overwrite)
        changes.make_folder(self._target.parent, parents=True, exist_ok=True)
        cleanup.callback(changes.remove_file, self._partial)
        cleanup.callback(self._store.close)
        changes.remove_file(self._partial)
        self._store.begin(str(self._partial), self._output.nbytes, access.mode_to_replace(self._replaced))

    def append(self, tensor: torch.Tensor) -> None:
        """Adds the next tensor in the file's order."""
        content = memoryview(b"")
        if tensor.numel():
            content = byte_view(tensor).numpy().data
        rest_bytes = (len(self._page) + len(content)) % PAGE_BYTES
        if len(content) <= rest_bytes:
            self._page += content
            return
        cut = len(content) - rest_bytes
        self._put([memoryview(self._page), content[:cut]])
        self._page = bytearray(content[cut:])

    def _put(self, buffers: list[memoryview]) -> None:
        nbytes = sum(map(len, buffers))
        self._store.put(str(self._partial), self._position, nbytes, buffers)
        self._position += nbytes

    def publish(self) -> None:
        self._put([memoryview(self._page)])
        self._store.close()
        self._store.finish(str(self._partial))
        publish(self._partial, self._target)
        for path in self._replaced:
            if path != self._target:
                changes.remove_file(path)


def save_model(
    engine: Any,
    path: PathLike,
    *,
    dtype: torch.dtype = torch.float32,
    overwrite: bool = False,
    args: Arguments = None,
    rules: PathLike | None = None,
) -> Path:
    """Writes a .safetensors file, or model.safetensors in a folder, and gives its path. Call it on every rank."""
    model = LiveModel(engine, args, rules)
    dtypes = _export_dtypes(model, dtype)
    dtypes = dict(sorted(dtypes.items(), key=lambda item: -_dtype_of(item[1]).itemsize))  # as safetensors orders them
    arguments.check({"overwrite": overwrite})
    target = arguments.local_path(path, "path")
    if target.suffix != ".safetensors":
        target = target / _FILE_NAME
    file = _ModelFile(target, _blank_views(model, dtypes))
    is_writer = dist.get_rank() == 0
    with ExitStack() as cleanup:
        with failing_together():
            if is_writer:
                file.begin(overwrite, cleanup)
        for names, tensor in _gather_each(model, dtypes):
            with failing_together():
                if tensor is not None:
                    for _ in names:
                        file.append(tensor)
        with failing_together():
            if is_writer:
                file.publish()
    return target
