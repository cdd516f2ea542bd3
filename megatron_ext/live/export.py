"""The consolidated model out of a running job, one tensor at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist

from megatron_ext.commands import arguments
from megatron_ext.containers import safetensors
from megatron_ext.core.dtypes import BY_NAME
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.output import Output
from megatron_ext.core.plan import Plan, blank
from megatron_ext.live.collectives import agreed
from megatron_ext.live.model import Arguments, LiveModel, as_integers
from megatron_ext.options import PathLike
from megatron_ext.storage.destination import Destination
from megatron_ext.trainers import model_folder

_FILE_NAME = "model.safetensors"


def _dtypes(model: LiveModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise CheckpointError(f"dtype takes torch.float32, torch.bfloat16 or torch.float16, not {dtype}.")
    for name in model.entries:
        model.placement(name)
    narrows = dtype != torch.float32
    return {n: dtype if narrows and e.dtype.is_floating_point else e.whole_dtype for n, e in model.entries.items()}


def _on_rank_0(model: LiveModel, dtypes: dict[str, torch.dtype]) -> Iterator[tuple[list[str], torch.Tensor | None]]:
    """Each tensor's names, and on rank 0 its value."""
    for name, dtype in dtypes.items():
        whole = model.gather(name)
        if dtype == torch.float16 and (whole.to(dtype).isinf() & whole.isfinite()).any():
            raise CheckpointError(f"{name} has values too large for float16. Use bfloat16 or float32.")
        names = [name, *(alias for alias, own in model.aliases.items() if own == name)]
        yield names, whole.to("cpu", dtype) if dist.get_rank() == 0 else None


def gather_state_dict(
    engine: Any, *, dtype: torch.dtype = torch.float32, args: Arguments = None, rules: PathLike | None = None
) -> dict[str, torch.Tensor] | None:
    """Call it on every rank. Rank 0 gets the whole state_dict on the CPU, and the others None."""
    model = LiveModel(engine, args, rules)
    found = {n: t for names, t in _on_rank_0(model, _dtypes(model, dtype)) if t is not None for n in names}
    return found if dist.get_rank() == 0 else None


def _replaced_files(target: Path, output: Output, overwrite: bool) -> list[Path]:
    """Those of an earlier export. Under transformers' file name, that may be a set of shards."""
    replaced = [target] if target.exists() else []
    if target.name == _FILE_NAME and target.parent.is_dir():
        destination = Destination(target.parent, Plan({_FILE_NAME: output}, replaces=model_folder.exported_model))
        destination.check_other_files()
        replaced = [target.parent / name for name in destination.replaced()]
    if target.is_dir():
        raise CheckpointError(f"{target} is a folder. Choose another path.")
    if replaced and not overwrite:
        raise CheckpointError(f"{replaced[0]} exists. Choose another path, or pass overwrite=True.")
    return replaced


def _create(path: Path, replaced: list[Path]) -> BinaryIO:
    """A new file that is no more readable than those which it replaces."""
    mode = 0o666
    for earlier in filter(Path.exists, replaced):
        mode &= earlier.stat().st_mode | 0o600
    path.unlink(missing_ok=True)
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")


def save_model(
    engine: Any,
    path: PathLike,
    *,
    dtype: torch.dtype = torch.float32,
    overwrite: bool = False,
    args: Arguments = None,
    rules: PathLike | None = None,
) -> Path:
    """Call it on every rank. Writes a .safetensors file, or model.safetensors in a folder, and gives its path."""
    model = LiveModel(engine, args, rules)
    dtypes = _dtypes(model, dtype)
    arguments.check({"overwrite": overwrite})
    given = arguments.local_path(path, "path")
    target = given if given.suffix == ".safetensors" else given / _FILE_NAME
    partial, leads = target.with_name(f".{target.name}.partial"), dist.get_rank() == 0
    views = {
        name: blank(model.placement(own).shard_shape(0, 1), BY_NAME[str(dtypes[own]).removeprefix("torch.")])
        for name, own in {**{name: name for name in dtypes}, **model.aliases}.items()
    }
    output = safetensors.archive(views)
    offsets = {storage: byte_offset for byte_offset, storage in output.extents}
    with ExitStack() as stack:
        with agreed():
            if leads:
                replaced = _replaced_files(target, output, overwrite)
                target.parent.mkdir(parents=True, exist_ok=True)
                stack.callback(partial.unlink, missing_ok=True)
                file = stack.enter_context(_create(partial, replaced))
        for names, tensor in _on_rank_0(model, dtypes):
            with agreed():
                for name in names if tensor is not None and tensor.numel() else ():
                    assert tensor is not None
                    file.seek(offsets[views[name].storage])
                    file.write(as_integers(tensor).numpy().data)
        with agreed():
            if leads:
                file.seek(0)
                file.write(output.frame([])[0][1])
                file.flush()
                os.fsync(file.fileno())
                os.replace(partial, target)
                for stale in set(replaced) - {target}:
                    stale.unlink()
    return target
