"""Arithmetic on two or three operands, with PyTorch's type promotion."""

from netkiln import ops
from netkiln.frontends.aten.dtypes import Operand, Scalar, computing, result_type
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value


@aten_op("add")
def add(a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    dtype = result_type(a, b)
    return ops.cast(computing(a, dtype) + computing(b, dtype) * computing(alpha, dtype), dtype)


@aten_op("mul")
def mul(a: Operand, b: Operand) -> Value:
    dtype = result_type(a, b)
    return ops.cast(computing(a, dtype) * computing(b, dtype), dtype)
