"""Special functions, from their series in float64."""

import math
from collections.abc import Callable
from functools import partial

from netkiln import ops
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.dtypes import float_type
from netkiln.frontends.aten.operators.arithmetic import apply
from netkiln.frontends.aten.operators.functions import in_float64, polynomial, register_binary, register_unary
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.elementwise import LIBM
from netkiln.ops.numerics import copy_sign

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B(2), B(4), ...
_SHIFT = 12  # from here on, the series in Bernoulli numbers reach float64's precision
_EPSILON, _MOST_TERMS = 1e-15, 2**20  # an incomplete gamma function takes some times the root of `a`
_erfc = LIBM["erfc"]


def _is_pole(x: Value) -> Value:
    return (x <= 0) & ops.equal(x, ops.floor(x))


def _tan_pi(x: Value) -> Value:
    return LIBM["tan"]((x - ops.rint(x)) * math.pi)


def _digamma(x: Value) -> Value:
    positive = ops.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    result = ops.log(far) - 0.5 / far - series
    for step in range(_SHIFT):
        result = result - 1 / (positive + step)
    reflected = ops.where(_is_pole(x), math.nan, result - math.pi / _tan_pi(x))
    return ops.where(x < 0, reflected, ops.where(ops.equal(x, 0), -1 / x, result))


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """The Euler-Maclaurin formula."""
    far = q + _SHIFT
    term = far**-s
    total = term * (far / (s - 1) + 0.5)
    term = term * s / far
    for k, b in enumerate(_BERNOULLI, 1):
        total = total + term * (b / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    for step in range(_SHIFT):
        total = total + (q + step) ** -s
    return total


def _zeta(s: Value, q: Value) -> Value:
    """Hurwitz's. Below 0, the negative terms are the difference of two more such sums."""
    fraction = q - ops.floor(q)
    negative_terms = (-1.0) ** s * (_zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - q))
    total = _zeta_of_positive(s, ops.where(q < 0, fraction, q)) + ops.where(q < 0, negative_terms, 0)
    return ops.where(s < 1, math.nan, ops.where(ops.equal(s, 1) | _is_pole(q), math.inf, total))


@aten_op("polygamma")
def polygamma(n: int, x: Value) -> Value:
    def derivative(x: Value) -> Value:
        return _zeta(ops.constant(n + 1, x.dtype), x) * float((-1) ** (n + 1) * math.factorial(n))

    require(0 <= n <= 170, "polygamma(n, x) takes an n from 0 to 170")
    return apply(in_float64(derivative if n else _digamma), float_type(x), x)


@aten_op("mvlgamma")
def mvlgamma(x: Value, p: int) -> Value:
    def of_order(x: Value) -> Value:
        terms = LIBM["lgamma"](x[..., None] - ops.cast(ops.iota(p), x.dtype) / 2)
        return ops.reduce_sum(terms, -1, keepdims=False) + p * (p - 1) / 4 * math.log(math.pi)

    require(p >= 1, "p has to be greater than or equal to 1")
    return apply(of_order, float_type(x), x)


def _inverse_erf(x: Value, rest: Value) -> Value:
    """`rest` is `1 - abs(x)`, which a caller may know more exactly. Halley's method, from Winitzki's estimate."""
    size, logarithm = ops.absolute(x), ops.log(rest * (2 - rest))
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    y = ops.sqrt(ops.relu(ops.sqrt(middle * middle - logarithm / 0.147) - middle))
    for _ in range(4):
        miss = ops.where(size < 0.5, ops.erf(y) - size, rest - _erfc(y))
        y = y - miss / (ops.exp(-y * y) * (2 / math.sqrt(math.pi)) + y * miss)
    return copy_sign(ops.where(ops.equal(rest, 0), math.inf, y), x)


def _erfcx(x: Value) -> Value:
    series = polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in range(8)])
    return ops.where(x > 25, series / (x * math.sqrt(math.pi)), ops.exp(x * x) * _erfc(x))


def _log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return ops.where(x < -1, ops.log(_erfcx(-t) / 2) - t * t, LIBM["log1p"](_erfc(t) / -2))


def _incomplete_gamma(is_upper: bool, a: Value, x: Value) -> Value:
    """Regularised. Below `a + 1` a series gives the lower part, and above it Lentz's method gives the upper."""
    is_low, shape = x < a + 1, (a + x).shape

    def refine(trip: Value, *state: Value) -> tuple[Value, list[Value], list[Value]]:
        (term, total, c, d, fraction), n = state, ops.cast(trip + 1, x.dtype)
        numerator, denominator = n * (a - n), x + 1 - a + 2 * n
        term, c, d = term * x / (a + n), denominator + numerator / c, 1 / (denominator + numerator * d)
        change = ops.absolute(ops.where(is_low, term / total, c * d - 1))
        return ops.reduce_max(change > _EPSILON), [term, total + term, c, d, fraction * c * d], []

    first = [1 / a, 1 / a, ops.constant(math.inf, x.dtype), 1 / (x + 1 - a), 1 / (x + 1 - a)]
    (_, total, _, _, fraction), _ = ops.loop(_MOST_TERMS, [ops.broadcast_to(each, shape) for each in first], refine)
    part = ops.exp(a * ops.log(x) - x - LIBM["lgamma"](a)) * ops.where(is_low, total, fraction)
    is_none, is_all = ops.equal(x, 0) | ops.equal(a, math.inf), ops.equal(a, 0) | ops.equal(x, math.inf)
    result = ops.where(is_low ^ is_upper, part, 1 - part)
    result = ops.where(is_none, float(is_upper), ops.where(is_all, float(not is_upper), result))
    return ops.where((a >= 0) & (x >= 0) & ~(is_none & is_all), result, math.nan)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "digamma": _digamma,
    "erfinv": lambda x: _inverse_erf(x, 1 - ops.absolute(x)),
    "special_entr": lambda x: ops.where(x < 0, -math.inf, ops.where(ops.equal(x, 0), 0, -x * ops.log(x))),
    "special_erfcx": _erfcx,
    "special_log_ndtr": _log_ndtr,
    "special_ndtri": lambda p: _inverse_erf(2 * p - 1, 2 * ops.minimum(p, 1 - p)) * math.sqrt(2),
}
for _name, _function in _UNARY.items():
    register_unary(_name, in_float64(_function))
register_binary("special_zeta", in_float64(_zeta))
register_binary("igamma", in_float64(partial(_incomplete_gamma, False)))
register_binary("igammac", in_float64(partial(_incomplete_gamma, True)))
