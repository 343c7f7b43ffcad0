"""Arithmetic, comparisons and logic, element by element."""

import functools
import math
import operator
from collections.abc import Callable

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.onnx.operators.choices import choose
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value
from netkiln.ops.core import as_array, as_sizes
from netkiln.ops.elementwise import LIBM, bitwise_and, bitwise_not
from netkiln.ops.nn import widening
from netkiln.ops.numerics import floored_remainder, sign


def _register_unary(name: str, since: int, function: Callable[[Value], Value]) -> None:
    @onnx_op(since, name=name)
    def convert(x: Value) -> Value:
        return function(x)


def _register_binary(name: str, since: int, function: Callable[[Value, Value], Value]) -> None:
    @onnx_op(since, name=name)
    def convert(a: Value, b: Value) -> Value:
        return function(a, b)


_UNARY: list[tuple[str, int, Callable[[Value], Value]]] = [
    ("Abs", 1, ops.absolute),
    ("Acos", 7, LIBM["acos"]),
    ("Acosh", 9, LIBM["acosh"]),
    ("Asin", 7, LIBM["asin"]),
    ("Asinh", 9, LIBM["asinh"]),
    ("Atan", 7, LIBM["atan"]),
    ("Atanh", 9, LIBM["atanh"]),
    ("BitwiseNot", 18, bitwise_not),
    ("Ceil", 1, ops.ceil),
    ("Cos", 7, ops.cos),
    ("Cosh", 9, LIBM["cosh"]),
    ("Exp", 1, ops.exp),
    ("Expm1", 29, LIBM["expm1"]),
    ("Floor", 1, ops.floor),
    ("IsNaN", 9, ops.is_nan),
    ("Log", 1, ops.log),
    ("Log1p", 29, LIBM["log1p"]),
    ("Neg", 1, operator.neg),
    ("Reciprocal", 1, lambda x: 1 / x),
    ("Round", 11, ops.rint),
    ("Sin", 7, ops.sin),
    ("Sinh", 9, LIBM["sinh"]),
    ("Sqrt", 1, ops.sqrt),
    ("Tan", 7, LIBM["tan"]),
    ("Tanh", 1, ops.tanh),
]
_BINARY: list[tuple[str, int, Callable[[Value, Value], Value]]] = [
    ("Add", 1, operator.add),
    ("BitwiseAnd", 18, bitwise_and),
    ("BitwiseOr", 18, operator.or_),
    ("BitwiseXor", 18, operator.xor),
    ("Div", 1, operator.truediv),
    ("Equal", 1, ops.equal),
    ("Greater", 1, operator.gt),
    ("GreaterOrEqual", 12, operator.ge),
    ("Less", 1, operator.lt),
    ("LessOrEqual", 12, operator.le),
    ("Mul", 1, operator.mul),
    ("Sub", 1, operator.sub),
    ("Xor", 1, operator.xor),
]
for _unary in _UNARY:
    _register_unary(*_unary)
for _binary in _BINARY:
    _register_binary(*_binary)


def _on_sizes(*values: Value) -> bool:
    """Whether these are conditions on sizes, which stay symbolic under `equal`, `minimum` and `maximum`."""
    return all(value.dtype == dtypes.BOOL and as_sizes(value) is not None for value in values)


@onnx_op()
def Not(x: Value) -> Value:
    return ops.equal(x, False) if _on_sizes(x) else ~x


@onnx_op()
def And(a: Value, b: Value) -> Value:
    return ops.minimum(a, b) if _on_sizes(a, b) else a & b


@onnx_op()
def Or(a: Value, b: Value) -> Value:
    return ops.maximum(a, b) if _on_sizes(a, b) else a | b


@onnx_op(since=11)
def BitShift(x: Value, count: Value, *, direction: str) -> Value:
    shifted: Value = choose("direction", direction, {"LEFT": operator.lshift, "RIGHT": operator.rshift})(x, count)
    return shifted


@onnx_op(since=9)
def Where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@onnx_op(since=9)
def Erf(x: Value) -> Value:
    return ops.erf(x) if dtypes.is_float(x.dtype) else ops.cast(ops.erf(ops.cast(x, dtypes.FLOAT64)), x.dtype)


@onnx_op(since=9)
def Sign(x: Value) -> Value:
    return ops.where(ops.is_nan(x), x, sign(x)) if dtypes.is_float(x.dtype) else sign(x)


@onnx_op(since=10)
def IsInf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    wide = ops.cast(x, dtypes.arithmetic_dtype(x.dtype))
    return (ops.equal(wide, -math.inf) & bool(detect_negative)) | (ops.equal(wide, math.inf) & bool(detect_positive))


@onnx_op(since=10)
def Mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return ops.remainder(a, b) if fmod else floored_remainder(a, b)


@onnx_op()
def Pow(base: Value, exponent: Value) -> Value:
    if base.dtype == exponent.dtype:
        return base**exponent
    known = as_array(exponent)
    # The common type must hold both: a large odd exponent decides the sign, and a fraction must not truncate.
    if not dtypes.is_float(base.dtype) and not dtypes.is_float(exponent.dtype):
        common = dtypes.INT64
    elif {dtypes.arithmetic_dtype(base.dtype), dtypes.arithmetic_dtype(exponent.dtype)} == {dtypes.FLOAT32}:
        common = dtypes.FLOAT32
    elif dtypes.is_float(base.dtype) and known is not None and (known.astype(dtypes.FLOAT32) == known).all():
        common = dtypes.arithmetic_dtype(base.dtype)
    else:
        common = dtypes.FLOAT64
    return ops.cast(ops.cast(base, common) ** ops.cast(exponent, common), base.dtype)


@onnx_op()
def Max(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.maximum, others, first)


@onnx_op()
def Min(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.minimum, others, first)


@onnx_op()
@widening
def Sum(first: Value, *others: Value) -> Value:
    return sum(others, first)


@onnx_op()
@widening
def Mean(first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))
