"""Functions that are a few primitives, but that are easy to get wrong at their edges."""

import math

from netkiln import ops
from netkiln.base import dtypes
from netkiln.ir import Value
from netkiln.ops.core import Axes
from netkiln.ops.elementwise import LIBM
from netkiln.ops.nn import widening


def is_finite(x: Value) -> Value:
    return ops.absolute(ops.cast(x, dtypes.arithmetic_dtype(x.dtype))) < math.inf


def truncate(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def bits_of(x: Value) -> Value:
    """A float's bits, as a signed integer."""
    return ops.bitcast(x, f"int{8 * x.dtype.itemsize}")


def sign_bit(x: Value) -> Value:
    return bits_of(x) < 0


def copy_sign(a: Value, b: Value) -> Value:
    return ops.where(sign_bit(b), -ops.absolute(a), ops.absolute(a))


def atan2(y: Value, x: Value) -> Value:
    up, across = ops.absolute(y), ops.absolute(x)
    slope = ops.where(ops.equal(up, across), ops.cast(up > 0, y.dtype), up / across)  # not 0 / 0, nor inf / inf
    angle = LIBM["atan"](slope)
    return copy_sign(ops.where(sign_bit(x), math.pi - angle, angle), y)


def hypot(a: Value, b: Value) -> Value:
    a, b = ops.absolute(a), ops.absolute(b)
    larger, smaller = ops.maximum(a, b), ops.minimum(a, b)
    ratio = ops.where(ops.equal(larger, 0), 0, smaller / larger)
    return ops.where(ops.equal(a, math.inf) | ops.equal(b, math.inf), math.inf, larger * ops.sqrt(ratio * ratio + 1))


def sign(x: Value) -> Value:
    """-1, 0 or 1. NaN gives 0."""
    return ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@widening
def floored_remainder(a: Value, b: Value) -> Value:
    """Python's `a % b`, which has the sign of `b`."""
    rest = ops.remainder(a, b)
    if dtypes.is_float(a.dtype):
        signed_zero = ops.where(b < 0, ops.constant(-0.0, a.dtype), 0.0)
        return ops.where(ops.equal(rest, 0), signed_zero, ops.where((rest < 0) ^ (b < 0), rest + b, rest))
    if not dtypes.is_signed(a.dtype):
        return rest
    return ops.where(ops.where(b < 0, rest > 0, rest < 0), rest + b, rest)


def floored_quotient(a: Value, b: Value) -> Value:
    """Python's `a // b`."""
    rest = ops.remainder(a, b)
    too_high = ops.cast(ops.where(b < 0, rest > 0, rest < 0), a.dtype)
    if not dtypes.is_float(a.dtype):
        return a / b - too_high
    # Flooring `a / b` would be wrong where the division rounds up to a whole number.
    quotient = ops.rint((a - rest) / b - too_high)
    return ops.where(ops.equal(b, 0), a / b, ops.where(ops.equal(quotient, 0), a / b * 0, quotient))


def log_sum_exp(x: Value, axes: Axes) -> Value:
    largest = ops.reduce_max(x, axes)
    shift = ops.where(is_finite(largest), largest, 0)
    return ops.log(ops.reduce_sum(ops.exp(x - shift), axes)) + shift


def box_muller(first: Value, second: Value) -> Value:
    """Standard normal numbers from two draws in [0, 1)."""
    return ops.sqrt(ops.log(1 - first) * -2) * ops.cos(second * math.tau)
