"""NumPy's arrays and scalars in a pickle, read as data."""

from __future__ import annotations

import re
from math import prod
from typing import Any

import numpy as np

from megatron_ext.containers.records import Global, Record
from megatron_ext.core.dtypes import BY_NAME, Array, DType

_NUMBER_TYPE_CODE = r"b1|[iu][1248]|f[248]|c(8|16)"


def is_numpy(value: Any) -> bool:
    """Whether it is the record of any of NumPy's objects."""
    return isinstance(value, Record) and isinstance(value.maker, Global) and value.maker.module.startswith("numpy")


def as_array(value: Any) -> Array | None:
    """The array that a pickled call would have made. None for anything else, and for types that torch lacks."""
    if not is_numpy(value):
        return None
    if value.maker.name == "_reconstruct" and len(value.state) == 5:
        _version, shape, dtype_record, is_fortran_order, raw = value.state
        return _array(raw, dtype_record, shape, is_fortran_order)
    if value.maker.name == "scalar":
        dtype_record, raw = value.args
        return _array(raw, dtype_record, shape=(), is_fortran_order=False)
    return None


def _array(raw: Any, dtype_record: Any, shape: Any, is_fortran_order: Any) -> Array | None:
    """Row-major and in this machine's byte order, however it was saved."""
    dtype = _dtype(dtype_record)
    if isinstance(raw, Record) and prod(shape) == 0:  # empty bytes are pickled as a call
        raw = b""
    if dtype is None or not isinstance(raw, bytes):
        return None
    as_saved = np.frombuffer(raw, dtype).reshape(shape, order="F" if is_fortran_order else "C")
    return np.asarray(as_saved, BY_NAME[dtype.name], order="C")


def _dtype(record: Any) -> DType | None:
    """One of NumPy's own number types, in the byte order in which it was saved."""
    if not is_numpy(record):
        return None
    type_code = record.args[0]
    if not re.fullmatch(_NUMBER_TYPE_CODE, str(type_code)):
        return None
    byte_order = record.state[1]
    dtype: DType = np.dtype(type_code).newbyteorder(byte_order)
    return dtype
