"""Operators on single elements. Operands broadcast as in NumPy, and a Python number takes the other's type."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, Array, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Operand, Size, TensorType, Value, dim
from netkiln.ir.node import OPERATORS
from netkiln.ops.core import Primitive, as_value, same_dtype


class Elementwise(Primitive):
    def __call__(self, *operands: Operand, **attrs: Any) -> Value:
        typed = operands[1:] if self.name == "where" else operands
        dtype = next((each.dtype for each in typed if isinstance(each, Value | np.ndarray)), None)
        values = [as_value(operand, dtype) for operand in typed]
        return super().__call__(*(as_value(each, BOOL) for each in operands[: -len(typed)]), *values, **attrs)


_KINDS: dict[str, Callable[[DType], bool]] = {
    "floats": dtypes.is_float,
    "integers": dtypes.is_integer,
    "numbers": lambda dtype: dtype != BOOL,
    "integers or bools": lambda dtype: not dtypes.is_float(dtype),
    "anything": lambda dtype: True,
}


def _define(
    name: str,
    takes: str,
    reference: Callable[..., Any],
    on_sizes: Callable[..., Size | None] | None = None,
    gives: DType | None = None,
) -> Elementwise:
    def rule(needs: Needs, *types: TensorType) -> TensorType:
        dtype = same_dtype(*types)
        if not _KINDS[takes](dtype):
            raise ModelError(f"{name} takes {takes}, not {dtype}")
        return TensorType(gives or dtype, needs.broadcast(*(type.shape for type in types)))

    def widening(*arrays: Array) -> Any:
        return reference(*(array.astype(dtypes.arithmetic_dtype(array.dtype), copy=False) for array in arrays))

    return Elementwise(name, rule, widening, _for_each(on_sizes) if on_sizes else None)


def _for_each(function: Callable[..., Size | None]) -> Callable[..., Array | None]:
    def apply(*arrays: Array) -> Array | None:
        results = np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
        return None if any(result is None for result in results.flat) else results

    return apply


def _divide(a: Array, b: Array) -> Any:
    return a / b if dtypes.is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Size, b: Size) -> Size | None:
    if not dim.is_nonnegative(b):
        return None
    return (dim.maximum(a, 0) // b - dim.maximum(-a, 0) // b) * dim.minimum(b, 1)


def _remainder_of_sizes(a: Size, b: Size) -> Size | None:
    quotient = _divide_sizes(a, b)
    return None if quotient is None else (a - quotient * b) * dim.minimum(b, 1)


def _power(base: Array, exponent: Array) -> Any:
    if dtypes.is_float(base.dtype):
        return np.power(base, exponent)
    # A negative power truncates to 0, but for those of 1 and -1.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Any]:
    return lambda x: np.frompyfunc(function, 1, 1)(x.astype(np.float64))


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


add = _define("add", "numbers", np.add, operator.add)
subtract = _define("subtract", "numbers", np.subtract, operator.sub)
multiply = _define("multiply", "numbers", np.multiply, operator.mul)
# Integer division truncates, a remainder has the dividend's sign, and either is 0 when the divisor is.
divide = _define("divide", "numbers", _divide, _divide_sizes)
remainder = _define("remainder", "numbers", np.fmod, _remainder_of_sizes)
power = _define("power", "numbers", _power)
# A NaN in either operand gives NaN.
maximum = _define("maximum", "anything", np.maximum, dim.maximum)
minimum = _define("minimum", "anything", np.minimum, dim.minimum)
negative = _define("negative", "numbers", np.negative, operator.neg)
absolute = _define("absolute", "numbers", np.abs, lambda size: dim.maximum(size, -size))

equal = _define("equal", "anything", np.equal, dim.equals, gives=BOOL)
less = _define("less", "anything", np.less, lambda a, b: dim.at_least(b, a + 1), gives=BOOL)
less_equal = _define("less_equal", "anything", np.less_equal, lambda a, b: dim.at_least(b, a), gives=BOOL)

bitwise_and = _define("and", "integers or bools", np.bitwise_and)
bitwise_or = _define("or", "integers or bools", np.bitwise_or)
bitwise_xor = _define("xor", "integers or bools", np.bitwise_xor)
bitwise_not = _define("not", "integers or bools", np.invert)
# A count that is negative, or as large as the type is wide, shifts every bit out.
shift_left = _define("shift_left", "integers", np.left_shift)
shift_right = _define("shift_right", "integers", np.right_shift)

floor = _define("floor", "floats", np.floor)
ceil = _define("ceil", "floats", np.ceil)
rint = _define("rint", "floats", np.rint)  # halves go to the even neighbour
sqrt = _define("sqrt", "floats", np.sqrt)
exp = _define("exp", "floats", np.exp)
log = _define("log", "floats", np.log)
tanh = _define("tanh", "floats", np.tanh)
erf = _define("erf", "floats", _from_math(math.erf))
sin = _define("sin", "floats", np.sin)
cos = _define("cos", "floats", np.cos)

_LIBM: dict[str, Callable[[Array], Any]] = {
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "erfc": _from_math(math.erfc),
    "lgamma": _from_math(_log_gamma),
}
# The rarer functions of C's math library, by their names there.
LIBM = {name: _define(name, "floats", function) for name, function in _LIBM.items()}


def _where_type(needs: Needs, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    if condition.dtype != BOOL:
        raise ModelError(f"a condition must be bool, not {condition.dtype}")
    return TensorType(same_dtype(a, b), needs.broadcast(condition.shape, a.shape, b.shape))


where = Elementwise("where", _where_type, np.where, _for_each(dim.select))


def _cast(x: Array, dtype: DType) -> Array:
    x = x.astype(dtypes.arithmetic_dtype(x.dtype), copy=False)
    if dtypes.is_narrow(dtype):
        return _cast(x, dtypes.arithmetic_dtype(dtype)).astype(dtype)
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        low, high = (dtype.type(end) for end in dtypes.finite_range(dtype))
        return np.where(x >= float(high), high, np.where(x <= float(low), low, np.nan_to_num(x).astype(dtype)))
    return x.astype(dtype)


def _cast_sizes(entries: Array, dtype: DType) -> Array | None:
    if dtype == BOOL:
        return _for_each(lambda size: 1 - dim.equals(size, 0))(entries)
    # An axis is taken to fit 32 bits, but a constant beside it, such as "to the end", may not.
    fits = all(abs(factor) < 2**31 for size in entries.flat for factor in dim.terms_of(size).values())
    return entries if fits or dtype == dtypes.INT64 else None


def _bitcast_type(needs: Needs, x: TensorType, dtype: DType) -> TensorType:
    if x.dtype.itemsize != dtype.itemsize:
        raise ModelError(f"the bits of {x.dtype} cannot be read as {dtype}, which has another width")
    return TensorType(dtype, x.shape)


def _bitcast(x: Array, dtype: DType) -> Array:
    return x.view(np.uint8) != 0 if dtype == BOOL else x.view(dtype)


CAST = Elementwise("cast", lambda needs, x, dtype: TensorType(dtype, x.shape), _cast, _cast_sizes)
BITCAST = Elementwise("bitcast", _bitcast_type, _bitcast)


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Integers wrap. A float truncates and saturates to an integer, and NaN gives 0.

    Casts to a narrow type go through its arithmetic type, and then do as ml_dtypes does: no saturation.
    """
    target = dtypes.as_dtype(dtype)
    return x if x.dtype == target else CAST(x, dtype=target)


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    target = dtypes.as_dtype(dtype)
    return x if x.dtype == target else BITCAST(x, dtype=target)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


OPERATORS.update({op.name: op for op in list(globals().values()) if isinstance(op, Elementwise)})
