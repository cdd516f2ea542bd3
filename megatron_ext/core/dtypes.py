"""Element types, and their names in torch and safetensors."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from megatron_ext.core.errors import CheckpointError, choices

DType = np.dtype[Any]
Array = NDArray[Any]


class _Names(NamedTuple):
    dtype: DType  # its name in NumPy is also torch's
    storage_class: str | None  # torch's. Types with none are pickled with an untyped storage
    safetensors: str | None


_TABLE = [
    _Names(np.dtype(np.float32), "FloatStorage", "F32"),
    _Names(np.dtype(np.float16), "HalfStorage", "F16"),
    _Names(np.dtype(ml_dtypes.bfloat16), "BFloat16Storage", "BF16"),
    _Names(np.dtype(np.float64), "DoubleStorage", "F64"),
    _Names(np.dtype(np.int64), "LongStorage", "I64"),
    _Names(np.dtype(np.int32), "IntStorage", "I32"),
    _Names(np.dtype(np.int16), "ShortStorage", "I16"),
    _Names(np.dtype(np.int8), "CharStorage", "I8"),
    _Names(np.dtype(np.uint8), "ByteStorage", "U8"),
    _Names(np.dtype(np.bool_), "BoolStorage", "BOOL"),
    _Names(np.dtype(np.complex64), "ComplexFloatStorage", "C64"),
    _Names(np.dtype(np.complex128), "ComplexDoubleStorage", None),
    _Names(np.dtype(np.uint16), None, "U16"),
    _Names(np.dtype(np.uint32), None, "U32"),
    _Names(np.dtype(np.uint64), None, "U64"),
    _Names(np.dtype(ml_dtypes.float8_e4m3fn), None, "F8_E4M3"),
    _Names(np.dtype(ml_dtypes.float8_e5m2), None, "F8_E5M2"),
    _Names(np.dtype(ml_dtypes.float8_e4m3fnuz), None, "F8_E4M3FNUZ"),
    _Names(np.dtype(ml_dtypes.float8_e5m2fnuz), None, "F8_E5M2FNUZ"),
    _Names(np.dtype(ml_dtypes.float8_e8m0fnu), None, "F8_E8M0"),
]
BY_NAME = {row.dtype.name: row.dtype for row in _TABLE}
STORAGE_CLASS = {row.dtype: row.storage_class for row in _TABLE if row.storage_class}
SAFETENSORS_NAME = {row.dtype: row.safetensors for row in _TABLE if row.safetensors}

FLOAT32 = BY_NAME["float32"]
FLOAT16 = BY_NAME["float16"]
BFLOAT16 = BY_NAME["bfloat16"]
UINT8 = BY_NAME["uint8"]
TRAINING_DTYPES = {dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, FLOAT16)}


def is_float(dtype: DType) -> bool:
    """Whether it is a real floating-point type of 16 bits or more."""
    return dtype in (FLOAT32, FLOAT16, BFLOAT16, np.float64)


def _is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def _is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def can_be_nan(dtype: DType) -> bool:
    """Whether the type has values that are not numbers. Unlike `is_float`, it covers float8 and complex types."""
    return dtype.kind not in "biu"


def exact_common_type(a: DType, b: DType) -> DType | None:
    """A type that holds every value of both. None between kinds of number, such as floats and integers."""
    if a == b:
        return a
    if _is_integer(a) and _is_integer(b):
        promoted = np.promote_types(a, b)  # float64 for uint64 and a signed type
        return promoted if _is_integer(promoted) else None
    if not can_be_nan(a) or not can_be_nan(b):
        return None
    if _is_complex(a) != _is_complex(b):
        return None
    return max(FLOAT32, a, b, key=lambda dtype: dtype.itemsize)


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next larger value of a floating-point type."""
    if dtype == BFLOAT16:
        return 2.0**-7
    return float(np.finfo(dtype).eps)


def bits(array: Array) -> Array:
    """The same memory as unsigned integers: exact to compare, and fast to copy for every type."""
    if array.itemsize > 8:  # no integer is as wide as complex128
        return array.view(f"V{array.itemsize}")
    return array.view(f"u{array.itemsize}")


def as_bytes(array: Array) -> Array:
    """A contiguous array's memory as bytes."""
    return array.reshape(-1).view(np.uint8)


def dtype_named(name: str) -> DType:
    """The training dtype that the user means."""
    if name not in TRAINING_DTYPES:
        raise CheckpointError(f"--dtype takes {choices(TRAINING_DTYPES)}, not {name}.")
    return TRAINING_DTYPES[name]
