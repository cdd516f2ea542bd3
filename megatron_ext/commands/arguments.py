"""Checks what callers pass, so that no value is read as something else: the string "no" is true, and True is 1."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.core.errors import CheckpointError
from megatron_ext.options import PathLike

_REMOTE = re.compile(r"[A-Za-z][\w+.@-]*:(/|$)")  # one slash, since Path turns s3://bucket into s3:/bucket


@dataclass(frozen=True)
class _Expected:
    description: str
    accepts: Callable[[Any], bool]
    may_be_none: bool = True


def _is_switch(value: Any) -> bool:
    return isinstance(value, (Integral, np.bool_)) and value in (0, 1)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 1


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_path(value: Any) -> bool:
    return _is_text(value) or isinstance(value, os.PathLike)


def _is_list_of(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and all(map(accepts, value))


def _is_renaming(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(text, str) for pair in value.items() for text in pair)


_SAFEGUARD = _Expected("True or False", _is_switch, may_be_none=False)  # None would switch it off
_SWITCH = _Expected("True or False", _is_switch)
_WHOLE = _Expected("a whole number", _is_whole)
_SIZE = _Expected("a number of bytes", _is_size)
_TEXT = _Expected("a string that is not empty", _is_text)
_PATH = _Expected("a path that is not empty", _is_path)
_EXPECTED = {
    **dict.fromkeys(("check_crc", "fsync", "lock"), _SAFEGUARD),
    **dict.fromkeys(("dry_run", "overwrite", "restart", "distributed", "weights_only", "trim_vocab"), _SWITCH),
    **dict.fromkeys(("allow_missing", "exclude_frozen", "add_zero_biases", "reset_step"), _SWITCH),
    **dict.fromkeys(("tp", "pp", "dp", "ep", "zero_stage", "sub_group_size"), _WHOLE),
    **dict.fromkeys(("vocab_size", "workers", "into_group", "gpus"), _WHOLE),
    **dict.fromkeys(("memory", "max_shard_size"), _SIZE),
    **dict.fromkeys(("tag", "for_deepspeed", "pp_partition_method"), _TEXT),
    **dict.fromkeys(("rules", "base", "tokenizer", "config"), _PATH),
    **dict.fromkeys(("progress", "notify", "function"), _Expected("a function", callable)),
    "args": _Expected("a dict of trainer settings", lambda value: isinstance(value, Mapping)),
    "rename_prefix": _Expected("a dict from old prefixes to new ones", _is_renaming),
    "padded_vocab_size": _Expected("a number of rows or 'keep'", lambda value: _is_whole(value) or value == "keep"),
    "pipeline_parts": _Expected("a list of whole numbers", lambda value: _is_list_of(value, _is_whole)),
}


def check(given: Mapping[str, Any]) -> None:
    """Refuses a keyword argument of the wrong type. Its range is checked where it is used."""
    for name, value in given.items():
        expected = _EXPECTED.get(name)
        if expected is None or (value is None and expected.may_be_none):
            continue
        if not expected.accepts(value):
            raise CheckpointError(f"{name} takes {expected.description}, not {value!r}.")


def local_path(given: PathLike, name: str) -> Path:
    """A path to write to, with ~ expanded as a shell would have done."""
    if not _is_path(given) or "\0" in os.fspath(given):
        raise CheckpointError(f"{name} takes a path, not {given!r}.")
    if _REMOTE.match(os.fspath(given)):
        raise CheckpointError(
            f"{name} '{given}' is a URL or on another host, and only mounted file systems can be written. "
            "Write to a folder, and copy that. For a local folder of this name, give its absolute path."
        )
    try:
        return Path(given).expanduser()
    except RuntimeError as error:
        raise CheckpointError(f"{name} '{given}' begins with no known user's home. Give an absolute path.") from error
