"""Saves a just-loaded old checkpoint again, with what DeepSpeed's own universal converter needs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.commands import arguments, reading
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed import folder, neutral, run_state, side_files
from megatron_ext.formats.deepspeed.target.run_state_writer import described
from megatron_ext.live.collectives import failing_together, on_rank
from megatron_ext.live.engine import find_engine
from megatron_ext.live.save import save_checkpoint
from megatron_ext.options import PathLike
from megatron_ext.storage import access, folders
from megatron_ext.storage.changes import write_text
from megatron_ext.storage.files import opened

_NEWER_DYNAMIC_SCALER_ATTRIBUTES = {"raise_error_at_min_scale": True, "dtype": torch.float16}


class _Source(NamedTuple):
    """What rank 0 finds out about the old checkpoint."""

    tag_folder: Path
    split_rules: dict[str, Any]  # its universal_checkpoint_info, as it should be
    has_iteration_file: bool  # Megatron's, in the save directory


class _RankState(NamedTuple):
    """What is carried over from this rank's model file."""

    client_state: dict[str, Any]
    is_nested: bool  # whether the weights were saved in Megatron's nested state_dict


def resave_in_new_format(
    model: Any,
    load_dir: PathLike,
    save_dir: PathLike,
    *,
    tag: str | None = None,
    rules: PathLike | None = None,
    exit_after: bool = False,
) -> Path:
    """Saves the loaded checkpoint again so that DeepSpeed's converter can read it, and gives the new tag folder.

    Call it on every rank, after the load from `load_dir` and before the first step. The engine adds slice mappings,
    and we add universal metadata. The trainer's own state is carried over from the source, and no optimizer step is
    taken.
    """
    engine = find_engine(model)
    target = arguments.local_path(save_dir, "save_dir")
    source = on_rank(0, lambda: _checked_source(engine, load_dir, target, tag, rules))
    rank_state = _load_rank_state(engine, source.tag_folder)
    _complete_loss_scaler(engine)

    mode = on_rank(0, lambda: _widest_mode(source.tag_folder, target))
    client_state = {**rank_state.client_state, run_state.UNIVERSAL_INFO: source.split_rules}
    with _as_megatron_saves(engine.module, rank_state.is_nested), access.creating_at_most(mode):
        new_tag_folder = save_checkpoint(engine, target, source.tag_folder.name, client_state)
    if source.has_iteration_file:
        iteration = client_state.get("iteration", engine.global_steps)
        on_rank(0, lambda: write_text(target / side_files.ITERATION_FILE, str(iteration)))
    if exit_after:
        sys.exit(0)
    return new_tag_folder


def _checked_source(
    engine: Any, load_dir: PathLike, save_dir: Path, tag: str | None, rules: PathLike | None
) -> _Source:
    source = neutral.as_deepspeed(reading.read(load_dir, {"tag": tag, "rules": rules}))
    tag_folder = source.location.folder
    if _would_change_source(save_dir, Path(load_dir), tag_folder):
        raise CheckpointError(f"{save_dir} is the source, which is never changed. Give another save_dir.")
    if source.format != "native" or not source.native.ranks:
        raise CheckpointError(f"{tag_folder} is no ordinary checkpoint. Use 'megatron-ckpt reshape --for-deepspeed'.")
    saved_step = source.native.run.get("global_steps")
    if saved_step != engine.global_steps:
        raise CheckpointError(
            f"The engine is at step {engine.global_steps}, and {tag_folder} at {saved_step}. "
            "Call this after the load and before the first step, and without --finetune."
        )
    save_directory = source.location.save
    has_iteration_file = save_directory is not None and folders.exists(save_directory / side_files.ITERATION_FILE)
    return _Source(tag_folder, described(source), has_iteration_file)


def _would_change_source(save_dir: Path, load_dir: Path, tag_folder: Path) -> bool:
    real_save_dir = folders.real_path(save_dir)
    real_tag_folder = folders.real_path(tag_folder)
    if real_save_dir in (folders.real_path(load_dir), real_tag_folder.parent):
        return True
    return real_save_dir.is_relative_to(real_tag_folder)


def _load_rank_state(engine: Any, tag_folder: Path) -> _RankState:
    with failing_together():
        mp_rank = 0 if engine.mpu is None else engine.mpu.get_model_parallel_rank()
        dp_rank = None
        if engine.zero_optimization_stage() == 3:  # only there has each DP rank a model file
            dp_rank = dist.get_rank(engine.optimizer.dp_process_group)
        path = tag_folder / folder.model_file(mp_rank, dp_rank)
        with opened(path) as (file, _):
            model_file = torch.load(file, map_location="cpu", weights_only=False)
    engine_keys = (*run_state.ENGINE_KEYS, "num_experts")
    client_state = {key: value for key, value in model_file.items() if key not in engine_keys}
    can_nest = hasattr(engine.module, "state_dict_for_save_checkpoint")
    is_nested = can_nest and "language_model" in (model_file["module"] or ())
    return _RankState(client_state, is_nested)


def _complete_loss_scaler(engine: Any) -> None:
    """The scaler is as it was unpickled, so one from an old release lacks attributes that have been added since."""
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    if scaler is None:
        return
    is_dynamic = type(scaler).__name__ == "DynamicLossScaler"
    vars(scaler).setdefault("dynamic", is_dynamic)
    if is_dynamic:
        for attribute, value in _NEWER_DYNAMIC_SCALER_ATTRIBUTES.items():
            vars(scaler).setdefault(attribute, value)


def _widest_mode(tag_folder: Path, save_dir: Path) -> int:
    """The mode for the new save's files and folders, which may be no more readable than the source."""
    real_save_dir = folders.real_path(save_dir)
    source_access = access.Access(folder.list_files(tag_folder).paths, real_save_dir)
    return source_access.modes_in(access.nearest_existing(real_save_dir)).folder


@contextmanager
def _as_megatron_saves(module: Any, is_nested: bool) -> Iterator[None]:
    """Without a pipeline, the fork saves its own nested state_dict, and loads no other."""
    if not is_nested:
        yield
        return
    module.state_dict = lambda destination=None, **keywords: module.state_dict_for_save_checkpoint(**keywords)
    try:
        yield
    finally:
        del module.state_dict
