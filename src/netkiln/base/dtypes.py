"""Element types. They are NumPy's, and those of ml_dtypes for the types that NumPy lacks."""

from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from netkiln.base.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")


# Narrow types are storage: arithmetic on them happens in a wider type. Those under 8 bits take a byte each.
NARROW_FLOATS = (
    *("float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)
NARROW_INTEGERS = ("int4", "uint4", "int2", "uint2")
_STANDARD = (BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64)
_BY_NAME = {dtype.name: dtype for dtype in _STANDARD}
NAMES = frozenset((*_BY_NAME, *NARROW_FLOATS, *NARROW_INTEGERS))


def _ml_dtypes() -> Any:
    """Imported late: that takes longer than loading and running most models, and most never need it."""
    import ml_dtypes

    return ml_dtypes


def as_dtype(dtype: DTypeLike) -> DType:
    """The supported dtype, in this machine's byte order, that `dtype` names."""
    if dtype is FLOAT32 or dtype is INT64 or dtype is BOOL:  # NumPy is slow to name a dtype
        return dtype
    with suppress(KeyError, SyntaxError, TypeError, ValueError):  # NumPy reads part of a name as Python
        name = dtype if isinstance(dtype, str) and dtype in NARROW_FLOATS + NARROW_INTEGERS else np.dtype(dtype).name
        is_extra = name in NARROW_FLOATS + NARROW_INTEGERS and name not in _BY_NAME
        return np.dtype(getattr(_ml_dtypes(), name)) if is_extra else _BY_NAME[name]
    raise UnsupportedError(f"tensors of type {dtype} are not supported")


@cache
def is_float(dtype: DType) -> bool:
    return dtype.name in ("float32", "float64", *NARROW_FLOATS)


@cache
def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype.name in NARROW_INTEGERS


def is_signed(dtype: DType) -> bool:
    """Whether `dtype` is a signed integer type."""
    return is_integer(dtype) and dtype.name.startswith("int")


@cache
def is_narrow(dtype: DType) -> bool:
    return dtype.name in NARROW_FLOATS + NARROW_INTEGERS


def arithmetic_dtype(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    if not is_narrow(dtype):
        return dtype
    return FLOAT32 if is_float(dtype) else INT8 if is_signed(dtype) else UINT8


def type_info(dtype: DType) -> Any:
    """`finfo` or `iinfo`."""
    library = np if dtype in _STANDARD else _ml_dtypes()
    return library.finfo(dtype) if is_float(dtype) else library.iinfo(dtype)


def finite_range(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value; exact Python ints for an integer type."""
    if dtype == BOOL:
        return False, True
    if is_integer(dtype):
        return int(type_info(dtype).min), int(type_info(dtype).max)
    return float(type_info(dtype).min), float(type_info(dtype).max)


def full_range(dtype: DType) -> tuple[float, float]:
    """Like `finite_range`, with the infinities."""
    return (-np.inf, np.inf) if is_float(dtype) else finite_range(dtype)


def significand_bits(dtype: DType) -> int:
    return int(type_info(dtype).nmant) + 1
