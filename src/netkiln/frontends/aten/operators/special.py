"""Special functions, from their series in float64."""

import math
from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.dtypes import float_type
from netkiln.frontends.aten.operators.arithmetic import apply
from netkiln.frontends.aten.operators.functions import in_float64, register_binary, register_unary
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.elementwise import LIBM
from netkiln.ops.numerics import copy_sign

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B(2), B(4), ...
_SHIFT = 12  # from here on, the series in Bernoulli numbers reach float64's precision
_erfc = LIBM["erfc"]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def _is_pole(x: Value) -> Value:
    return (x <= 0) & ops.equal(x, ops.floor(x))


def _tan_pi(x: Value) -> Value:
    return LIBM["tan"]((x - ops.rint(x)) * math.pi)


def _digamma(x: Value) -> Value:
    positive = ops.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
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
    series = _polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in range(8)])
    return ops.where(x > 25, series / (x * math.sqrt(math.pi)), ops.exp(x * x) * _erfc(x))


def _log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return ops.where(x < -1, ops.log(_erfcx(-t) / 2) - t * t, LIBM["log1p"](_erfc(t) / -2))


def _scaled_bessel(x: Value, order: int) -> Value:
    """The modified Bessel function of the first kind, times `exp(-abs(x))`."""
    size, asymptotic = ops.absolute(x), [1.0]
    for k in range(1, 20):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = _polynomial(1 / size, asymptotic) / ops.sqrt(size * math.tau)
    series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(40)]
    near = _polynomial(x * x / 4, series) * ops.exp(-size)
    return ops.where(size > 20, copy_sign(far, x), near * x / 2) if order else ops.where(size > 20, far, near)


def bessel(order: int) -> Callable[[Value], Value]:
    return lambda x: _scaled_bessel(x, order) * ops.exp(ops.absolute(x))


_UNARY: dict[str, Callable[[Value], Value]] = {
    "digamma": _digamma,
    "erfinv": lambda x: _inverse_erf(x, 1 - ops.absolute(x)),
    "i0": bessel(0),
    "special_entr": lambda x: ops.where(x < 0, -math.inf, ops.where(ops.equal(x, 0), 0, -x * ops.log(x))),
    "special_erfcx": _erfcx,
    "special_i0e": lambda x: _scaled_bessel(x, 0),
    "special_i1": bessel(1),
    "special_i1e": lambda x: _scaled_bessel(x, 1),
    "special_log_ndtr": _log_ndtr,
    "special_modified_bessel_i0": bessel(0),
    "special_modified_bessel_i1": bessel(1),
    "special_ndtri": lambda p: _inverse_erf(2 * p - 1, 2 * ops.minimum(p, 1 - p)) * math.sqrt(2),
}
for _name, _function in _UNARY.items():
    register_unary(_name, in_float64(_function))
register_binary("special_zeta", in_float64(_zeta))
