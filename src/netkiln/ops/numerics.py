"""Functions that are a few primitives, but that are easy to get wrong at their edges."""

import math

from netkiln.base import dtypes
from netkiln.ir import Value
from netkiln.ops.core import Axes, constant
from netkiln.ops.elementwise import (
    LIBM,
    absolute,
    bitcast,
    cast,
    ceil,
    cos,
    equal,
    exp,
    floor,
    log,
    remainder,
    rint,
    sqrt,
    where,
)
from netkiln.ops.nn import widening
from netkiln.ops.reduction import reduce_max, reduce_sum


def is_finite(x: Value) -> Value:
    return absolute(cast(x, dtypes.arithmetic_dtype(x.dtype))) < math.inf


def truncate(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x))


def bits_of(x: Value) -> Value:
    """A float's bits, as a signed integer."""
    return bitcast(x, f"int{8 * x.dtype.itemsize}")


def sign_bit(x: Value) -> Value:
    return bits_of(x) < 0


def copy_sign(a: Value, b: Value) -> Value:
    return where(sign_bit(b), -absolute(a), absolute(a))


def atan2(y: Value, x: Value) -> Value:
    up, across = absolute(y), absolute(x)
    slope = where(equal(up, across), cast(up > 0, y.dtype), up / across)  # not 0 / 0, nor inf / inf
    angle = LIBM["atan"](slope)
    return copy_sign(where(sign_bit(x), math.pi - angle, angle), y)


def sign(x: Value) -> Value:
    """-1, 0 or 1. NaN gives 0."""
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@widening
def floored_remainder(a: Value, b: Value) -> Value:
    """Python's `a % b`, which has the sign of `b`."""
    rest = remainder(a, b)
    if dtypes.is_float(a.dtype):
        signed_zero = where(b < 0, constant(-0.0, a.dtype), 0.0)
        return where(equal(rest, 0), signed_zero, where((rest < 0) ^ (b < 0), rest + b, rest))
    if not dtypes.is_signed(a.dtype):
        return rest
    return where(where(b < 0, rest > 0, rest < 0), rest + b, rest)


def floored_quotient(a: Value, b: Value) -> Value:
    """Python's `a // b`."""
    rest = remainder(a, b)
    too_high = cast(where(b < 0, rest > 0, rest < 0), a.dtype)
    if not dtypes.is_float(a.dtype):
        return a / b - too_high
    # Flooring `a / b` would be wrong where the division rounds up to a whole number.
    quotient = rint((a - rest) / b - too_high)
    return where(equal(b, 0), a / b, where(equal(quotient, 0), a / b * 0, quotient))


def log_sum_exp(x: Value, axes: Axes) -> Value:
    largest = reduce_max(x, axes)
    shift = where(is_finite(largest), largest, 0)
    return log(reduce_sum(exp(x - shift), axes)) + shift


def box_muller(first: Value, second: Value) -> Value:
    """Standard normal numbers from two draws in [0, 1)."""
    return sqrt(log(1 - first) * -2) * cos(second * math.tau)
