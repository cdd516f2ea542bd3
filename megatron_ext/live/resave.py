"""Saves a just-loaded old checkpoint again, with what DeepSpeed's own universal converter needs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.commands import arguments, reading
from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed import folder, neutral, run_state, side_files
from megatron_ext.formats.deepspeed.target.run_state_writer import described
from megatron_ext.live.collectives import agreed, on_rank
from megatron_ext.live.engine import find_engine
from megatron_ext.live.save import save_checkpoint
from megatron_ext.options import PathLike
from megatron_ext.storage import access

_NEWER_SCALER_ATTRIBUTES = {"raise_error_at_min_scale": True, "dtype": torch.float16}


def _inspect(
    engine: Any, load_dir: PathLike, save_dir: Path, tag: str | None, rules: PathLike | None
) -> tuple[Path, dict[str, Any], bool]:
    source = neutral.as_deepspeed(reading.read(load_dir, {"tag": tag, "rules": rules}))
    home = source.location
    if save_dir.resolve() in (
        Path(load_dir).resolve(),
        home.folder.resolve().parent,
    ) or save_dir.resolve().is_relative_to(home.folder.resolve()):
        raise CheckpointError(f"{save_dir} is the source, which is never changed. Give another save_dir.")
    if source.format != "native" or not source.native.ranks:
        raise CheckpointError(f"{home.folder} is no ordinary checkpoint. Use 'megatron-ckpt reshape --for-deepspeed'.")
    if source.native.run.get("global_steps") != engine.global_steps:
        raise CheckpointError(
            f"The engine is at step {engine.global_steps}, and {home.folder} at "
            f"{source.native.run.get('global_steps')}. "
            "Call this after the load and before the first step, and without --finetune."
        )
    return home.folder, described(source), bool(home.save and (home.save / side_files.ITERATION).exists())


def _widest_mode(source: Path, save_dir: Path) -> int:
    """For the new save's files and folders, which may be no more readable than the source."""
    home = access.nearest_existing(save_dir.resolve())
    return access.Access(folder.list_files(source).paths, save_dir.resolve()).modes_in(home).folder


@contextmanager
def _as_megatron_saves(module: Any, nested: bool) -> Iterator[None]:
    """Without a pipeline, the fork saves its own nested state_dict, and loads no other."""
    if nested:
        module.state_dict = lambda destination=None, **keywords: module.state_dict_for_save_checkpoint(**keywords)
    try:
        yield
    finally:
        if nested:
            del module.state_dict


def resave_in_new_format(
    model: Any,
    load_dir: PathLike,
    save_dir: PathLike,
    *,
    tag: str | None = None,
    rules: PathLike | None = None,
    exit_after: bool = False,
) -> Path:
    """Call it on every rank, after the load from `load_dir` and before the first step. Gives the new tag folder.

    The engine adds slice mappings, and we add universal metadata. The trainer's own state is carried over from
    the source, and no optimizer step is taken.
    """
    engine, target = find_engine(model), arguments.local_path(save_dir, "save_dir")
    source, info, tracked = on_rank(0, lambda: _inspect(engine, load_dir, target, tag, rules))
    with agreed():
        mp_rank = 0 if engine.mpu is None else engine.mpu.get_model_parallel_rank()
        dp_rank = dist.get_rank(engine.optimizer.dp_process_group) if engine.zero_optimization_stage() == 3 else None
        saved = torch.load(source / folder.model_file(mp_rank, dp_rank), map_location="cpu", weights_only=False)
    client = {key: value for key, value in saved.items() if key not in (*run_state.ENGINE_KEYS, "num_experts")}
    nested = hasattr(engine.module, "state_dict_for_save_checkpoint") and "language_model" in (saved["module"] or ())
    del saved
    if (
        scaler := getattr(engine.optimizer, "loss_scaler", None)
    ) is not None:  # as it was unpickled, from an old release
        dynamic = type(scaler).__name__ == "DynamicLossScaler"
        for key, value in {"dynamic": dynamic, **(_NEWER_SCALER_ATTRIBUTES if dynamic else {})}.items():
            vars(scaler).setdefault(key, value)
    mode = on_rank(0, lambda: _widest_mode(source, target))
    with _as_megatron_saves(engine.module, nested), access.creating_at_most(mode):
        written = save_checkpoint(engine, target, source.name, {**client, run_state.UNIVERSAL_INFO: info})
    if tracked:
        on_rank(
            0, lambda: (target / side_files.ITERATION).write_text(str(client.get("iteration", engine.global_steps)))
        )
    if exit_after:
        sys.exit(0)
    return written
