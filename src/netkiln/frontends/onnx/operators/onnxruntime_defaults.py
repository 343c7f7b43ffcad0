"""Operators that ONNX lacks, but that ONNX Runtime has in the standard domain. Its two norms are with the others."""

from netkiln import ops
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value
from netkiln.ops.activations import softplus


@onnx_op(name="MemcpyFromHost")
@onnx_op()
def MemcpyToHost(x: Value) -> Value:
    """A file that was optimised for a GPU has these."""
    return x


@onnx_op()
def ScaledTanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.tanh(x * beta) * alpha


@onnx_op()
def ParametricSoftplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(x * beta) * alpha
