"""A save that raises where DeepSpeed's would wait for ever, and that moves `latest` last."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from megatron_ext.commands import arguments
from megatron_ext.containers import torch_read
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.plan import check_name
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.folder import is_tag_folder, list_files
from megatron_ext.formats.deepspeed.run_state import EXCLUDED_FROZEN
from megatron_ext.live.collectives import agreed, from_all
from megatron_ext.live.engine import find_engine
from megatron_ext.options import PathLike
from megatron_ext.storage.files import sync


def _roll_call(value: str, timeout: float) -> list[str | None]:
    """Each rank's value, or None for those that did not come in time.

    It uses the process group's key-value store, because a collective call cannot be left. The round is counted
    there too, so ranks that missed one still meet in the next. The first rank to decide does so for all.
    """
    store: Any = c10d.PrefixStore("megatron_ext/save", c10d._get_default_store())
    number = store.compare_set("round", "", "0").decode()
    keys, verdict = [f"{number}/{rank}" for rank in range(dist.get_world_size())], f"{number}/verdict"
    store.set(keys[dist.get_rank()], value)
    store.add(f"{number}/count", 1)
    deadline, pause = time.monotonic() + timeout, 0.002
    while store.add(f"{number}/count", 0) < len(keys) and time.monotonic() < deadline and not store.check([verdict]):
        time.sleep(pause)
        pause = min(0.25, 2 * pause)
    if not store.check([verdict]):
        store.compare_set(verdict, "", json.dumps([store.get(k).decode() if store.check([k]) else None for k in keys]))
    store.compare_set("round", number, str(int(number) + 1))
    return list(json.loads(store.get(verdict)))


def _meet(folder: Path, tag: str, timeout: float) -> None:
    try:
        called = _roll_call(json.dumps([tag, str(folder)]), timeout)
    except RuntimeError as error:
        raise CheckpointError(f"Another rank has exited ({error}). All ranks must call save_checkpoint.") from error
    if absent := [rank for rank, value in enumerate(called) if value is None]:
        raise CheckpointError(
            f"Rank{'s' * (len(absent) > 1)} {some(absent, 32)} did not call save_checkpoint within {timeout:g} s. "
            "All ranks must call it, since each saves its own part: take it out of any 'if rank == 0'."
        )
    for index, what in enumerate(("tags", "folders")):
        ranks: dict[str, list[int]] = {}
        for rank, value in enumerate(called):
            ranks.setdefault(json.loads(value or "")[index], []).append(rank)
        if len(ranks) > 1:
            found = some((f"'{value}' on rank {some(own)}" for value, own in ranks.items()), 4)
            raise CheckpointError(f"The ranks gave different {what}: {found}. All must give the same.")


@contextmanager
def _watched(writer: Any) -> Iterator[list[Exception]]:
    """A rank that fails to write still goes through the engine's barriers, where the others wait for it."""
    save = writer.save
    failures: list[Exception] = []

    def careful(state_dict: Any, path: str) -> None:
        try:
            if not failures:
                save(state_dict, path)
                sync(Path(path))
                torch_read.load(Path(path))
        except Exception as error:
            failures.append(CheckpointError(f"Cannot write {path}: {error}. 'latest' was not moved."))

    writer.save = careful
    try:
        yield failures
    finally:
        del writer.save


def _frozen_names(engine: Any) -> list[str]:
    """Those of all pipeline stages. Below stage 2, DeepSpeed's files do not show that they were left out."""
    frozen = [name for name, parameter in engine.module.named_parameters() if not parameter.requires_grad]
    own = [name for name in frozen if not is_expert(name)]  # experts are saved in any case
    return list(dict.fromkeys(name for names in from_all(own) for name in names))


def _is_earlier_save(path: Path) -> bool:
    if not path.is_dir() or (path / "zero").exists():
        return False
    return is_tag_folder(path) or not any(path.iterdir())


def _publish(folder: Path, partial: Path, tag: str) -> None:
    old, latest = folder / f".{tag}.old", folder / ".latest.partial"
    sync(partial)
    replaces = (folder / tag).exists()
    if replaces:
        shutil.rmtree(old, ignore_errors=True)
        os.rename(folder / tag, old)
    os.rename(partial, folder / tag)
    if replaces:
        for other in list_files(old).others:  # not the engine's, so they stay
            if not (folder / tag / other.name).exists():
                os.rename(other, folder / tag / other.name)
    latest.write_text(tag)
    sync(latest)
    sync(folder)
    os.replace(latest, folder / "latest")
    sync(folder)
    shutil.rmtree(old, ignore_errors=True)


def save_checkpoint(
    engine: Any,
    save_dir: PathLike,
    tag: str | None = None,
    client_state: Mapping[str, Any] | None = None,
    *,
    timeout: float = 300,
    overwrite: bool = False,
    exclude_frozen_parameters: bool = False,
) -> Path:
    """engine.save_checkpoint, but it raises if any rank has not called within `timeout` seconds, or fails.

    The tag folder appears, and `latest` moves, only once every rank's files are whole. Gives the tag folder.
    """
    engine, folder = find_engine(engine), Path(os.path.abspath(arguments.local_path(save_dir, "save_dir")))
    tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
    arguments.check({"overwrite": overwrite})
    _meet(folder, tag, timeout)
    partial = folder / f".{tag}.partial"
    leads = (engine.local_rank if engine.use_node_local_storage() else dist.get_rank()) == 0
    with agreed():
        check_name(tag)
        if type(engine.checkpoint_engine).__name__ != "TorchCheckpointEngine":
            raise CheckpointError("This save needs DeepSpeed's default checkpoint writer. Remove checkpoint.writer.")
        if leads and (folder / tag).exists() and not overwrite:
            raise CheckpointError(f"{folder / tag} exists. Choose another tag, or pass overwrite=True.")
        if leads and (folder / tag).exists() and not _is_earlier_save(folder / tag):
            raise CheckpointError(f"{folder / tag} is no ordinary checkpoint, and is not replaced. Choose another tag.")
        if leads:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    state = {key: value for key, value in (client_state or {}).items() if key != EXCLUDED_FROZEN}
    if exclude_frozen_parameters and (frozen := _frozen_names(engine)):
        state[EXCLUDED_FROZEN] = frozen
    try:
        with _watched(engine.checkpoint_engine) as failures:
            engine.save_checkpoint(str(folder), partial.name, state, False, exclude_frozen_parameters)
        with agreed():
            if failures:
                raise failures[0]
    except CheckpointError:
        if leads:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    with agreed():
        if leads:
            _publish(folder, partial, tag)
    return folder / tag
