"""Elementary functions and rounding."""

import math
import operator
from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, FLOAT64, INT32, INT64
from netkiln.frontends.aten.arguments import floats_only, require, same_type
from netkiln.frontends.aten.dtypes import Operand, float_type
from netkiln.frontends.aten.operators.arithmetic import apply
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.elementwise import LIBM
from netkiln.ops.numerics import atan2, bits_of, copy_sign, hypot, is_finite, sign, truncate


def register_unary(name: str, function: Callable[[Value], Value]) -> None:
    """For a function that turns integers into floats."""

    @aten_op(name)
    def lowering(x: Operand) -> Value:
        return apply(function, float_type(x), x)


def register_binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    @aten_op(name)
    def lowering(a: Operand, b: Operand) -> Value:
        return apply(function, float_type(a, b), a, b)


def in_float64(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *values: function(*(ops.cast(value, FLOAT64) for value in values))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def _sinc(x: Value) -> Value:
    return ops.where(ops.equal(x, 0), 1, ops.sin(x * math.pi) / (x * math.pi))


_UNARY: dict[str, Callable[[Value], Value]] = {
    **LIBM,
    **{op.name: op for op in (ops.cos, ops.erf, ops.exp, ops.log, ops.sin, ops.sqrt, ops.tanh)},
    "angle": lambda x: ops.where(ops.is_nan(x), x, ops.cast(x < 0, x.dtype) * math.pi),
    "deg2rad": lambda x: x * (math.pi / 180),
    "exp2": lambda x: 2.0**x,
    "log10": in_float64(lambda x: ops.log(x) / math.log(10)),
    "log2": in_float64(lambda x: ops.log(x) / math.log(2)),
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": ops.rsqrt,
    "sigmoid": ops.sigmoid,
    "sinc": _sinc,
}


def log_add_exp(a: Value, b: Value, unit: float = 1) -> Value:
    """In the base whose logarithm is `unit`."""
    gap = ops.where(ops.equal(a, b), 0, ops.absolute(a - b))
    return ops.maximum(a, b) + LIBM["log1p"](ops.exp(gap * -unit)) / unit


def _times_logarithm(logarithm: Callable[[Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: ops.where(ops.equal(x, 0) & ~ops.is_nan(y), 0, x * logarithm(y))


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "atan2": atan2,
    "copysign": copy_sign,
    "hypot": hypot,
    "logaddexp": log_add_exp,
    "logaddexp2": lambda a, b: log_add_exp(a, b, math.log(2)),
    "special_xlog1py": _times_logarithm(LIBM["log1p"]),
    "xlogy": _times_logarithm(ops.log),
}

for _name, _unary in _UNARY.items():
    register_unary(_name, _unary)
for _name, _binary in _BINARY.items():
    register_binary(_name, _binary)


def _register_rounding(name: str, function: Callable[[Value], Value]) -> None:
    @aten_op(name)
    def lowering(x: Value) -> Value:
        require(x.dtype != BOOL, "cannot round bools")
        return function(x) if dtypes.is_float(x.dtype) else x


_register_rounding("ceil", ops.ceil)
_register_rounding("floor", ops.floor)
_register_rounding("round.default", ops.rint)
_register_rounding("trunc", truncate)


@aten_op("round.decimals")
def round_to_decimals(x: Value, *, decimals: int) -> Value:
    floats_only(x)
    scale = 10.0 ** min(abs(decimals), 308)
    return apply(lambda x: ops.rint(x * scale) / scale if decimals >= 0 else ops.rint(x / scale) * scale, x.dtype, x)


@aten_op("frac")
def frac(x: Value) -> Value:
    return x - truncate(x)


aten_op("abs", "prims::abs")(ops.absolute)
aten_op("neg", "prims::neg")(operator.neg)


@aten_op("sign", "sgn")
def signum(x: Value) -> Value:
    return x if x.dtype == BOOL else sign(x)


@aten_op("logit")
def logit(x: Value, eps: float | None = None) -> Value:
    def log_odds(p: Value) -> Value:
        if eps is not None and eps >= 0:
            p = ops.where(p < eps, eps, ops.where(p > 1 - eps, 1 - eps, p))
        return ops.log(p / (1 - p))

    return apply(log_odds, float_type(x), x)


@aten_op("nextafter")
def nextafter(x: Value, towards: Value) -> Value:
    same_type(x, towards)
    floats_only(x)
    bits = bits_of(x)
    moved = ops.bitcast(ops.where((towards > x) ^ (x < 0), bits + 1, bits - 1), x.dtype)
    tiniest = ops.bitcast(ops.constant(1, bits.dtype), x.dtype)
    result = ops.where(ops.equal(x, 0), ops.where(towards < 0, -tiniest, tiniest), moved)
    return ops.where(ops.is_nan(x), x, ops.where(ops.is_nan(towards) | ops.equal(x, towards), towards, result))


@aten_op("frexp")
def frexp(x: Value) -> tuple[Value, Value]:
    floats_only(x)
    wide = ops.cast(x, FLOAT64)
    is_tiny = ops.absolute(wide) < 2.0**-1000  # denormal numbers have no exponent to read
    bits, field = bits_of(ops.where(is_tiny, wide * 2.0**100, wide)), 0x7FF << 52
    exponent = ((bits & field) >> 52) - 1022 - ops.cast(is_tiny, INT64) * 100
    mantissa = ops.cast(ops.bitcast((bits & ~field) | (1022 << 52), FLOAT64), x.dtype)
    is_usual = is_finite(wide) & ~ops.equal(wide, 0)
    return ops.where(is_usual, mantissa, x), ops.where(is_usual, ops.cast(exponent, INT32), 0)
