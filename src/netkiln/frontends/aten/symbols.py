"""PyTorch's symbolic numbers, which are SymPy expressions, as sizes and values.

A size has an algebra, which shapes need, but it saturates at `MAX_SIZE`. A value holds any int64 or float64.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from netkiln import ops
from netkiln.base.dtypes import BOOL, FLOAT64, INT64, DType
from netkiln.base.limits import MAX_SIZE
from netkiln.frontends.aten import expressions
from netkiln.frontends.aten.dtypes import Weak, tensor_of
from netkiln.frontends.aten.errors import Missing
from netkiln.frontends.aten.expressions import Expression, floor_divide, is_whole, kind_of
from netkiln.ir import Size, Value, dim
from netkiln.ops.core import as_array
from netkiln.ops.dynamic import read_sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SIZE_BITS = 31  # that an axis is taken to need, in judging whether arithmetic on it may overflow
_INT64_BITS = 63
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod", "ModularIndexing")
_MONOTONE = ("Mul", "Max", "Min", "And", "Or")  # arguments that have saturated cannot cancel in these


def expression_of(number: Any) -> Expression:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number, strict=True)


class Symbols:
    """What is known of a graph's expressions so far.

    `supply` may give the value of a whole expression that is not one of small sizes, and so spare the graph from
    computing it in int64.
    """

    def __init__(
        self, outer: "Symbols | None" = None, supply: Callable[[Expression], Value | None] = lambda _: None
    ) -> None:
        self._sizes: dict[Expression, Size] = dict(outer._sizes) if outer else {}
        self._values: dict[Expression, Value] = dict(outer._values) if outer else {}
        self._given: dict[Expression, bool] = dict(outer._given) if outer else {}  # whether it may be beyond a size
        self._supply: Callable[[Expression], Value | None] = outer._supply if outer else supply

    def knows(self, expression: Expression) -> bool:
        return expression in self._given or (not expression.is_Symbol and all(map(self.knows, expression.args)))

    def bind(self, expression: Expression, number: Size | Weak | None) -> None:
        """Learns the value of an expression that is not yet known, and from it that of its symbol if it can.

        None leaves a large integer to `supply`.
        """
        if self.knows(expression):
            return
        if expression.is_Equality:  # how PyTorch writes a truth that data decides
            expression = expression.lhs
        if number is None:
            self._given[expression] = True
        elif isinstance(number, Weak) and number.value.dtype == FLOAT64:
            self._given[expression], self._values[expression] = True, number.value
        else:
            offset, rest = expression.as_coeff_Add()
            factor, rest = rest.as_coeff_Mul()
            self._given[rest] = isinstance(number, Weak)
            if isinstance(number, Weak):
                self._values[rest] = (ops.cast(number.value, INT64) - int(offset)) / int(factor)
                (self._sizes[rest],) = read_sizes(self._values[rest], signed=True)
            else:
                self._sizes[rest] = floor_divide(number - int(offset), int(factor))

    def number(self, symbolic: Any) -> Size | Weak | float:
        """A SymInt, a SymFloat or a SymBool, as the table takes it. An integer is a size."""
        return self.size(expression_of(symbolic)) if isinstance(symbolic, torch.SymInt) else self.operand(symbolic)

    def operand(self, symbolic: Any) -> Size | Weak | float:
        """The same, for a number that is computed with, and so must be exact however large it is."""
        expression = expression_of(symbolic)
        if isinstance(symbolic, torch.SymInt) and self._bits(expression) <= _INT64_BITS:
            return self.size(expression)
        dtype = {torch.SymFloat: FLOAT64, torch.SymBool: BOOL}.get(type(symbolic))
        value = self._value(expression, dtype)
        known = as_array(value)
        return Weak(value) if known is None else known.item()

    def size(self, expression: Expression) -> Size:
        if expression not in self._sizes:
            size = self._by_algebra(expression)
            self._sizes[expression] = read_sizes(self._value(expression, INT64), True)[0] if size is None else size
        return self._sizes[expression]

    def _by_algebra(self, expression: Expression) -> Size | None:
        kind, parts = kind_of(expression), expression.args
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return int(expression if expression.is_Integer else bool(expression))
        large = sum(map(self._is_large, parts))
        if kind in expressions.ON_SIZES and all(map(is_whole, parts)):
            is_faithful = kind in _MONOTONE or large <= (kind not in _DIVISIONS)
            return expressions.ON_SIZES[kind](*map(self.size, parts)) if is_faithful else None
        if kind == "PowByNatural" and is_whole(parts[0]) and parts[1].is_Integer:
            return dim.product([self.size(parts[0])] * int(parts[1]))
        if large:
            return None
        if kind == "BitwiseFn_bitwise_and":
            return self._masked(*sorted(parts, key=lambda part: part.is_Integer))
        if kind == "Piecewise":
            chosen: Size = 0
            for branch, condition in reversed(parts):
                chosen = dim.select(self.size(condition), self.size(branch), chosen)
            return chosen
        ratio = self._ratio(parts[0]) if kind in expressions.ON_RATIOS else None
        return expressions.ON_RATIOS[kind](*ratio) if ratio else None

    def _masked(self, bits: Expression, mask: Expression) -> Size | None:
        """Keeping or clearing the low bits is a remainder, so a size that is aligned stays known before the run."""
        if not mask.is_Integer or (unit := max(int(mask), ~int(mask)) + 1).bit_count() != 1:
            return None
        size = self.size(bits)
        return size % unit if mask >= 0 else size // unit * unit

    def _ratio(self, expression: Expression) -> tuple[Size, Size] | None:
        """A float as a quotient of sizes, where it rounds to a whole number as that does."""
        factor, rest = expression.as_coeff_Mul()
        above, below = (factor.p, factor.q) if factor.is_Rational else float(factor).as_integer_ratio()
        kind = kind_of(rest)
        if kind in ("IntTrueDiv", "FloatTrueDiv") and above == below:
            top, bottom = map(self._ratio, rest.args)
            return (top[0] * bottom[1], top[1] * bottom[0]) if top and bottom and top[1] == bottom[1] == 1 else None
        whole = rest.args[0] if kind == "ToFloat" else rest
        is_exact = is_whole(whole) and below <= 1024 and abs(above) < 2**SIZE_BITS
        return (self.size(whole) * above, below) if is_exact else None

    def _is_large(self, expression: Expression) -> bool:
        """Whether it has a part that may be beyond any size."""
        if expression in self._given:
            return self._given[expression]
        return abs(int(expression)) > MAX_SIZE if expression.is_Integer else any(map(self._is_large, expression.args))

    def _bits(self, expression: Expression) -> int:
        """That its magnitude and those of its parts need as sizes. It is more than int64 has if they are no sizes."""
        kind, beyond = kind_of(expression), _INT64_BITS + 1
        if self._is_large(expression) or not is_whole(expression):
            return beyond
        if expression in self._given or not expression.args:
            return int(expression).bit_length() if expression.is_Integer else SIZE_BITS
        bits = list(map(self._bits, expression.args))
        if kind == "PowByNatural" and expression.args[1].is_Integer:
            return bits[0] * int(expression.args[1])
        return sum(bits) if kind == "Mul" else max(bits) + (kind == "Add") if kind in expressions.ON_SIZES else beyond

    def _value(self, expression: Expression, dtype: DType | None) -> Value:
        if expression.is_Number and dtype == FLOAT64:
            return tensor_of(float(expression))
        if expression not in self._values:
            self._values[expression] = self._compute_value(expression)
        return tensor_of(self._values[expression], dtype)

    def _compute_value(self, expression: Expression) -> Value:
        kind, parts = kind_of(expression), expression.args
        own = INT64 if is_whole(expression) else FLOAT64
        if not self.knows(expression):
            raise Missing(f"netkiln cannot compute the symbolic number {expression}")
        if expression.is_Integer and not -(2**63) <= int(expression) < 2**63:
            raise Missing(f"the number {expression} does not fit int64")
        if expression.is_Number or self._bits(expression) <= _INT64_BITS:
            return tensor_of(self.size(expression) if own == INT64 else float(expression), own)
        if own == INT64 and (supplied := self._supply(expression)) is not None:
            return supplied
        if kind == "Piecewise":
            chosen = tensor_of(0, own)
            for branch, condition in reversed(parts):
                chosen = ops.where(self._value(condition, BOOL), self._value(branch, own), chosen)
            return chosen
        function = expressions.ON_NUMBERS.get(kind) or expressions.ON_FLOATS.get(kind)
        if function is None:
            raise Missing(f"netkiln cannot compute the symbolic number {expression}")
        computing = INT64 if kind in expressions.ON_NUMBERS and all(map(is_whole, parts)) else FLOAT64
        return ops.cast(function(*(self._value(part, computing) for part in parts)), own)
