"""Comparisons, logic, bits and choosing between operands."""

import math
import operator
from collections.abc import Callable

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, DType
from netkiln.frontends.aten.arguments import flat, require, same_type
from netkiln.frontends.aten.dtypes import Operand, Weak, result_type, stored, tensor_of
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value, dim
from netkiln.ops.core import sizes
from netkiln.ops.numerics import is_finite, sign_bit

_Binary = Callable[[Value, Value], Value]


def _register(function: _Binary, *names: str, dtype: DType | None = None) -> None:
    """The operands are converted to `dtype`, or else promoted."""

    @aten_op(*names)
    def lowering(a: Operand, b: Operand) -> Value:
        common = result_type(a, b) if dtype is None else dtype
        return function(tensor_of(a, common), tensor_of(b, common))


def _greatest_common_divisor(a: Value, b: Value) -> Value:
    def euclid(_: Value, a: Value, b: Value) -> tuple[Value, list[Value], list[Value]]:
        rest = ops.remainder(a, b)
        return ops.reduce_max(rest > 0), [ops.where(ops.equal(b, 0), a, b), rest], []

    require(dtypes.is_integer(a.dtype), f"expected integers, but got {a.dtype}")
    shape = ops.equal(a, b).shape
    return ops.loop(None, [ops.broadcast_to(ops.absolute(each), shape) for each in (a, b)], euclid)[0][0]


_PROMOTING: dict[str, _Binary] = {
    "eq": ops.equal,
    "ne": lambda a, b: ~ops.equal(a, b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
for _name, _function in _PROMOTING.items():
    _register(_function, _name, f"prims::{_name}")
_register(operator.lshift, "bitwise_left_shift", "__lshift__")
_register(operator.rshift, "bitwise_right_shift", "__rshift__")
_register(_greatest_common_divisor, "gcd")
_register(lambda a, b: ops.absolute(a / _greatest_common_divisor(a, b) * b), "lcm")
_register(operator.and_, "logical_and", dtype=BOOL)
_register(operator.or_, "logical_or", dtype=BOOL)
_register(operator.xor, "logical_xor", dtype=BOOL)
aten_op("bitwise_not", "prims::bitwise_not")(operator.invert)


@aten_op("logical_not")
def logical_not(x: Value) -> Value:
    return ~ops.cast(x, BOOL)


def _register_test(name: str, test: Callable[[Value], Value]) -> None:
    @aten_op(name)
    def lowering(x: Value) -> Value:
        if not dtypes.is_float(x.dtype):
            return ops.full(x.shape, False, BOOL)
        return test(ops.cast(x, dtypes.arithmetic_dtype(x.dtype)))


_register_test("isnan", ops.is_nan)
_register_test("isinf", lambda x: ops.equal(ops.absolute(x), math.inf))
_register_test("isposinf", lambda x: ops.equal(x, math.inf))
_register_test("isneginf", lambda x: ops.equal(x, -math.inf))


@aten_op("signbit")
def signbit(x: Value) -> Value:
    return sign_bit(x) if dtypes.is_float(x.dtype) else x < 0


@aten_op("where.self", "prims::where")
def where(condition: Value, a: Operand, b: Operand) -> Value:
    require(condition.dtype in (BOOL, dtypes.UINT8), f"expected a boolean condition, but got {condition.dtype}")
    dtype = result_type(a, b)
    return ops.where(ops.cast(condition, BOOL), tensor_of(a, dtype), tensor_of(b, dtype))


@aten_op("masked_fill")
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    require(mask.dtype == BOOL, f"masked_fill only supports boolean masks, but got {mask.dtype}")
    require(not tensor_of(value).rank, "masked_fill only supports a 0-dimensional value tensor")
    return ops.where(mask, stored(value, x.dtype), x)


@aten_op("heaviside")
def heaviside(x: Value, at_zero: Value) -> Value:
    same_type(x, at_zero)
    return ops.where(ops.equal(x, 0), at_zero, ops.cast(x > 0, x.dtype))


@aten_op("nan_to_num")
def nan_to_num(x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Value:
    if not dtypes.is_float(x.dtype):
        return x
    low, high = dtypes.finite_range(x.dtype)
    end = ops.where(x > 0, tensor_of(high if posinf is None else posinf, x.dtype), low if neginf is None else neginf)
    return ops.where(is_finite(x), x, ops.where(ops.is_nan(x), nan or 0, end))


@aten_op("equal")
def equal(a: Value, b: Value) -> "Weak | bool":
    if a.rank != b.rank:
        return False
    alike = dim.product(map(dim.equals, a.shape, b.shape))
    if alike == 0:
        return False
    dtype, count = result_type(a, b), dim.minimum(a.size, b.size)
    first, second = (ops.narrow(flat(ops.cast(each, dtype)), 0, 0, count) for each in (a, b))
    return Weak(ops.reduce_min(ops.equal(first, second), keepdims=False) & sizes(alike, BOOL))


@aten_op("allclose")
def allclose(a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Weak:
    same_type(a, b)
    require(rtol >= 0 and atol >= 0, "rtol and atol must be greater than or equal to zero")
    if not dtypes.is_float(a.dtype):
        a, b = ops.cast(a, dtypes.FLOAT64), ops.cast(b, dtypes.FLOAT64)
    error = ops.absolute(a - b)
    close = ops.equal(a, b) | (is_finite(error) & (error <= ops.absolute(b * rtol) + atol))
    return Weak(ops.reduce_min(close | (ops.is_nan(a) & ops.is_nan(b) & equal_nan), keepdims=False))
