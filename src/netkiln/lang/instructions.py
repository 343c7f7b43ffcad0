"""What a microkernel needs to reach one CPU's own instructions."""

from netkiln.base.dtypes import FLOAT32, DType
from netkiln.lang.casts import BFLOAT16
from netkiln.lang.expr import Expr, llvm_type


def instruction(name: str, dtype: DType, *operands: Expr) -> Expr:
    """The intrinsic `llvm.{name}`, whose result is a vector of `dtype` that is as wide as its first operand."""
    first = operands[0]
    lanes = first.lanes * first.dtype.itemsize // dtype.itemsize
    result = first.k.call_raw(f"llvm.{name}", llvm_type(dtype, lanes), [_operand(each) for each in operands])
    return Expr(first.k, result, dtype, lanes)


def _operand(x: Expr) -> str:
    """Elsewhere a vector of bfloat16 is held as its bits."""
    if x.dtype != BFLOAT16:
        return x.typed
    type = f"<{x.lanes} x bfloat>"
    return f"{type} {x.converted('bitcast', type)}"


def reinterpret(x: Expr, dtype: DType) -> Expr:
    """The same bytes, as they would lie in memory, in lanes of another width."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return Expr(x.k, x.converted("bitcast", llvm_type(dtype, lanes)), dtype, lanes)


def in_order(sums: Expr) -> Expr:
    """The same vector, but LLVM may not regroup the additions around it. With integers it would, and then spill."""
    floats = reinterpret(sums, FLOAT32)
    return reinterpret(instruction(f"arithmetic.fence.v{floats.lanes}f32", FLOAT32, floats), sums.dtype)
