"""The element-wise operators, on scalars and vectors. `ops.elementwise` says what each means."""

import operator
from collections.abc import Callable
from functools import partial

from netkiln.base.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, DType
from netkiln.lang import Expr, elementary, functions, greater_of, lesser_of, select
from netkiln.lang.expr import alike, intrinsic
from netkiln.ops.elementwise import LIBM


def _safe_divisor(b: Expr) -> Expr:
    """Dividing by 0 would trap, and so would dividing the lowest integer by -1."""
    return select(b.equals(0) | b.equals(-1) if b.is_signed else b.equals(0), 1, b)


def _divide(a: Expr, b: Expr) -> Expr:
    if a.is_float:
        return a / b
    quotient = select(b.equals(0), 0, a // _safe_divisor(b))
    return select(b.equals(-1), -a, quotient) if a.is_signed else quotient


def _remainder(a: Expr, b: Expr) -> Expr:
    return a % (b if a.is_float else _safe_divisor(b))


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.is_float:
        return elementary.power(*alike(base, exponent))
    k, (base, exponent) = base.k, alike(base, exponent)
    result, square = k.variable(k.constant(1, base.dtype, base.lanes)), k.variable(base)
    bits = k.variable(select(exponent < 0, exponent & 1, exponent))
    with k.loop_while(lambda: bits.value.fold_lanes(operator.or_).differs(0)):
        result.value = select((bits.value & 1).equals(1), result.value * square.value, result.value)
        square.value *= square.value
        bits.value >>= 1
    return select((exponent < 0) & abs(base).differs(1), 0, result.value)


def _keeping_nan(choose: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """`choose` keeps a NaN in `a`. One in `b` sets every bit, and LLVM drops that test when `b` is a constant."""
    if not a.is_float:
        return choose(a, b)
    bits = INT32 if a.dtype == FLOAT32 else INT64
    return (choose(a, b).bits_as(bits) | -b.differs(b).to(bits)).bits_as(a.dtype)


def _shift(shift: Callable[[Expr, Expr], Expr], x: Expr, count: Expr) -> Expr:
    width = 8 * x.dtype.itemsize
    inside = (count >= 0) & (count < width)
    shifted = shift(x, select(inside, count, width - 1))
    return select(inside, shifted, shift(shifted, x.k.constant(1, x.dtype)))


def bitcast(x: Expr, dtype: DType) -> Expr:
    bits = x.to(UINT8) if x.dtype == BOOL else x
    return bits.bits_as(UINT8).to(BOOL) if dtype == BOOL else bits.bits_as(dtype)


ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "remainder": _remainder,
    "power": _power,
    "maximum": partial(_keeping_nan, greater_of),
    "minimum": partial(_keeping_nan, lesser_of),
    "negative": operator.neg,
    "absolute": abs,
    "equal": Expr.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": partial(_shift, operator.lshift),
    "shift_right": partial(_shift, operator.rshift),
    "where": select,
    "exp": functions.exp,
    "log": functions.log,
    "tanh": functions.tanh,
    "erf": functions.erf,
    "sin": functions.sin,
    "cos": functions.cos,
    **{name: partial(intrinsic, name) for name in ("floor", "ceil", "rint", "sqrt")},
    **{name: partial(functions.c_library, name) for name in LIBM},
    **elementary.BY_NAME,
}
