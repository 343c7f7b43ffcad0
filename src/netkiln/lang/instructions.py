"""What a microkernel needs to reach one CPU's own instructions."""

from llvmlite import ir

from netkiln.base.dtypes import FLOAT32, DType
from netkiln.lang.expr import Expr, llvm_type


def instruction(name: str, dtype: DType, *operands: Expr) -> Expr:
    """The intrinsic `llvm.{name}`, whose result is a vector of `dtype` that is as wide as its first operand."""
    first = operands[0]
    lanes = first.lanes * first.dtype.itemsize // dtype.itemsize
    result = first.k.call_raw(f"llvm.{name}", llvm_type(dtype, lanes), [each.value for each in operands])
    return Expr(first.k, result, dtype, lanes)


def reinterpret(x: Expr, dtype: DType) -> Expr:
    """The same bytes, as they would lie in memory, in lanes of another width."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return Expr(x.k, x.builder.bitcast(x.value, llvm_type(dtype, lanes)), dtype, lanes)


def in_order(sums: Expr) -> Expr:
    """The same vector, but LLVM may not regroup the additions around it. With integers it would, and then spill."""
    floats = reinterpret(sums, FLOAT32)
    return reinterpret(instruction(f"arithmetic.fence.v{floats.lanes}f32", FLOAT32, floats), sums.dtype)


class _BFloat(ir.Type):  # type: ignore[misc]
    """Which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def as_bfloat(x: Expr) -> Expr:
    """A vector of bfloat16, which is otherwise held as its bits, in the type that an `instruction` takes."""
    return x.with_value(x.builder.bitcast(x.value, ir.VectorType(_BFLOAT, x.lanes)))
