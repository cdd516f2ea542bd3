"""NumPy's arrays and scalars in a pickle, read as data."""

from __future__ import annotations

import re
from math import prod
from typing import Any

import numpy as np

from megatron_ext.containers.records import Global, Record
from megatron_ext.core.dtypes import BY_NAME, Array


def is_numpy(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.maker, Global) and value.maker.module.startswith("numpy")


def _dtype(record: Any) -> np.dtype[Any] | None:
    """One of NumPy's own number types, in the byte order in which it was saved."""
    if not is_numpy(record) or not re.fullmatch(r"b1|[iu][1248]|f[248]|c(8|16)", str(record.args[0])):
        return None
    dtype: np.dtype[Any] = np.dtype(record.args[0]).newbyteorder(record.state[1])
    return dtype


def as_array(value: Any) -> Array | None:
    """The array that a pickled call would have made. None for anything else, and for types that torch lacks."""
    if not is_numpy(value):
        return None
    if value.maker.name == "_reconstruct" and len(value.state) == 5:
        _version, shape, kind, fortran_order, raw = value.state
    elif value.maker.name == "scalar":
        (kind, raw), shape, fortran_order = value.args, (), False
    else:
        return None
    dtype = _dtype(kind)
    if isinstance(raw, Record) and prod(shape) == 0:  # empty bytes are pickled as a call
        raw = b""
    if dtype is None or not isinstance(raw, bytes):
        return None
    array = np.frombuffer(raw, dtype).reshape(shape, order="F" if fortran_order else "C")
    return np.asarray(array, BY_NAME[dtype.name], order="C")
