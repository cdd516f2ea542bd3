"""Signs that the base model which the user gave is not the model that training started from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.geometry import Box
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.tensors import Tensor
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.models.hf_config import Config
from megatron_ext.storage import folders
from megatron_ext.trainers import config_sizes, tokenizer_files
from megatron_ext.trainers.peft import names as peft_names

_IN_NUMBERED_BLOCK = re.compile(r"\.\d+\.")
_ROUNDING = 2.0**-7  # more than bfloat16 changes a value by, relative to it


def _token_count(folder: Path | None) -> int:
    """That of the folder's tokenizer, or 0."""
    if folder is None or not folders.is_folder(folder):
        return 0
    return tokenizer_files.size({path.name: path for path in folders.entries(folder)})


def _in_use(checkpoint: Checkpoint) -> dict[str, Parameter]:
    """The model's parameters by their names without PEFT. A module's trained copy counts, and not its original."""
    originals = {}
    trained_copies = {}
    for name in checkpoint.state_dict_names():
        parameter = checkpoint.parameters[checkpoint.aliases.get(name, name)]
        addition = peft_names.added(name)
        if addition is None:
            originals[peft_names.in_plain_model(name)] = parameter
        elif addition.part == peft_names.SAVED_MODULE:
            trained_copies[peft_names.in_plain_model(addition.name_in_file)] = parameter
    return originals | trained_copies


def with_unsaved_tokens(
    checkpoint: Checkpoint, in_base: Mapping[str, Tensor], config: Config, base_folder: Path | None
) -> Checkpoint:
    """With a loss if the job has resized the vocabulary, and an embedding or a head still is the base's.

    Under stage 3, and in multimodal models, no file holds a frozen one that was resized. The other one of the two
    shows it, or else the run's tokenizer.
    """
    rows = config_sizes.vocabulary_size(dict(config))
    in_use = _in_use(checkpoint)
    unresized = []
    tokens = None
    for job_name, tensor in in_base.items():
        name = peft_names.in_plain_model(job_name)
        if tensor.shape[:-1] != (rows,) or name not in in_use or _IN_NUMBERED_BLOCK.search(name):
            continue
        if in_use[name].value(in_use[name].best).get(WHOLE) is tensor:
            unresized.append(name)
        elif checkpoint.topology.tp == 1 and in_use[name].placement.shard_shape(0, 1)[0] != rows:
            tokens = in_use[name].placement.shard_shape(0, 1)[0]
    if rows is None or not unresized:
        return checkpoint
    if tokens is None:
        tokens = _token_count(checkpoint.location.save)
        if tokens <= rows or tokens <= _token_count(base_folder):  # some published tokenizers have tokens to spare
            return checkpoint
    note = Note.of("resized-rows-never-saved", tokens=tokens, rows=rows, names=unresized)
    return checkpoint.losing(Loss(LossName.FROZEN_WEIGHTS, note))


def _are_mostly_apart(saved: Tensor, in_base: Tensor) -> bool:
    """Whether most values of a sample differ by more than rounding. A job may have set a few rows itself."""
    shared = Box.whole(saved.shape).along(0, 0, min(saved.shape[0], in_base.shape[0]))
    windows = list(piecewise.windows(shared))
    if not windows:
        return False
    middle = windows[len(windows) // 2]  # the first and last tokens are often reserved, and never trained
    with Reader() as reader:
        ours = saved.read(reader, middle).astype(FLOAT32)
        theirs = in_base.read(reader, middle).astype(FLOAT32)
    return bool(np.isclose(ours, theirs, rtol=_ROUNDING, atol=1e-7).mean() < 0.5)


def with_other_embedding(checkpoint: Checkpoint, in_base: Mapping[str, Tensor], tied: Iterable[str]) -> Checkpoint:
    """With a loss if one of the frozen `tied` weights, which DeepSpeed saves up to stage 2, differs in the base."""
    for name in tied:
        parameter = checkpoint.parameters[name]
        if name not in in_base or not parameter.holds_numbers or checkpoint.topology.tp != 1:
            continue
        saved = parameter.whole(WEIGHT)
        is_comparable = len(saved.shape) == 2 and saved.shape[1:] == in_base[name].shape[1:]
        if is_comparable and _are_mostly_apart(saved, in_base[name]):
            return checkpoint.losing(Loss(LossName.FROZEN_WEIGHTS, Note.of("base-has-other-values", name=name)))
    return checkpoint
