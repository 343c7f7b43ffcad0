"""Tensors as raw bytes and as lists of values. Nothing is allocated for a shape until the data is seen to fill it."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array, DType
from netkiln.base.limits import MAX_RANK, MAX_SIZE
from netkiln.serve.messages import ServeError, datatype_of

_LENGTH = struct.Struct("<I")  # stands before each element of a BYTES tensor


def element_count(shape: Sequence[Any]) -> int:
    if len(shape) > MAX_RANK:
        raise ServeError(f"its shape has {len(shape)} axes, and the limit is {MAX_RANK}")
    count = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise ServeError(f"its shape must hold whole numbers from 0 up, not {brief(size)}")
        count *= size
    if (count or math.prod(filter(None, shape))) > MAX_SIZE:
        raise ServeError(f"its shape {brief(list(shape))} is too large")
    return count


def from_bytes(data: bytes | memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    count = element_count(shape)
    if dtype.kind == "O":
        return _objects(_split(data, count)).reshape(shape)
    if len(data) != count * dtype.itemsize:
        needed = f"{datatype_of(dtype)} of shape {list(shape)} takes {count * dtype.itemsize}"
        raise ServeError(f"it has {len(data)} bytes of data, but {needed}")
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.ndarray(shape, dtype, bytearray(data))  # aligned, writable, and free of the body


def to_bytes(array: Array) -> bytes:
    if array.dtype.kind == "O":
        return b"".join([_LENGTH.pack(len(element)) + element for element in array.flat])
    return array.tobytes()


def from_values(values: Sequence[Any], dtype: DType, shape: Sequence[int]) -> Array:
    """The values are flat, and of a Python type that suits `dtype`."""
    count = element_count(shape)
    if len(values) != count:
        raise ServeError(f"it has {len(values)} values, but shape {list(shape)} takes {count}")
    try:
        return _convert(values, dtype, shape)
    except (OverflowError, struct.error):
        raise ServeError(f"{brief(_misfit(values, dtype))} is out of range for {datatype_of(dtype)}") from None


def brief(value: object) -> str:
    """For quoting a client's value, which may be huge or deeply nested."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list) and (len(value) > MAX_RANK or any(type(item) is not int for item in value)):
        return "a list"
    text = "null" if value is None else repr(value[:100] if isinstance(value, str) else value)
    return text if len(text) <= 100 else text[:100] + "..."


def _convert(values: Sequence[Any], dtype: DType, shape: Sequence[int]) -> Array:
    if dtype.char in "efd":  # NumPy would let a large value become infinite
        array = np.empty(shape, dtype)
        _packer(len(values), dtype.char)(array, 0, *values)
        return array
    if dtype.kind in "biu":
        return np.array(values, dtype).reshape(shape)
    if dtype.kind == "O":
        return _objects(values).reshape(shape)
    wide = _convert(values, np.dtype(np.float32), shape)
    narrow = wide.astype(dtype)
    if np.any(np.isinf(narrow) & np.isfinite(wide)):
        raise OverflowError
    return narrow


@lru_cache(maxsize=256)
def _packer(count: int, code: str) -> Callable[..., None]:
    return struct.Struct(f"={count}{code}").pack_into


def _misfit(values: Sequence[Any], dtype: DType) -> Any:
    while len(values) > 1:
        half = len(values) // 2
        try:
            _convert(values[:half], dtype, [half])
            values = values[half:]
        except (OverflowError, struct.error):
            values = values[:half]
    return values[0]


def _objects(values: Sequence[bytes]) -> Array:
    return np.fromiter(values, object, len(values))


def _split(data: bytes | memoryview, count: int) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(bytes(data[start:end]))
    if len(elements) < count or end != len(data):
        raise ServeError(f"its {len(data)} bytes are not {count} BYTES elements, each after its 4-byte length")
    return elements
