"""The classical orthogonal polynomials, by their recurrences in float64. Each element has a degree of its own."""

from collections.abc import Callable
from functools import partial

from netkiln import ops
from netkiln.frontends.aten.operators.functions import in_float64, register_binary
from netkiln.ir import Value
from netkiln.ops.numerics import is_finite, truncate

_First = Callable[[Value], Value]  # the polynomial of degree 1
_Step = Callable[[Value, Value, Value, Value], Value]  # that of degree k + 1 from x, k, and those of k and k - 1


def _recur(first: _First, step: _Step, x: Value, degree: Value) -> Value:
    """A negative degree gives 0."""
    shape = (x + degree).shape
    degree = ops.broadcast_to(ops.where(is_finite(degree), truncate(degree), -1), shape)

    def advance(trip: Value, latest: Value, previous: Value) -> tuple[Value, list[Value], list[Value]]:
        k = ops.cast(trip + 1, x.dtype)
        goes_on = (k < degree) & ~ops.is_nan(latest)
        return ops.reduce_max(goes_on), [ops.where(goes_on, step(x, k, latest, previous), latest), latest], []

    (result, _), _ = ops.loop(None, [ops.broadcast_to(first(x), shape), ops.full(shape, 1, x.dtype)], advance)
    return ops.where(degree < 0, 0, ops.where(degree < 1, 1, result))


def _chebyshev(first: _First, is_shifted: bool, x: Value, degree: Value) -> Value:
    return _recur(first, lambda x, k, a, b: 2 * x * a - b, 2 * x - 1 if is_shifted else x, degree)


_CHEBYSHEV: dict[str, _First] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
_OTHERS: dict[str, tuple[_First, _Step]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, a, b: 2 * (x * a - k * b)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, a, b: x * a - k * b),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, a, b: ((2 * k + 1 - x) * a - k * b) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, a, b: ((2 * k + 1) * x * a - k * b) / (k + 1)),
}
for _kind, _first in _CHEBYSHEV.items():
    register_binary(f"special_chebyshev_polynomial_{_kind}", in_float64(partial(_chebyshev, _first, False)))
    register_binary(f"special_shifted_chebyshev_polynomial_{_kind}", in_float64(partial(_chebyshev, _first, True)))
for _name, _recurrence in _OTHERS.items():
    register_binary(f"special_{_name}", in_float64(partial(_recur, *_recurrence)))
