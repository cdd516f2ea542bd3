"""How far a run has come, and the files and values that it keeps beside its model and its optimizer."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from megatron_ext.containers import torch_read
from megatron_ext.core.checkpoint import Progress, Wrapper
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, DType
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale
from megatron_ext.formats.pytorch import finding
from megatron_ext.formats.pytorch.layout import TorchCheckpoint
from megatron_ext.formats.pytorch.saved import Saved
from megatron_ext.storage import folders
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.model_folder import WEIGHT_FILES
from megatron_ext.trainers.wrappers import generator_files, recognition, run_files, schedulers, trainer_folder

_FURTHER_MODELS = re.compile(r"((pytorch_)?model(_fsdp)?|optimizer)_[1-9]\d*(\.bin|\.safetensors|/.*)")  # Accelerate's
_STEP_KEYS = ("global_step", "step")
_STEP_IN_NAME = re.compile(r"global_step_(\d{1,15})")  # verl's folder


def _files_beside(checkpoint: TorchCheckpoint) -> dict[str, Path]:
    """All that the save's folder holds besides the model and the optimizer, by their names there."""
    folder = checkpoint.location.folder
    if checkpoint.location.file:
        return {}
    files = {}
    for entry in folders.entries(folder):
        is_other_save = finding.form_of(entry) and not re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", entry.name)
        if recognition.is_work_file(entry.name) or is_other_save:
            continue
        for path in folders.files_under(entry):
            name = path.relative_to(folder).as_posix()
            if not re.fullmatch(f"{finding.OWN_FILES}|{WEIGHT_FILES}", name):
                files[name] = path
    return files


def _step(checkpoint: TorchCheckpoint, saved: Saved) -> int | None:
    """By the trainer's own count if there is one, and else by the optimizer's."""
    folder = checkpoint.location.folder
    counts = []
    if checkpoint.wrapper == Wrapper.TRAINER:
        counts.append(trainer_folder.read_state(folder).get("global_step"))
    for state in (saved.client_state, saved.client_state.get("train_state")):
        if isinstance(state, dict):
            counts += [state.get(key) for key in _STEP_KEYS]
    if match := _STEP_IN_NAME.fullmatch(folder.parent.name):
        counts.append(int(match[1]))
    counts.append(max(torch_optimizer.step_counts(checkpoint).values(), default=None))
    return next((count for count in counts if type(count) is int), None)


def _with_batch(progress: Progress, folder: Path, ranks: int) -> Progress:
    """Trainer's. It records the accumulation only among its arguments, which a sharded save lacks."""
    micro_batch = trainer_folder.read_state(folder).get("train_batch_size")
    accumulation = trainer_folder.argument(folder, "gradient_accumulation_steps")
    if type(micro_batch) is not int or micro_batch < 1:
        return progress
    if type(accumulation) is not int or accumulation < 1:
        return replace(progress, micro_batch=micro_batch)
    global_batch = micro_batch * accumulation * ranks
    samples = global_batch * (progress.step or 0)
    return replace(progress, micro_batch=micro_batch, global_batch=global_batch, samples=samples)


def _loss_scale(saved: Saved, files: dict[str, Path], check_crc: bool) -> LossScale | None:
    if run_files.SCALER in files:
        return run_files.loss_scale_of(torch_read.load(files[run_files.SCALER], check_crc))
    return next(filter(None, map(run_files.loss_scale_of, saved.client_state.values())), None)


def _compute_dtype(checkpoint: TorchCheckpoint, loss_scale: LossScale | None) -> DType | None:
    if loss_scale:
        return FLOAT16
    if checkpoint.wrapper == Wrapper.TRAINER and trainer_folder.argument(checkpoint.location.folder, "bf16") is True:
        return BFLOAT16
    return None


def _conflict(checkpoint: TorchCheckpoint) -> Note | None:
    """What shows that the optimizer is from another save than Trainer's own files. Skipped steps make it lag."""
    optimizer_step = max(torch_optimizer.step_counts(checkpoint).values(), default=0)
    step = checkpoint.progress.step
    if checkpoint.wrapper != Wrapper.TRAINER or step is None or optimizer_step == step:
        return None
    is_ahead = optimizer_step > step + 1  # FSDP takes one step to make the state of a new optimizer
    if is_ahead or schedulers.has_other_rates(checkpoint.progress.scheduler, checkpoint.groups[0]):
        return Note.of("optimizer-of-other-step", optimizer_step=optimizer_step, step=step)
    return None


def completed(checkpoint: TorchCheckpoint, saved: Saved, check_crc: bool) -> TorchCheckpoint:
    """The checkpoint with its progress, client state and side files."""
    files = _files_beside(checkpoint)
    if further := [name for name in files if _FURTHER_MODELS.fullmatch(name)]:
        names = list(dict.fromkeys(name.partition("/")[0] for name in further))
        checkpoint = checkpoint.losing(Loss(LossName.FROZEN_WEIGHTS, Note.of("further-models-left-out", names=names)))
        files = {name: path for name, path in files.items() if name not in further}

    scheduler = saved.scheduler
    if scheduler_file := files.pop(schedulers.file_name(checkpoint.wrapper), None):
        scheduler = torch_read.load(scheduler_file, check_crc)
    ranks = sum(generator_files.is_generator_file(Path(name)) for name in files if "/" not in name)
    ranks = max(ranks, checkpoint.topology.dp)
    progress = Progress(step=_step(checkpoint, saved), scheduler=scheduler)
    if checkpoint.wrapper == Wrapper.TRAINER:
        progress = _with_batch(progress, checkpoint.location.folder, ranks)

    loss_scale = _loss_scale(saved, files, check_crc)
    checkpoint = replace(
        checkpoint,
        topology=replace(checkpoint.topology, dp=ranks),
        compute_dtype=_compute_dtype(checkpoint, loss_scale),
        progress=progress,
        client_state=saved.client_state,
        side_files=files,
    )
    if checkpoint.optimizer is None:
        return checkpoint
    optimizer = replace(checkpoint.optimizer, loss_scale=loss_scale, conflict=_conflict(checkpoint))
    return replace(checkpoint, optimizer=optimizer)
