"""The keyword arguments that commands share. docs/commands.md describes each."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

PathLike = str | os.PathLike[str]
Patterns = str | Sequence[str]  # names, or regular expressions for whole names
DTypeName = Literal["float32", "bfloat16", "float16"]


class ReadOptions(TypedDict, total=False):
    tag: str | None
    rules: PathLike | None
    args: Mapping[str, Any] | None
    vocab_size: int | None
    check_crc: bool


class MergeOptions(ReadOptions, total=False):
    replicas: Literal["average", "first"] | None
    trust: Literal["masters", "weights"] | None


class RunOptions(TypedDict, total=False):
    accept_loss: Sequence[str] | str | None
    dry_run: bool
    overwrite: bool
    restart: bool
    fsync: bool
    lock: bool
    workers: int | None
    memory: int | None
    distributed: bool
    progress: Callable[[int, int], None] | None
    notify: Callable[[str], None] | None


class WriteOptions(MergeOptions, RunOptions, total=False):
    pass


class TargetOptions(TypedDict, total=False):
    tp: int | None
    pp: int | None
    dp: int | None
    zero_stage: int | None
    for_deepspeed: str | None
    qkv_layout: Literal["grouped", "blocked"] | None
    padded_vocab_size: int | Literal["keep"] | None
    pp_partition_method: str | None
    group_settings: Sequence[dict[str, Any]] | None


class ImportOptions(TargetOptions, RunOptions, total=False):
    check_crc: bool
    trainer: Literal["deepspeedai", "bigscience", "neox"] | None
    dtype: DTypeName | None
    add_zero_biases: bool


class ReshapeOptions(WriteOptions, TargetOptions, total=False):
    ep: int | None
    new_rows: Literal["zero", "mean"] | None
    pipeline_parts: Sequence[int] | None
    sub_group_size: int | None
    keep_fp32: Patterns | None


class EditOptions(ReshapeOptions, total=False):
    replace: PathLike | Sequence[PathLike] | Mapping[str, Any]
    function: Callable[[str, Any], Any] | None
    function_of: Patterns
    freeze: Patterns
    unfreeze: Patterns
    into_group: int | None
    reset_moments: bool | Patterns
    reset_step: bool
    drop: Patterns
    rename_prefix: Mapping[str, str] | None


class UniversalOptions(WriteOptions, total=False):
    tp: int | None
    ep: int | None
    qkv_layout: Literal["grouped", "blocked"] | None
    trim_vocab: bool


class ExportOptions(WriteOptions, total=False):
    format: Literal["safetensors", "torch", "hf"]
    dtype: DTypeName
    max_shard_size: int
    strip_prefix: Sequence[str] | str
    rename_prefix: Mapping[str, str] | None
    base: PathLike | None
    allow_missing: bool
    exclude_frozen: bool
    tokenizer: PathLike | None
    config: PathLike | None


EXPORT_DEFAULTS: ExportOptions = {"format": "safetensors", "dtype": "float32", "max_shard_size": 5 * 10**9}


def check(options: Mapping[str, Any], kind: Any) -> None:
    if unknown := sorted(set(options) - kind.__optional_keys__):
        raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
