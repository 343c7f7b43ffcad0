"""Mathematical functions of scalars and vectors.

For float32 they are polynomials, with a relative error below 5e-7. For float64 it is below 1e-15, and `erf` and the
trigonometric functions call the C library. NaN and the infinities behave as they do there.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from netkiln.base.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from netkiln.lang.expr import Expr, Number, greater_of, intrinsic, lesser_of, multiply_add, select

# Minimax fits of the relative error, lowest power first. Those of tanh and erf are x * P(x^2) / Q(x^2).
_EXP = (1.0, 0.999999706, 0.499991481, 0.166676377, 0.0418981185, 0.00829028867)
_TANH_P = (1.0, 0.13381027, 0.00349558972, 2.06091069e-05, 1.33546922e-08)
_TANH_Q = (1.0, 0.467143426, 0.0258769884, 0.000328563735, 7.77657158e-07)
_ERF_P = (1.12837915, 0.189667515, 0.0526681765, 0.00373837633, 0.000285062991, 2.06646945e-06)
_ERF_Q = (1.0, 0.50142124, 0.113819246, 0.0149143376, 0.00115738371, 3.82700227e-05)

_TAYLOR = tuple(1 / math.factorial(n) for n in range(14))

_QUARTER_TURN_HIGH = 1.57079632673412561417  # has few bits, so that its product with a count of turns is exact
_QUARTER_TURN_LOW = 6.07710050650619224932e-11


class _Form(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int
    exp_range: tuple[float, float]  # beyond which it gives 0, and half of it infinity
    ln2_high: float  # has few bits, so that its product with an exponent is exact
    ln2_low: float
    log_terms: int


_FORMS = {
    FLOAT32: _Form(INT32, 23, 127, (-104.0, 90.0), 0.693359375, math.log(2) - 0.693359375, 5),
    FLOAT64: _Form(INT64, 52, 1023, (-746.0, 711.0), 6.93147180369123816490e-01, 1.90821492927058770002e-10, 11),
}


def c_library(name: str, x: Expr) -> Expr:
    """Always in float64: some of the float32 functions that zig links are wrong, such as `sinf` on s390x."""
    return x.map_lanes(lambda lane: x.k.call(name, lane.to(FLOAT64), returns=FLOAT64).to(x.dtype))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Number = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    assert isinstance(result, Expr)
    return result


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`rest` near 0 and the integer `n`, such that `exp(x) = exp(rest) * 2**n`."""
    form = _FORMS[x.dtype]
    rounder = x.k.constant(1.5 * 2**form.fraction_bits, x.dtype)  # adding it leaves the nearest integer in the low bits
    shifted = multiply_add(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    rest = multiply_add(n, -form.ln2_low, multiply_add(n, -form.ln2_high, x))
    return rest, shifted.bits_as(form.integer) - rounder.bits_as(form.integer)


def _two_to(n: Expr, dtype: DType) -> Expr:
    return ((n + _FORMS[dtype].bias) << _FORMS[dtype].fraction_bits).bits_as(dtype)


def _exp_times_two_to(x: Expr, power: int) -> Expr:
    low, high = _FORMS[x.dtype].exp_range
    rest, n = _exp_parts(lesser_of(greater_of(x, low), high))
    form = _FORMS[x.dtype]
    both = n + (power + 2 * form.bias)  # the exponents of two steps, which reach both the denormals and infinity
    first = (both >> 1) << form.fraction_bits
    mantissa = polynomial(rest, _EXP if x.dtype == FLOAT32 else _TAYLOR)
    return mantissa * first.bits_as(x.dtype) * ((both << form.fraction_bits) - first).bits_as(x.dtype)


def exp(x: Expr) -> Expr:
    return _exp_times_two_to(x, 0)


def half_exp(x: Expr) -> Expr:
    """It overflows later than `exp`."""
    return _exp_times_two_to(x, -1)


def exp_of_nonpositive(x: Expr) -> Expr:
    """A shorter `exp` for softmax. It gives 0 in place of denormals, which are slow on many CPUs."""
    if x.dtype != FLOAT32:
        return exp(x)
    rest, n = _exp_parts(greater_of(x, -80.0))
    return select(x < -80.0, 0.0, polynomial(rest, _EXP) * _two_to(n, FLOAT32))


def expm1(x: Expr) -> Expr:
    rest, n = _exp_parts(lesser_of(greater_of(x, -40.0), _FORMS[x.dtype].exp_range[1] - 1))
    series = multiply_add(rest * rest, polynomial(rest, _TAYLOR[2 : 8 if x.dtype == FLOAT32 else None]), rest)
    half_scale = _two_to(n - 1, x.dtype)
    return select(
        n.equals(0), select(x.equals(0.0), x, series), multiply_add(half_scale, series, half_scale - 0.5) * 2.0
    )


def log(x: Expr) -> Expr:
    form = _FORMS[x.dtype]
    denormal, lift = x < 2.0 ** (1 - form.bias), form.fraction_bits + 1
    bits = select(denormal, x * 2.0**lift, x).bits_as(form.integer)
    n = (bits - x.k.constant(math.sqrt(0.5), x.dtype).bits_as(form.integer)) >> form.fraction_bits
    mantissa = (bits - (n << form.fraction_bits)).bits_as(x.dtype)  # from sqrt(1/2) to sqrt(2)
    exponent = select(denormal, n - lift, n).to(INT32).to(x.dtype)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(form.log_terms)])
    result = multiply_add(exponent, form.ln2_high, multiply_add(exponent, form.ln2_low, series))
    special = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def _saturating(x: Expr, reach: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """An odd function that is exactly 1 from `reach` on."""
    near = lesser_of(abs(x), reach)
    square = near * near
    ratio = near * polynomial(square, numerator) / polynomial(square, denominator)
    return intrinsic("copysign", select(near >= reach, 1.0, lesser_of(ratio, 1.0)), x)


def tanh(x: Expr) -> Expr:
    if x.dtype == FLOAT32:
        return _saturating(x, 9.0, _TANH_P, _TANH_Q)
    below_one = expm1(abs(x) * -2.0)
    return intrinsic("copysign", below_one / (below_one + 2.0), x)


def erf(x: Expr) -> Expr:
    return _saturating(x, 3.9, _ERF_P, _ERF_Q) if x.dtype == FLOAT32 else c_library("erf", x)


def _quarter_turns(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The nearest number of them, and the sine and the cosine of the rest."""
    wide, rounder = x.to(FLOAT64), 1.5 * 2**52
    shifted = multiply_add(wide, 2 / math.pi, rounder)
    n = shifted - rounder
    rest = multiply_add(n, -_QUARTER_TURN_LOW, multiply_add(n, -_QUARTER_TURN_HIGH, wide)).to(FLOAT32)
    odd, even = ([(-1) ** n / math.factorial(2 * n + first) for n in range(5)] for first in (1, 0))
    return shifted.bits_as(INT64).to(INT32), rest * polynomial(rest * rest, odd), polynomial(rest * rest, even)


def _unless_far(name: str, x: Expr, near: Expr) -> Expr:
    result, is_far = x.k.variable(near), abs(x) > 1e6
    with x.k.when(is_far.fold_lanes(operator.or_), likely=False):
        result.value = select(is_far, c_library(name, x), result.value)
    return result.value


def _sine(name: str, x: Expr, more_turns: int) -> Expr:
    """The sine of `x` and some quarter turns."""
    if x.dtype != FLOAT32:
        return c_library(name, x)
    turns, sine, cosine = _quarter_turns(x)
    size = select(((turns + more_turns) & 1).equals(0), sine, cosine)
    return _unless_far(name, x, select(((turns + more_turns) & 2).equals(0), size, -size))


def tan(x: Expr) -> Expr:
    if x.dtype != FLOAT32:
        return c_library("tan", x)
    turns, sine, cosine = _quarter_turns(x)
    is_even = (turns & 1).equals(0)
    return _unless_far("tan", x, select(is_even, sine, -cosine) / select(is_even, cosine, sine))


def sin(x: Expr) -> Expr:
    return _sine("sin", x, 0)


def cos(x: Expr) -> Expr:
    return _sine("cos", x, 1)
