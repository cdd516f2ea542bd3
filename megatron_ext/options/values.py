"""The kinds of value that options take.

The checks see to it that no value is read as something else: to Python the string "no" is true, and True is 1.
A value's range is checked where it is used.
"""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from megatron_ext.options import parsers
from megatron_ext.options.declaration import Takes

_DTYPE_NAMES = {"fp32": "float32", "f32": "float32", "float": "float32", "bf16": "bfloat16"}
_DTYPE_NAMES |= {"fp16": "float16", "f16": "float16", "half": "float16"}


def _is_switch(value: Any) -> bool:
    import numpy as np  # not at the top, where it would slow --help

    return isinstance(value, (Integral, np.bool_)) and value in (0, 1)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 1


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _is_texts(value: Any) -> bool:
    if isinstance(value, str):
        return True
    return isinstance(value, Collection) and all(isinstance(item, str) for item in value)


def _is_switch_or_texts(value: Any) -> bool:
    return isinstance(value, bool) or _is_texts(value)


def is_path(value: Any) -> bool:
    """Whether a value can name a file."""
    return _is_text(value) or isinstance(value, os.PathLike)


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))


def _is_files_or_arrays(value: Any) -> bool:
    if _is_list(value):
        return all(map(is_path, value))
    return is_path(value) or isinstance(value, Mapping)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)


def _is_renaming(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return all(isinstance(old, str) and isinstance(new, str) for old, new in value.items())


def _is_rows_or_keep(value: Any) -> bool:
    return _is_whole(value) or value == "keep"


def _is_list_of_whole_numbers(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and all(map(_is_whole, value))


def _is_list_of_numbers(value: Any) -> bool:
    return _is_list(value) and all(isinstance(number, Real) and not isinstance(number, bool) for number in value)


def _plain_floats(numbers: Sequence[float]) -> list[float]:
    return [float(number) for number in numbers]


def _as_int(value: Any) -> Any:
    """1e9 is a float to Python. NumPy's integers would end up in a pickle."""
    is_whole_float = isinstance(value, float) and value.is_integer()
    if is_whole_float or _is_whole(value):
        return int(value)
    return value


def _as_bytes(value: Any) -> Any:
    if _is_size(value):
        return int(min(value, sys.maxsize))
    return value


def _in_lower_case(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip().lower()
    return value


def _as_dtype_name(value: Any) -> str:
    """From a word such as BF16, or from a dtype of torch's or NumPy's."""
    name = str(getattr(value, "__name__", value)).strip().lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def with_home_expanded(value: Any) -> Any:
    """A shell leaves the ~ alone in --flag=~/path, and Python always does."""
    if is_path(value) and str(value).startswith("~"):
        return os.path.expanduser(value)
    return value


def _sorted_texts(value: Any) -> object:
    """One string stands for a list of one, and the order says nothing."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Collection):
        return sorted(map(str, value))
    return value


def _sorted_pairs(mapping: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted(mapping.items())


def _plain_numbers(numbers: Sequence[int]) -> list[int]:
    return [int(number) for number in numbers]


SWITCH = Takes("True or False", _is_switch, default=False, canonical=bool, flag_type=bool)
SAFEGUARD = SWITCH._replace(default=True, may_be_none=False)  # None would switch it off
WHOLE_NUMBER = Takes("a whole number", _is_whole, _as_int, canonical=int, parse=parsers.whole_number, metavar="N")
SIZE = Takes("a number of bytes", _is_size, _as_bytes, canonical=float, parse=parsers.size, metavar="SIZE")
TEXT = Takes("a string that is not empty", _is_text)
FUNCTION = Takes("a function", callable)

WORD = Takes("a string", _is_string, _in_lower_case)  # one of those in the option's Literal
DTYPE = WORD._replace(tidy=_as_dtype_name)
TEXTS = Takes("a string or a list of strings", _is_texts, canonical=_sorted_texts, flag_type=list[str])
PATTERNS = TEXTS._replace(metavar="PATTERN")
ALL_OR_PATTERNS = PATTERNS._replace(description="True, False or patterns", accepts=_is_switch_or_texts)

FILE = Takes("a path that is not empty", is_path, with_home_expanded, is_path=True, flag_type=Path)
FILES = Takes("a path, a list of paths or a dict of arrays", _is_files_or_arrays, flag_type=list[Path], metavar="FILE")
PATH_OR_HUB_NAME = FILE._replace(flag_type=str, metavar="PATH")

TRAINER_SETTINGS = Takes(
    "a dict of trainer settings",
    _is_mapping,
    flag_type=list[str],
    parse=partial(parsers.pairs, form="KEY=VALUE"),
    metavar="KEY=VALUE",
)
RENAMING = Takes(
    "a dict from old prefixes to new ones",
    _is_renaming,
    canonical=_sorted_pairs,
    flag_type=list[str],
    parse=partial(parsers.pairs, form="OLD=NEW"),
    metavar="OLD=NEW",
)
ROWS_OR_KEEP = Takes(
    "a number of rows or 'keep'",
    _is_rows_or_keep,
    _as_int,
    canonical=str,
    parse=parsers.rows_or_keep,
    metavar="N|keep",
)
BOUNDARIES = Takes(
    "a list of whole numbers",
    _is_list_of_whole_numbers,
    canonical=_plain_numbers,
    parse=parsers.boundaries,
    metavar="0,5,11",
)
GROUP_SETTINGS = Takes(
    "a list with a dict for each group", _is_list, canonical=list, parse=parsers.group_settings, metavar="JSON"
)
STORAGE_OPTIONS = Takes(
    "a dict of fsspec's options", _is_mapping, flag_type=list[str], parse=parsers.storage_options, metavar="KEY=VALUE"
)
NUMBERS = Takes(
    "a list of numbers", _is_list_of_numbers, canonical=_plain_floats, parse=parsers.weights, metavar="1,1,2"
)
