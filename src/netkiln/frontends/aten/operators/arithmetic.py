"""Arithmetic on two or three operands, with PyTorch's type promotion."""

import math
import operator
from collections.abc import Callable
from functools import partial

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, FLOAT64, DType
from netkiln.frontends.aten.arguments import floats_only, require
from netkiln.frontends.aten.dtypes import Operand, Scalar, computing, float_type, kind_of, result_type, tensor_of
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.core import as_array
from netkiln.ops.dynamic import provided
from netkiln.ops.numerics import floored_quotient, floored_remainder, truncate


def plus(a: Value, b: Value) -> Value:
    return a | b if a.dtype == BOOL else a + b


def times(a: Value, b: Value) -> Value:
    return a & b if a.dtype == BOOL else a * b


def scaled(x: Value, factor: Scalar) -> Value:
    return x if factor == 1 else times(x, tensor_of(factor, x.dtype))


def apply(function: Callable[..., Value], dtype: DType, *operands: Operand) -> Value:
    """`function` of the operands, computed as for a result of `dtype`."""
    return ops.cast(function(*(computing(operand, dtype) for operand in operands)), dtype)


def _sum_type(a: Operand, b: Operand, alpha: Scalar) -> DType:
    dtype = result_type(a, b)
    fits = dtypes.is_float(dtype) or not dtypes.is_float(tensor_of(alpha).dtype)
    require(fits, "For integral input tensors, argument alpha must not be a floating point number.")
    return dtype


@aten_op("add", "prims::add")
def add(a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    return apply(lambda x, y: plus(x, scaled(y, alpha)), _sum_type(a, b, alpha), a, b)


@aten_op("sub", "prims::sub")
def sub(a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    require(BOOL not in (result_type(a), result_type(b)), "Subtraction with a bool tensor is not supported.")
    return apply(lambda x, y: x - scaled(y, alpha), _sum_type(a, b, alpha), a, b)


@aten_op("rsub")
def rsub(a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    return sub(b, a, alpha)


def _promoting(function: Callable[[Value, Value], Value], a: Operand, b: Operand) -> Value:
    return apply(function, result_type(a, b), a, b)


aten_op("mul", "prims::mul")(partial(_promoting, times))
aten_op("maximum", "prims::maximum", "clamp_min")(partial(_promoting, ops.maximum))
aten_op("minimum", "prims::minimum", "clamp_max")(partial(_promoting, ops.minimum))
aten_op("fmax")(partial(_promoting, lambda x, y: ops.where(ops.is_nan(y) | (x > y), x, y)))
aten_op("fmin")(partial(_promoting, lambda x, y: ops.where(ops.is_nan(y) | (x < y), x, y)))


def _dividing(function: Callable[[Value, Value], Value], a: Operand, b: Operand) -> Value:
    dtype = result_type(a, b)
    require(dtype != BOOL, "cannot divide bools")
    result = apply(function, dtype, a, b)
    if dtypes.is_float(dtype):
        return result
    divisor = tensor_of(b, dtype)
    known = as_array(divisor)
    if known is not None and known.all():
        return result
    return provided(result, ops.broadcast_to(~ops.equal(divisor, 0), result.shape), "ZeroDivisionError")


def _truncated_quotient(a: Value, b: Value) -> Value:
    return truncate(a / b) if dtypes.is_float(a.dtype) else a / b


@aten_op("div", "true_divide")
def div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return apply(operator.truediv, float_type(a, b), a, b)
    require(rounding_mode in ("trunc", "floor"), f"rounding_mode is '{rounding_mode}', not None, 'trunc' or 'floor'")
    return _dividing(floored_quotient if rounding_mode == "floor" else _truncated_quotient, a, b)


@aten_op("floor_divide")
def floor_divide(a: Operand, b: Operand) -> Value:
    return _dividing(floored_quotient, a, b)


aten_op("remainder", "prims::remainder")(partial(_dividing, floored_remainder))
aten_op("fmod", "prims::fmod")(partial(_dividing, ops.remainder))


_POWERS: dict[object, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ops.sqrt,
    -0.5: ops.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def raised(x: Value, exponent: float) -> Value:
    return _POWERS[exponent](x) if exponent in _POWERS else x ** tensor_of(exponent, x.dtype)


@aten_op("pow.Tensor_Scalar")
def pow_by_number(x: Value, exponent: float) -> Value:
    """The exponent is not `Scalar`, since the usual ones have much faster forms."""
    if not isinstance(exponent, int | float):
        return power(x, exponent)
    dtype = result_type(x, exponent)
    require(exponent >= 0 or dtypes.is_float(dtype), "Integers to negative integer powers are not allowed.")
    return power(x, exponent) if dtype == BOOL else apply(lambda base: raised(base, exponent), dtype, x)


@aten_op("square")
def square(x: Value) -> Value:
    return pow_by_number(x, 2)


@aten_op("pow", "prims::pow")
def power(a: Operand, b: Operand) -> Value:
    dtype = result_type(a, b)
    return apply((lambda x, y: x | ~y) if dtype == BOOL else operator.pow, dtype, a, b)


@aten_op("ldexp")
def ldexp(x: Operand, exponent: Operand) -> Value:
    return ops.cast(tensor_of(x, FLOAT64) * 2.0 ** tensor_of(exponent, FLOAT64), float_type(x, exponent))


@aten_op("addcmul")
def addcmul(x: Operand, a: Operand, b: Operand, *, value: Scalar = 1) -> Value:
    return apply(lambda x, a, b: x + scaled(a, value) * b, result_type(x, a, b), x, a, b)


@aten_op("addcdiv")
def addcdiv(x: Operand, a: Operand, b: Operand, *, value: Scalar = 1) -> Value:
    require(kind_of(result_type(a, b)) == 2, "Integer division with addcdiv is not supported")
    return apply(lambda x, a, b: x + scaled(a, value) / b, result_type(x, a, b), x, a, b)


@aten_op("lerp")
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    def from_nearer_end(a: Value, b: Value, w: Value) -> Value:
        return ops.where(ops.absolute(w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w))

    floats_only(start)
    return apply(from_nearer_end, result_type(start, end, weight), start, end, weight)


@aten_op("clamp")
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    if low is not None and high is not None:
        return apply(ops.clip, result_type(x, low, high), x, low, high)
    if low is not None:
        return _promoting(ops.maximum, x, low)
    require(high is not None, "At least one of 'min' or 'max' must not be None")
    return _promoting(ops.minimum, x, math.inf if high is None else high)
