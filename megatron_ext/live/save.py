"""A save that raises where DeepSpeed's would wait for ever, and that moves `latest` last."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_ext.commands import arguments
from megatron_ext.containers import torch_read
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.plan import check_name
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.folder import is_tag_folder, list_files
from megatron_ext.formats.deepspeed.run_state import EXCLUDED_FROZEN
from megatron_ext.live.collectives import failing_together, from_all_ranks
from megatron_ext.live.engine import find_engine
from megatron_ext.live.roll_call import check_all_ranks_called
from megatron_ext.options import PathLike
from megatron_ext.storage import changes, folders
from megatron_ext.storage.access import OPEN_FILE
from megatron_ext.storage.descriptors import sync
from megatron_ext.storage.publish import Move, Pointer, partial_path, publish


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
    engine = find_engine(engine)
    folder = Path(os.path.abspath(arguments.local_path(save_dir, "save_dir")))
    if tag is None:
        tag = f"global_step{engine.global_steps}"
    tag = str(tag)
    arguments.check({"overwrite": overwrite})
    check_all_ranks_called(folder, tag, timeout)

    is_leader = _is_leader(engine)
    with failing_together():
        check_name(tag)
        if type(engine.checkpoint_engine).__name__ != "TorchCheckpointEngine":
            raise CheckpointError("This save needs DeepSpeed's default checkpoint writer. Remove checkpoint.writer.")
        tag_folder = folder / tag
        partial = partial_path(tag_folder)
        if is_leader:
            _check_replaceable(tag_folder, overwrite)
            changes.discard_folder(partial)
            changes.make_folder(partial, parents=True)

    state = _client_state(engine, client_state, exclude_frozen_parameters)
    try:
        _save_on_all_ranks(engine, partial, state, exclude_frozen_parameters)
    except CheckpointError:
        if is_leader:
            changes.discard_folder(partial)
        raise

    with failing_together():
        if is_leader:
            _publish_tag(partial, tag_folder)
    return tag_folder


def _is_leader(engine: Any) -> bool:
    """Whether this rank makes and moves the folders. With a disk on each node, one rank of each does."""
    if engine.use_node_local_storage():
        return bool(engine.local_rank == 0)
    return dist.get_rank() == 0


def _check_replaceable(tag_folder: Path, overwrite: bool) -> None:
    if not folders.exists(tag_folder):
        return
    if not overwrite:
        raise CheckpointError(f"{tag_folder} exists. Choose another tag, or pass overwrite=True.")
    if not _is_earlier_save(tag_folder):
        raise CheckpointError(f"{tag_folder} is no ordinary checkpoint, and is not replaced. Choose another tag.")


def _is_earlier_save(path: Path) -> bool:
    """An empty folder counts, and a universal checkpoint does not."""
    if not folders.is_folder(path) or folders.exists(path / "zero"):
        return False
    return is_tag_folder(path) or not folders.names_in(path)


def _client_state(engine: Any, given: Mapping[str, Any] | None, excludes_frozen: bool) -> dict[str, Any]:
    """The caller's state, with the names of the frozen parameters that this save leaves out. A collective call."""
    state = dict(given or {})
    state.pop(EXCLUDED_FROZEN, None)  # it may have come back from the load of an earlier save
    if excludes_frozen and (frozen_names := _frozen_names(engine)):
        state[EXCLUDED_FROZEN] = frozen_names
    return state


def _frozen_names(engine: Any) -> list[str]:
    """Those of all pipeline stages. Below stage 2, DeepSpeed's files do not show that they were left out."""
    on_this_rank = []
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad and not is_expert(name):  # experts are saved in any case
            on_this_rank.append(name)
    on_all_ranks = []
    for names in from_all_ranks(on_this_rank):
        on_all_ranks += names
    return list(dict.fromkeys(on_all_ranks))


def _save_on_all_ranks(engine: Any, partial: Path, state: dict[str, Any], excludes_frozen: bool) -> None:
    save_latest = False
    with _deferring_failures(engine.checkpoint_engine) as failures:
        engine.save_checkpoint(str(partial.parent), partial.name, state, save_latest, excludes_frozen)
    with failing_together():
        if failures:
            raise failures[0]


@contextmanager
def _deferring_failures(writer: Any) -> Iterator[list[Exception]]:
    """Makes DeepSpeed's writer sync and reopen each file, and collect a failure where it would raise.

    A rank that fails to write must still go through the engine's barriers, where the others wait for it.
    """
    original_save = writer.save
    failures: list[Exception] = []

    def checked_save(state_dict: Any, path: str) -> None:
        if failures:
            return
        try:
            original_save(state_dict, path)
            sync(Path(path))
            torch_read.load(Path(path))
        except Exception as error:
            failures.append(CheckpointError(f"Cannot write {path}: {error}. 'latest' was not moved."))

    writer.save = checked_save
    try:
        yield failures
    finally:
        del writer.save


def _publish_tag(partial: Path, tag_folder: Path) -> None:
    """An earlier save under this tag leaves whole, by one rename. Its files that are not the engine's stay."""
    old = tag_folder.with_name(f".{tag_folder.name}.old")
    set_aside = []
    bring_back = []
    if folders.exists(tag_folder):
        changes.discard_folder(old)
        set_aside.append(Move(tag_folder, old))
        for other in list_files(tag_folder).others:
            if not folders.exists(partial / other.name):
                bring_back.append(Move(old / other.name, other))
    latest = tag_folder.with_name("latest")
    pointer = Pointer(latest, os.fsencode(tag_folder.name), OPEN_FILE, partial_path(latest))
    sync(partial)
    publish(partial, tag_folder, set_aside=set_aside, bring_back=bring_back, pointers=[pointer])
    changes.discard_folder(old)
