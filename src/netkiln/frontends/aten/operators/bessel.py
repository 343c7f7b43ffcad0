"""Bessel's and Airy's functions in float64: power series near 0, and Hankel's expansions far from it.

The formulas are in chapters 9 and 10 of NIST's Digital Library of Mathematical Functions.
"""

import math
from collections.abc import Callable
from functools import partial

from netkiln import ops
from netkiln.frontends.aten.operators.functions import in_float64, polynomial, register_unary
from netkiln.ir import Value
from netkiln.ops.numerics import copy_sign

_EULER = 0.5772156649015329
_TERMS, _FAR_TERMS = 40, 20
_FAR = 12  # where the series of J and Y has lost as many digits as their expansion lacks
_NODES, _DECAY = 32, 40  # of the trapezoidal rule, which ends where its integrand has fallen to exp(-_DECAY)


def _hankel(order: float) -> list[float]:
    coefficients = [1.0]
    for k in range(1, _FAR_TERMS):
        coefficients.append(coefficients[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return coefficients


def _wave(x: Value, order: float, phase: float) -> Value:
    """The oscillation of a function of `order`, which lags `phase` behind a cosine."""
    coefficients, square = _hankel(order), -1 / (x * x)
    p, q = polynomial(square, coefficients[::2]), polynomial(square, coefficients[1::2]) / x
    return (p * ops.cos(x - phase) - q * ops.sin(x - phase)) * ops.sqrt(2 / math.pi / x)


def _series(x: Value, order: int, sign: int, weight: Callable[[int], float] = lambda k: 1) -> Value:
    """That of I with the sign 1, and that of J with -1."""
    terms = [weight(k) / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    total = polynomial(x * x * (sign / 4), terms)
    return total * x / 2 if order else total


def _logarithmic_series(x: Value, order: int, sign: int) -> Value:
    """What K and Y share."""

    def digammas(k: int) -> float:
        return sum(1 / n for last in (k, k + order) for n in range(1, last + 1)) / 2 - _EULER

    return ops.log(x / 2) * _series(x, order, sign) - _series(x, order, sign, digammas)


def _j(order: int, x: Value) -> Value:
    far = _wave(ops.absolute(x), order, math.pi * (2 * order + 1) / 4)
    return ops.where(ops.absolute(x) > _FAR, ops.where(x < 0, -far, far) if order else far, _series(x, order, -1))


def _y(order: int, x: Value) -> Value:
    near = (_logarithmic_series(x, order, -1) - (1 / x if order else 0)) * (2 / math.pi)
    far = _wave(x, order, math.pi * (2 * order + 3) / 4)
    return ops.where(x > _FAR, far, ops.where(ops.equal(x, 0), -math.inf, near))


def _scaled_i(order: int, x: Value) -> Value:
    """Times `exp(-abs(x))`."""
    size = ops.absolute(x)
    far = polynomial(-1 / size, _hankel(order)) / ops.sqrt(size * math.tau)
    return ops.where(size > 20, copy_sign(far, x) if order else far, _series(x, order, 1) * ops.exp(-size))


def modified_bessel(order: int, x: Value) -> Value:
    return _scaled_i(order, x) * ops.exp(ops.absolute(x))


def _scaled_k_integral(order: float, x: Value) -> Value:
    """`exp(x)` times K, as the integral of `exp(x - x cosh t) cosh(order t)`. It suits an `x` from about 2."""
    step = ops.log(2 + 2 * _DECAY / x) / _NODES  # a little over acosh(1 + _DECAY / x)
    half = ops.exp(step[..., None] * ((ops.cast(ops.iota(_NODES), x.dtype) + 0.5) / 2))
    sinh, power = (half - 1 / half) / 2, ops.exp(ops.log(half) * (2 * order))
    heights = ops.exp(x[..., None] * sinh * sinh * -2) * (power + 1 / power) / 2
    far = polynomial(1 / x, _hankel(order)) * ops.sqrt(math.pi / 2 / x)
    return ops.where(x > 25, far, ops.reduce_sum(heights, -1, keepdims=False) * step)


def _k(order: int, is_scaled: bool, x: Value) -> Value:
    shared = _logarithmic_series(x, order, 1)
    near, far = ops.where(ops.equal(x, 0), math.inf, 1 / x + shared if order else -shared), _scaled_k_integral(order, x)
    return ops.where(x > 2, far, near * ops.exp(x)) if is_scaled else ops.where(x > 2, far * ops.exp(-x), near)


def _airy(x: Value) -> Value:
    def series(first: int) -> Value:
        terms = [1.0]
        for k in range(1, _TERMS):
            terms.append(terms[-1] / ((3 * k + first) * (3 * k + first - 1)))
        return polynomial(x * x * x, terms)

    near = series(0) / (3 ** (2 / 3) * math.gamma(2 / 3)) - x * series(1) / (3 ** (1 / 3) * math.gamma(1 / 3))
    size = ops.absolute(x)
    zeta, factor = size * ops.sqrt(size) * (2 / 3), ops.sqrt(size / 3)
    falling = _scaled_k_integral(1 / 3, zeta) * ops.exp(-zeta) * factor / math.pi
    return ops.where(x > 2, falling, ops.where(x < -7, _wave(zeta, 1 / 3, math.pi / 4) * factor, near))


def _spherical_j0(x: Value) -> Value:
    return ops.where(ops.equal(x, 0), 1, ops.where(ops.equal(ops.absolute(x), math.inf), 0, ops.sin(x) / x))


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "i0": partial(modified_bessel, 0),
    "special_i1": partial(modified_bessel, 1),
    "special_airy_ai": _airy,
    "special_spherical_bessel_j0": _spherical_j0,
}
for _order in (0, 1):
    _FUNCTIONS |= {
        f"special_bessel_j{_order}": partial(_j, _order),
        f"special_bessel_y{_order}": partial(_y, _order),
        f"special_i{_order}e": partial(_scaled_i, _order),
        f"special_modified_bessel_i{_order}": partial(modified_bessel, _order),
        f"special_modified_bessel_k{_order}": partial(_k, _order, False),
        f"special_scaled_modified_bessel_k{_order}": partial(_k, _order, True),
    }
for _name, _function in _FUNCTIONS.items():
    register_unary(_name, in_float64(_function))
