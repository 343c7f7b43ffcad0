"""Typed scalars and vectors. Python's operators on them emit instructions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType

if TYPE_CHECKING:
    from netkiln.lang.kernel import Kernel

Number: TypeAlias = "Expr | float"

_FLOAT_TYPES = {FLOAT32: "float", FLOAT64: "double"}


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    """The type in a register. A narrow float is held as its bits."""
    scalar = _FLOAT_TYPES.get(dtype) or f"i{1 if dtype == BOOL else 8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@functools.cache
def mangled(dtype: DType, lanes: int = 1) -> str:
    """The type as it is spelled in the names of LLVM's intrinsics."""
    scalar = f"f{8 * dtype.itemsize}" if dtype in _FLOAT_TYPES else llvm_type(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _arithmetic(on_floats: str, on_signed: str, on_unsigned: str = "", swapped: bool = False) -> Callable[..., Expr]:
    def emit(self: Expr, other: Number) -> Expr:
        a, b = alike(other, self) if swapped else alike(self, other)
        name = on_floats if a.is_float else on_signed if a.is_signed else on_unsigned or on_signed
        if not name:
            raise TypeError(f"{on_floats or on_signed} does not take {a.dtype}")
        return a.computed(f"{name} {a.typed}, {b.value}")

    return emit


def _comparison(on_floats: str, on_signed: str, on_unsigned: str) -> Callable[[Expr, Number], Expr]:
    def emit(self: Expr, other: Number) -> Expr:
        a, b = alike(self, other)
        name = f"fcmp {on_floats}" if a.is_float else f"icmp {on_signed if a.is_signed else on_unsigned}"
        return a.computed(f"{name} {a.typed}, {b.value}", BOOL)

    return emit


class Expr:
    """A value with one or more lanes. A scalar or a Python number that meets a vector is repeated across it.

    Integers wrap. `//` and `%` are C's, and the caller must keep their divisor from being 0.
    """

    def __init__(self, k: Kernel, value: str, dtype: DType, lanes: int = 1) -> None:
        self.k, self.value, self.dtype, self.lanes = k, value, dtype, lanes

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.value}"

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_TYPES

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def with_value(self, value: str, dtype: DType | None = None) -> Expr:
        return Expr(self.k, value, self.dtype if dtype is None else dtype, self.lanes)

    def computed(self, instruction: str, dtype: DType | None = None) -> Expr:
        return self.with_value(self.k.writer.compute(instruction), dtype)

    def converted(self, how: str, type: str) -> str:
        return self.value if type == self.type else self.k.writer.compute(f"{how} {self.typed} to {type}")

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swapped=True)
    __floordiv__ = _arithmetic("", "sdiv", "udiv")
    __mod__ = _arithmetic("frem", "srem", "urem")
    __and__ = __rand__ = _arithmetic("", "and")
    __or__ = __ror__ = _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__ = _comparison("olt", "slt", "ult"), _comparison("ole", "sle", "ule")
    __gt__, __ge__ = _comparison("ogt", "sgt", "ugt"), _comparison("oge", "sge", "uge")
    equals, differs = _comparison("oeq", "eq", "eq"), _comparison("une", "ne", "ne")

    def __neg__(self) -> Expr:
        return self.computed(f"fneg {self.typed}") if self.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == BOOL else -1)

    def __abs__(self) -> Expr:
        if self.is_float:
            return intrinsic("fabs", self)
        return select(self < 0, -self, self) if self.is_signed else self

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth until the kernel runs; use k.when or select")

    def splat(self, lanes: int) -> Expr:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"vectors of {self.lanes} and {lanes} lanes meet"
        if not self.value.startswith("%"):
            return Expr(self.k, f"splat ({self.typed})", self.dtype, lanes)
        type, compute = llvm_type(self.dtype, lanes), self.k.writer.compute
        first = compute(f"insertelement {type} poison, {self.typed}, i32 0")
        repeated = compute(f"shufflevector {type} {first}, {type} poison, <{lanes} x i32> zeroinitializer")
        return Expr(self.k, repeated, self.dtype, lanes)

    def lane(self, position: int) -> Expr:
        if self.lanes == 1:
            return self
        return Expr(self.k, self.k.writer.compute(f"extractelement {self.typed}, i32 {position}"), self.dtype)

    def shuffle(self, positions: Sequence[int], after: Expr | None = None) -> Expr:
        """The lanes at `positions`, which go on into those of `after`."""
        if len(positions) == 1 and after is None:
            return self.lane(positions[0])
        mask = f"<{len(positions)} x i32> <i32 {', i32 '.join(map(str, positions))}>"
        shuffled = f"shufflevector {self.typed}, {(self if after is None else after).typed}, {mask}"
        return Expr(self.k, self.k.writer.compute(shuffled), self.dtype, len(positions))

    def fold_lanes(self, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combines the lanes pairwise into a scalar."""
        if self.dtype == BOOL and self.lanes > 1 and combine in (operator.or_, operator.and_):
            name = f"llvm.vector.reduce.{combine.__name__[:-1]}.{mangled(BOOL, self.lanes)}"
            return Expr(self.k, self.k.call_raw(name, "i1", [self.typed], is_pure=True), BOOL)
        vector = self
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, vector.lanes)))
        return vector

    def map_lanes(self, function: Callable[[Expr], Expr]) -> Expr:
        if self.lanes == 1:
            return function(self)
        result = self.with_value("poison")
        for position in range(self.lanes):
            part = function(self.lane(position))
            result = self.computed(f"insertelement {result.typed}, {part.typed}, i32 {position}")
        return result

    def bits_as(self, dtype: DType) -> Expr:
        return self.with_value(self.converted("bitcast", llvm_type(dtype, self.lanes)), dtype)

    def to(self, dtype: DType) -> Expr:
        """C's conversion between the standard types. A float must be within the range of the integer type."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtypes.is_float(dtype):
            name = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp" if self.is_signed else "uitofp"
        elif self.is_float:
            name = "fptosi" if dtypes.is_signed(dtype) else "fptoui"
        else:
            name = ("sext" if self.is_signed else "zext") if wider else "trunc"
        return self.with_value(self.converted(name, llvm_type(dtype, self.lanes)), dtype)


def alike(*operands: Number, lanes: int = 1) -> list[Expr]:
    """The operands, with one dtype and one number of lanes."""
    typed = [each for each in operands if isinstance(each, Expr)]
    if len(operands) == len(typed) == 2 and lanes == 1 and typed[0].type is typed[1].type:  # the usual case
        assert typed[0].dtype == typed[1].dtype, [each.dtype for each in typed]
        return typed
    first, lanes = typed[0], max(lanes, *(each.lanes for each in typed))
    assert all(each.dtype == first.dtype for each in typed), [each.dtype for each in typed]
    return [(each if isinstance(each, Expr) else first.k.constant(each, first.dtype)).splat(lanes) for each in operands]


def select(condition: Expr, if_true: Number, if_false: Number) -> Expr:
    a, b = alike(if_true, if_false, lanes=condition.lanes)
    return a.computed(f"select {condition.typed}, {a.typed}, {b.typed}")


def greater_of(a: Number, b: Number) -> Expr:
    """One instruction on most CPUs. Gives `a` if either is NaN."""
    a, b = alike(a, b)
    return select(a < b, b, a)


def lesser_of(a: Number, b: Number) -> Expr:
    """One instruction on most CPUs. Gives `a` if either is NaN."""
    a, b = alike(a, b)
    return select(b < a, b, a)


def intrinsic(name: str, *operands: Number) -> Expr:
    """One of LLVM's intrinsics whose operands and result have one type."""
    values = alike(*operands)
    first = values[0]
    full_name = f"llvm.{name}.{mangled(first.dtype, first.lanes)}"
    return first.with_value(first.k.call_raw(full_name, first.type, [each.typed for each in values]))


def multiply_add(a: Number, b: Number, c: Number) -> Expr:
    """`a * b + c`, with a single rounding where the CPU has that."""
    a, b, c = alike(a, b, c)
    return intrinsic("fmuladd", a, b, c) if a.is_float else a * b + c


def overflowing(operation: str, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The signed "add" or "mul" of two scalars, and whether it overflowed."""
    type = f"{{{a.type}, i1}}"
    pair = a.k.call_raw(f"llvm.s{operation}.with.overflow.{a.type}", type, [a.typed, b.typed], is_pure=True)
    return a.computed(f"extractvalue {type} {pair}, 0"), a.computed(f"extractvalue {type} {pair}, 1", BOOL)


def through_half(x: Expr) -> Expr:
    """Converts float32 to float16, or back, with the CPU's own instruction."""
    half = "half" if x.lanes == 1 else f"<{x.lanes} x half>"
    first, second, dtype = ("fptrunc", "bitcast", FLOAT16) if x.dtype == FLOAT32 else ("bitcast", "fpext", FLOAT32)
    return x.computed(f"{second} {half} {x.converted(first, half)} to {llvm_type(dtype, x.lanes)}", dtype)
