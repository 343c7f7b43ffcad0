"""What the functions in PyTorch's symbolic numbers mean, by the names of their SymPy classes."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy

from netkiln import ops
from netkiln.base.dtypes import INT64
from netkiln.ir import Size, Value, dim
from netkiln.ops.elementwise import LIBM
from netkiln.ops.numerics import floored_quotient, floored_remainder, truncate

Expression: TypeAlias = Any


def floor_divide(a: Size, b: Size) -> Size:
    sign = 1 - 2 * dim.at_least(-1, b)
    return (a * sign) // (b * sign)


def _trunc_divide(a: Size, b: Size) -> Size:
    return floor_divide(dim.maximum(a, 0), b) - floor_divide(dim.maximum(-a, 0), b)


def _log2(x: Value) -> Value:
    """Exact for a power of two, since callers round it up."""
    estimate = ops.log(x) / math.log(2)
    return ops.where(ops.equal(2.0 ** ops.rint(estimate), x), ops.rint(estimate), estimate)


def _folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(combine, parts)


def _truth(test: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.cast(test(a, b), INT64)


def _table(entries: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: function for names, function in entries.items() for name in names.split()}


# Here and below, a truth is 0 or 1.
ON_SIZES = _table(
    {
        "Add": _folding(operator.add),
        "Mul And": _folding(operator.mul),
        "Max Or": dim.maximum,
        "Min": dim.minimum,
        "Not": lambda a: 1 - a,
        "Abs": lambda a: dim.maximum(a, -a),
        "Identity": lambda a: a,
        "FloorDiv CleanDiv": floor_divide,
        "Mod PythonMod": lambda a, b: a - b * floor_divide(a, b),
        "ModularIndexing": lambda a, b, c: a // b % c,
        "Where ITE": dim.select,
        "Equality": dim.equals,
        "Unequality Xor": lambda a, b: 1 - dim.equals(a, b),
        "GreaterThan": dim.at_least,
        "LessThan": lambda a, b: dim.at_least(b, a),
        "StrictGreaterThan": lambda a, b: dim.at_least(a, b + 1),
        "StrictLessThan": lambda a, b: dim.at_least(b, a + 1),
    }
)
ON_RATIOS = _table(
    {
        "FloorToInt floor": floor_divide,
        "CeilToInt ceiling": lambda a, b: -floor_divide(-a, b),
        "TruncToInt": _trunc_divide,
    }
)
# These take int64 if all their arguments are whole, and otherwise float64.
ON_NUMBERS = _table(
    {
        "Add": _folding(operator.add),
        "Mul And": _folding(operator.mul),
        "Max Or": _folding(ops.maximum),
        "Min": _folding(ops.minimum),
        "Not": lambda a: 1 - a,
        "Abs": ops.absolute,
        "Identity": lambda a: a,
        "FloorDiv CleanDiv": floored_quotient,
        "Mod PythonMod": floored_remainder,
        "ModularIndexing": lambda a, b, c: floored_remainder(floored_quotient(a, b), c),
        "PowByNatural": operator.pow,
        "Where ITE": lambda flag, a, b: ops.where(flag > 0, a, b),
        "BitwiseFn_bitwise_and": operator.and_,
        "BitwiseFn_bitwise_or": operator.or_,
        "BitwiseFn_bitwise_xor Xor": _folding(operator.xor),
        "Equality": _truth(ops.equal),
        "Unequality": _truth(lambda a, b: ~ops.equal(a, b)),
        "GreaterThan": _truth(operator.ge),
        "LessThan": _truth(operator.le),
        "StrictGreaterThan": _truth(operator.gt),
        "StrictLessThan": _truth(operator.lt),
    }
)
ON_FLOATS = _table(
    {
        "ToFloat": lambda a: a,
        "Pow FloatPow": operator.pow,
        "FloatTrueDiv IntTrueDiv": operator.truediv,
        "FloorToInt floor": ops.floor,
        "CeilToInt ceiling": ops.ceil,
        "TruncToInt TruncToFloat": truncate,
        "RoundToInt": ops.rint,
        "RoundDecimal": lambda a, digits: ops.rint(a * 10.0**digits) / 10.0**digits,
        "OpaqueUnaryFn_log2": _log2,
        **{f"OpaqueUnaryFn_{op.name}": op for op in (ops.sqrt, ops.exp, ops.log, ops.sin, ops.cos, ops.tanh)},
        **{f"OpaqueUnaryFn_{name}": op for name, op in LIBM.items()},
    }
)


def kind_of(expression: Expression) -> str:
    """A power of a whole number is a product."""
    name = type(expression).__name__
    is_product = name == "Pow" and expression.exp.is_Integer and expression.exp >= 0
    return "PowByNatural" if is_product else name


def is_whole(expression: Expression) -> bool:
    """An integer or a truth. SymPy's own answer misses the bit operations, and takes a float's remainder for one."""
    if not isinstance(expression, sympy.Expr):
        return True
    if kind_of(expression) == "Piecewise":
        return all(is_whole(branch) for branch, _ in expression.args)
    return all(map(is_whole, expression.args)) if kind_of(expression) in ON_NUMBERS else bool(expression.is_integer)
