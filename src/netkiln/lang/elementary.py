"""The rarer functions of C's math library, as vector arithmetic on those of `functions`.

For float32 their relative error is below 1e-6. The identities that avoid cancellation are those of fdlibm.
"""

import math
from collections.abc import Callable

from netkiln.base.dtypes import FLOAT32, FLOAT64
from netkiln.lang.expr import Expr, intrinsic, select
from netkiln.lang.functions import c_library, exp, expm1, half_exp, log, polynomial, tan

# Minimax fits of the relative error as x * P(x^2), lowest power first: up to 1 for atan, and up to 1/2 for asin.
_ATAN = [1.0, -0.333331527, 0.199937728, -0.142110549, 0.106660029, -0.0755221047, 0.0432118136, -0.0163678977]
_ATAN += [0.00292068436]
_ASIN = (1.0, 0.166667525, 0.0749529762, 0.0454703786, 0.0241795008, 0.0421663337)
_HUGE = 1e17  # from here on, adding 1 to a number's square changes nothing


def _with_sign(size: Expr, x: Expr) -> Expr:
    return intrinsic("copysign", size, x)


def _sqrt(x: Expr) -> Expr:
    return intrinsic("sqrt", x)


def log1p(x: Expr) -> Expr:
    rounded = x + 1.0
    lost = select((rounded > 0.0) & (rounded < math.inf), (x - (rounded - 1.0)) / rounded, 0.0)
    return select(rounded.equals(1.0), x, log(rounded) + lost)


def sinh(x: Expr) -> Expr:
    terms, half = 5 if x.dtype == FLOAT32 else 9, half_exp(abs(x))
    series = x * polynomial(x * x, [1 / math.factorial(2 * n + 1) for n in range(terms)])
    return select(abs(x) < 1.0, series, _with_sign(half - 0.25 / half, x))


def cosh(x: Expr) -> Expr:
    half = half_exp(abs(x))
    return half + 0.25 / half


def _log_of_sum(x: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`, where that is `log(2 * x)` for a huge `x`, whose `excess` may have overflowed."""
    return log1p(select(x > _HUGE, x, excess)) + select(x > _HUGE, x.k.constant(math.log(2), x.dtype), 0.0)


def asinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    return _with_sign(_log_of_sum(size, size + square / (1.0 + _sqrt(1.0 + square))), x)


def acosh(x: Expr) -> Expr:
    above = x - 1.0
    return select(x < 1.0, math.nan, _log_of_sum(x, above + _sqrt(above * (x + 1.0))))


def atanh(x: Expr) -> Expr:
    size = abs(x)
    return select(size > 1.0, math.nan, _with_sign(0.5 * log1p((size + size) / (1.0 - size)), x))


def atan(x: Expr) -> Expr:
    if x.dtype != FLOAT32:
        return c_library("atan", x)
    is_steep = abs(x) > 1.0
    slope = select(is_steep, 1.0 / abs(x), abs(x))
    angle = slope * polynomial(slope * slope, _ATAN)
    return _with_sign(select(is_steep, math.pi / 2 - angle, angle), x)


def _small_arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Whether `abs(x)` is above 1/2, and then half its arccosine, or else its arcsine."""
    is_large = abs(x) > 0.5
    square = select(is_large, (1.0 - abs(x)) * 0.5, x * x)
    return is_large, select(is_large, _sqrt(square), abs(x)) * polynomial(square, _ASIN)


def asin(x: Expr) -> Expr:
    if x.dtype != FLOAT32:
        return c_library("asin", x)
    is_large, angle = _small_arcsine(x)
    return _with_sign(select(is_large, math.pi / 2 - 2.0 * angle, angle), x)


def acos(x: Expr) -> Expr:
    if x.dtype != FLOAT32:
        return c_library("acos", x)
    is_large, angle = _small_arcsine(x)
    return select(is_large, select(x < 0.0, math.pi - 2.0 * angle, 2.0 * angle), math.pi / 2 - _with_sign(angle, x))


def power(base: Expr, exponent: Expr) -> Expr:
    """In float64, whose spare digits absorb the error of the logarithm, as the exponent magnifies it."""
    if base.dtype != FLOAT32 or base.lanes == 1:
        return intrinsic("pow", base, exponent)
    size = exp(exponent.to(FLOAT64) * log(abs(base).to(FLOAT64))).to(FLOAT32)
    size = select(exponent.equals(0.0) | base.equals(1.0), 1.0, size)
    size = select(base.equals(-1.0) & abs(exponent).equals(math.inf), 1.0, size)
    is_whole, is_even = (intrinsic("floor", each).equals(each) for each in (exponent, exponent * 0.5))
    has_no_root = (base < 0.0) & (base > -math.inf) & ~is_whole
    return select(has_no_root, math.nan, select(is_whole & ~is_even, _with_sign(size, base), size))


BY_NAME: dict[str, Callable[[Expr], Expr]] = {
    each.__name__: each for each in (acos, acosh, asin, asinh, atan, atanh, cosh, expm1, log1p, sinh, tan)
}
