"""Activation functions."""

import math

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.onnx.operators.choices import choose
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value
from netkiln.ops import activations
from netkiln.ops.core import axes_from, normalize_axis
from netkiln.ops.indexing import positions
from netkiln.ops.nn import widening
from netkiln.ops.reduction import arg_extreme

_FLOAT32_MAX = dtypes.finite_range(dtypes.FLOAT32)[1]


onnx_op(name="Relu")(ops.relu)
onnx_op(name="Sigmoid")(ops.sigmoid)
onnx_op(name="Softplus")(activations.softplus)
onnx_op(since=7, name="PRelu")(activations.leaky_relu)
onnx_op(since=14, name="HardSwish")(activations.hard_swish)
onnx_op(since=18, name="Mish")(activations.mish)


@onnx_op(since=6)
def Clip_6(x: Value, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Value:
    return ops.clip(x, min, max)


@onnx_op(since=11)
def Clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if low is not None:
        x = ops.maximum(x, ops.reshape(low, ()))
    return x if high is None else ops.minimum(x, ops.reshape(high, ()))


@onnx_op(since=20)
def Gelu(x: Value, *, approximate: str = "none") -> Value:
    return choose("approximate", approximate, {"none": ops.gelu, "tanh": ops.gelu_tanh})(x)


@onnx_op()
def LeakyRelu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@onnx_op(since=10)
def ThresholdedRelu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@onnx_op()
def Elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@onnx_op(since=6)
@widening
def Selu(x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    return activations.elu(x, alpha) * gamma


@onnx_op(since=12)
def Celu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha, 1 / alpha if alpha else math.inf)


@onnx_op()
def HardSigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@onnx_op(since=24)
@widening
def Swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * ops.sigmoid(x if alpha == 1 else x * alpha)


@onnx_op()
@widening
def Softsign(x: Value) -> Value:
    return x / (ops.absolute(x) + 1)


@onnx_op(since=9)
def Shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = ops.cast(x, dtypes.arithmetic_dtype(x.dtype) if dtypes.is_float(x.dtype) else dtypes.FLOAT64)
    return ops.cast(ops.where(wide < -lambd, wide + bias, ops.where(wide > lambd, wide - bias, 0)), x.dtype)


@onnx_op()
def Softmax_1(x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, the softmaxes took all the axes from `axis` on as one."""
    return ops.softmax(x, axes_from(axis, x.rank))


@onnx_op(since=13)
def Softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.softmax(x, axis)


@onnx_op()
def LogSoftmax_1(x: Value, *, axis: int = 1) -> Value:
    return ops.log_softmax(x, axes_from(axis, x.rank))


@onnx_op(since=13)
def LogSoftmax(x: Value, *, axis: int = -1) -> Value:
    return ops.log_softmax(x, axis)


@onnx_op()
def Hardmax_1(x: Value, *, axis: int = 1) -> Value:
    rows = ops.reshape(x, [*x.shape[: normalize_axis(axis, x.rank)], -1])
    return ops.reshape(Hardmax(rows), x.shape)


@onnx_op(since=13)
def Hardmax(x: Value, *, axis: int = -1) -> Value:
    return ops.cast(ops.equal(positions(x.shape, axis), arg_extreme(x, axis)), x.dtype)
