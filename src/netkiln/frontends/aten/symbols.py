"""PyTorch's symbolic numbers, which are SymPy expressions, as sizes and values."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy
import torch

from netkiln import ops
from netkiln.base.dtypes import BOOL, FLOAT64, INT64
from netkiln.frontends.aten.dtypes import Weak, tensor_of
from netkiln.frontends.aten.errors import Missing
from netkiln.ir import Size, Value, dim
from netkiln.ops.core import as_array
from netkiln.ops.dynamic import read_sizes
from netkiln.ops.elementwise import LIBM
from netkiln.ops.numerics import truncate

Expression: TypeAlias = Any

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(number: Any) -> Expression:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number, strict=True)


def _floor_divide(a: Size, b: Size) -> Size:
    sign = 1 - 2 * dim.at_least(-1, b)
    return (a * sign) // (b * sign)


def _trunc_divide(a: Size, b: Size) -> Size:
    return _floor_divide(dim.maximum(a, 0), b) - _floor_divide(dim.maximum(-a, 0), b)


def _folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(combine, parts)


def _table(entries: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: function for names, function in entries.items() for name in names.split()}


# By the names of SymPy's and PyTorch's classes. A truth is 0 or 1.
_ON_SIZES = _table(
    {
        "Add": _folding(operator.add),
        "Mul And": _folding(operator.mul),
        "Max Or": dim.maximum,
        "Min": dim.minimum,
        "Not": lambda a: 1 - a,
        "Abs": lambda a: dim.maximum(a, -a),
        "Identity": lambda a: a,
        "FloorDiv CleanDiv": _floor_divide,
        "Mod PythonMod": lambda a, b: a - b * _floor_divide(a, b),
        "ModularIndexing": lambda a, b, c: a // b % c,
        "Where": dim.select,
        "Equality": dim.equals,
        "Unequality": lambda a, b: 1 - dim.equals(a, b),
        "GreaterThan": dim.at_least,
        "LessThan": lambda a, b: dim.at_least(b, a),
        "StrictGreaterThan": lambda a, b: dim.at_least(a, b + 1),
        "StrictLessThan": lambda a, b: dim.at_least(b, a + 1),
    }
)
_ON_RATIOS = _table(
    {
        "FloorToInt floor": _floor_divide,
        "CeilToInt ceiling": lambda a, b: -_floor_divide(-a, b),
        "TruncToInt": _trunc_divide,
    }
)
_ON_FLOATS = _table(
    {
        "Add": _folding(operator.add),
        "Mul": _folding(operator.mul),
        "Max": _folding(ops.maximum),
        "Min": _folding(ops.minimum),
        "Abs": ops.absolute,
        "Identity ToFloat": lambda a: a,
        "Pow FloatPow PowByNatural": operator.pow,
        "FloatTrueDiv IntTrueDiv": operator.truediv,
        "FloorToInt floor": ops.floor,
        "CeilToInt ceiling": ops.ceil,
        "TruncToInt TruncToFloat": truncate,
        "RoundToInt": ops.rint,
        "Equality": ops.equal,
        "Unequality": lambda a, b: ~ops.equal(a, b),
        "GreaterThan": operator.ge,
        "LessThan": operator.le,
        "StrictGreaterThan": operator.gt,
        "StrictLessThan": operator.lt,
        "OpaqueUnaryFn_log2": lambda a: ops.log(a) / ops.log(tensor_of(2.0)),
        **{f"OpaqueUnaryFn_{op.name}": op for op in (ops.sqrt, ops.exp, ops.log, ops.sin, ops.cos, ops.tanh)},
        **{f"OpaqueUnaryFn_{name}": op for name, op in LIBM.items()},
    }
)


class Symbols:
    """What is known of a graph's expressions so far."""

    def __init__(self, outer: "Symbols | None" = None) -> None:
        self._sizes: dict[Expression, Size] = dict(outer._sizes) if outer else {}
        self._floats: dict[Expression, Value] = dict(outer._floats) if outer else {}

    def knows(self, expression: Expression) -> bool:
        if expression in self._sizes or expression in self._floats:
            return True
        return not expression.is_Symbol and all(map(self.knows, expression.args))

    def bind(self, expression: Expression, number: Size | Weak) -> None:
        """Learns the value of an expression that is not yet known, and from it that of its symbol if it can."""
        if self.knows(expression):
            return
        if isinstance(number, Weak):
            if number.value.dtype == FLOAT64:
                self._floats[expression] = number.value
                return
            (number,) = read_sizes(number.value, signed=True)
        if expression.is_Equality:  # how PyTorch writes a truth that data decides
            expression = expression.lhs
        offset, rest = expression.as_coeff_Add()
        factor, rest = rest.as_coeff_Mul()
        self._sizes[rest] = _floor_divide(number - int(offset), int(factor))

    def number(self, symbolic: Any) -> Size | Weak | float:
        """A SymInt, a SymFloat or a SymBool, as the table takes it."""
        expression = expression_of(symbolic)
        if isinstance(symbolic, torch.SymInt):
            return self.size(expression)
        is_float = isinstance(symbolic, torch.SymFloat)
        value = self._float(expression) if is_float else tensor_of(self.size(expression), BOOL)
        known = as_array(value)
        return Weak(value) if known is None else known.item()

    def size(self, expression: Expression) -> Size:
        if expression not in self._sizes:
            self._sizes[expression] = self._compute_size(expression)
        return self._sizes[expression]

    def _compute_size(self, expression: Expression) -> Size:
        kind, parts = type(expression).__name__, expression.args
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return int(expression if expression.is_Integer else bool(expression))
        if kind in _ON_SIZES and all(map(_is_whole, parts)):
            result: Size = _ON_SIZES[kind](*map(self.size, parts))
            return result
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] >= 0:
            return dim.product([self.size(parts[0])] * int(parts[1]))
        if kind == "Piecewise":
            chosen: Size = 0
            for branch, condition in reversed(parts):
                chosen = dim.select(self.size(condition), self.size(branch), chosen)
            return chosen
        if kind in _ON_RATIOS and (ratio := self._ratio(parts[0])):
            rounded: Size = _ON_RATIOS[kind](*ratio)
            return rounded
        return read_sizes(ops.cast(self._apply_to_floats(expression), INT64), signed=True)[0]

    def _ratio(self, expression: Expression) -> tuple[Size, Size] | None:
        """A float as a quotient of sizes, where it rounds to a whole number as that does."""
        factor, rest = expression.as_coeff_Mul()
        above, below = (factor.p, factor.q) if factor.is_Rational else float(factor).as_integer_ratio()
        kind = type(rest).__name__
        if kind in ("IntTrueDiv", "FloatTrueDiv") and above == below:
            top, bottom = map(self._ratio, rest.args)
            return (top[0] * bottom[1], top[1] * bottom[0]) if top and bottom and top[1] == bottom[1] == 1 else None
        whole = rest.args[0] if kind == "ToFloat" else rest
        return (self.size(whole) * above, below) if _is_whole(whole) and below <= 1024 else None

    def _float(self, expression: Expression) -> Value:
        if expression in self._floats:
            return self._floats[expression]
        if expression.is_Number:
            return tensor_of(float(expression))
        return tensor_of(self.size(expression), FLOAT64) if _is_whole(expression) else self._apply_to_floats(expression)

    def _apply_to_floats(self, expression: Expression) -> Value:
        function = _ON_FLOATS.get(type(expression).__name__)
        if function is None:
            raise Missing(f"netkiln cannot compute the symbolic number {expression}")
        result: Value = function(*map(self._float, expression.args))
        return result


def _is_whole(expression: Expression) -> bool:
    return bool(expression.is_integer) or not isinstance(expression, sympy.Expr)
