"""PyTorch's element types, its numbers and its rules of type promotion."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.errors import Missing
from netkiln.ir import Dim, Value
from netkiln.ops.core import sizes, with_size
from netkiln.ops.dynamic import provided


@dataclass(frozen=True)
class Weak:
    """A Python number that only a run provides: a float64, int64 or bool of rank 0, which promotes as a number does."""

    value: Value


# A parameter that is annotated with one of these two may be given a `Weak`.
Scalar: TypeAlias = Weak | Dim | float
Operand: TypeAlias = Value | Scalar

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_SATURATING, _POWER_OF_TWO = dtypes.as_dtype("float8_e4m3fn"), dtypes.as_dtype("float8_e8m0fnu")
_FROM_TORCH = {getattr(torch, name): dtypes.as_dtype(name) for name in _NAMES}
_TO_TORCH = {ours: theirs for theirs, ours in _FROM_TORCH.items()}


def from_torch(dtype: torch.dtype | None, default: DType | None = None) -> DType:
    """None stands for `default`, or else for PyTorch's default float."""
    if dtype is None:
        return from_torch(torch.get_default_dtype()) if default is None else default
    if dtype not in _FROM_TORCH:
        raise Missing(f"tensors of type {dtype} are not supported")
    return _FROM_TORCH[dtype]


def to_torch(dtype: DType) -> torch.dtype:
    result: torch.dtype = _TO_TORCH[dtype]
    return result


def tensor_of(operand: Operand, dtype: DType | None = None) -> Value:
    """`operand` as a value of `dtype`. Without one, a number becomes a float64, an int64 or a bool."""
    if isinstance(operand, Value):
        value = operand
    elif isinstance(operand, Weak):
        value = operand.value
    elif isinstance(operand, Dim):
        value = sizes(operand)
    elif isinstance(operand, complex):
        raise Missing("complex numbers are not supported")
    else:
        value = ops.constant(np.array(operand))
    return value if dtype is None else converted(value, dtype) if dtypes.is_float(dtype) else ops.cast(value, dtype)


def kind_of(dtype: DType) -> int:
    """0 for bool, 1 for an integer and 2 for a float."""
    return 2 if dtypes.is_float(dtype) else int(dtype != BOOL)


def result_type(*operands: Operand) -> DType:
    """`torch.result_type`: tensors of rank 0, and after them numbers, count only if they are of a higher kind."""
    groups: list[list[DType]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Value):
            groups[0 if operand.rank else 1].append(operand.dtype)
        else:
            groups[2].append((BOOL, INT64, from_torch(None))[kind_of(tensor_of(operand).dtype)])
    return max((functools.reduce(promote_types, group) for group in groups if group), key=kind_of)


def promote_types(a: DType, b: DType) -> DType:
    return a if a == b else from_torch(torch.promote_types(to_torch(a), to_torch(b)))


def promote_all(values: Iterable[Value]) -> DType:
    """As for `cat`, where rank does not count."""
    return functools.reduce(promote_types, (value.dtype for value in values))


def float_type(*operands: Operand) -> DType:
    """The result's type for an operator, such as `sin`, that turns integers into floats."""
    dtype = result_type(*operands)
    return dtype if dtypes.is_float(dtype) else from_torch(None)


def computing(operand: Operand, dtype: DType) -> Value:
    """`operand` in the type that an operator whose result is `dtype` computes in."""
    if isinstance(operand, Value) and operand.rank:
        operand = ops.cast(operand, dtype)
    return tensor_of(operand, dtypes.arithmetic_dtype(dtype))


def converted(x: Value, dtype: DType) -> Value:
    """A cast as PyTorch's CPU does it. A float that a small integer cannot hold wraps, and one float8 saturates."""
    if x.dtype == dtype:
        return x
    if dtype == _SATURATING:
        return ops.cast(ops.clip(ops.cast(x, FLOAT32), *dtypes.finite_range(dtype)), dtype)
    if dtype == _POWER_OF_TWO:
        return _nearest_power_of_two(ops.cast(x, FLOAT32))
    wraps = dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and (dtype.itemsize < 4 or dtype.name == "uint32")
    return ops.cast(ops.cast(x, INT64) if wraps else x, dtype)


def _nearest_power_of_two(x: Value) -> Value:
    """Of the magnitude. A tie rounds up, but for the one between the two smallest."""
    fraction_bits, not_a_number = 23, 255
    bits = ops.minimum(ops.bitcast(x, INT32) & 0x7FFFFFFF, not_a_number << fraction_bits)
    half = (1 << (fraction_bits - 1)) - ops.cast(bits < 1 << fraction_bits, INT32)
    return ops.bitcast(ops.cast((bits + half) >> fraction_bits, UINT8), _POWER_OF_TWO)


def reinterpreted(x: Value, dtype: DType) -> Value:
    """The same bytes, little-endian, as `dtype`. The last axis grows or shrinks to fit."""
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return ops.bitcast(x, dtype)
    require(x.rank, f"self.dim() cannot be 0 to view {x.dtype} as {dtype} (different element sizes)")
    count, wide, last = max(old, new) // min(old, new), f"uint{8 * max(old, new)}", x.rank - 1
    bits, shifts = ops.bitcast(x, f"uint{8 * old}"), ops.constant(np.arange(count) * 8 * min(old, new), wide)
    if new < old:
        parts = ops.cast(bits[..., None] >> shifts, f"uint{8 * new}")
        return ops.bitcast(ops.reshape(parts, with_size(x.shape, last, x.shape[last] * count)), dtype)
    parts = ops.cast(ops.reshape(bits, [*x.shape[:last], x.shape[last] // count, count]), wide) << shifts
    return ops.bitcast(functools.reduce(operator.or_, (parts[..., each] for each in range(count))), dtype)


def stored(operand: Operand, dtype: DType) -> Value:
    """An operand that is to be stored as it is. Unlike a tensor, a number must fit `dtype`."""
    value = tensor_of(operand)
    if isinstance(operand, Value) or dtype in (BOOL, value.dtype) or value.dtype == BOOL:
        return tensor_of(value, dtype)
    low, high = dtypes.finite_range(dtype)
    if low == 0 and value.dtype == INT64:
        low = -high  # these wrap
    wide = ops.cast(value, FLOAT64)
    fits = (wide >= float(low)) & (wide <= float(high))
    if dtypes.is_float(dtype):
        fits = fits | ~(ops.absolute(wide) < np.inf)
    if dtype == FLOAT32 and not isinstance(operand, int | float):
        return ops.cast(value, dtype)  # too common to pay for a check at each run
    return provided(tensor_of(value, dtype), fits, f"value cannot be converted to type {dtype} without overflow")
