"""Element types, and their names in torch and safetensors."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from megatron_ext.core.errors import CheckpointError, choices

DType = np.dtype[Any]
Array = NDArray[Any]

# The numpy name is also torch's. Types with no storage class are pickled with an untyped storage.
_TABLE: list[tuple[Any, str | None, str | None]] = [
    (np.float32, "FloatStorage", "F32"),
    (np.float16, "HalfStorage", "F16"),
    (ml_dtypes.bfloat16, "BFloat16Storage", "BF16"),
    (np.float64, "DoubleStorage", "F64"),
    (np.int64, "LongStorage", "I64"),
    (np.int32, "IntStorage", "I32"),
    (np.int16, "ShortStorage", "I16"),
    (np.int8, "CharStorage", "I8"),
    (np.uint8, "ByteStorage", "U8"),
    (np.bool_, "BoolStorage", "BOOL"),
    (np.complex64, "ComplexFloatStorage", "C64"),
    (np.complex128, "ComplexDoubleStorage", None),
    (np.uint16, None, "U16"),
    (np.uint32, None, "U32"),
    (np.uint64, None, "U64"),
    (ml_dtypes.float8_e4m3fn, None, "F8_E4M3"),
    (ml_dtypes.float8_e5m2, None, "F8_E5M2"),
]
BY_NAME: dict[str, DType] = {np.dtype(kind).name: np.dtype(kind) for kind, _, _ in _TABLE}
STORAGE_CLASS: dict[DType, str] = {np.dtype(kind): name for kind, name, _ in _TABLE if name}
SAFETENSORS_NAME: dict[DType, str] = {np.dtype(kind): name for kind, _, name in _TABLE if name}

FLOAT32, FLOAT16, BFLOAT16, UINT8 = (BY_NAME[name] for name in ("float32", "float16", "bfloat16", "uint8"))
TRAINING_DTYPES = {dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, FLOAT16)}


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT16, BFLOAT16, np.float64)


def can_be_nan(dtype: DType) -> bool:
    """Whether the type has values that are not numbers. Unlike `is_float`, it covers float8 and complex types."""
    return dtype.kind not in "biu"


def exact_common_type(a: DType, b: DType) -> DType | None:
    """A type that holds every value of both. None between kinds of number, such as floats and integers."""
    if a == b:
        return a
    if a.kind in "iu" and b.kind in "iu":
        wide = np.promote_types(a, b)
        return wide if wide.kind in "iu" else None
    if not can_be_nan(a) or not can_be_nan(b) or (a.kind == "c") != (b.kind == "c"):
        return None
    return max(FLOAT32, a, b, key=lambda dtype: dtype.itemsize)


def epsilon(dtype: DType) -> float:
    return 2.0**-7 if dtype == BFLOAT16 else float(np.finfo(dtype).eps)


def bits(array: Array) -> Array:
    """The same memory as unsigned integers: exact to compare, and fast to copy for every type."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")


def as_bytes(array: Array) -> Array:
    """A contiguous array's memory as bytes."""
    return array.reshape(-1).view(np.uint8)


def dtype_named(name: str) -> DType:
    """The training dtype that the user means."""
    name = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)
    if name not in TRAINING_DTYPES:
        raise CheckpointError(f"--dtype takes {choices(TRAINING_DTYPES)}, not {name}.")
    return TRAINING_DTYPES[name]
