"""Activation functions and their gradients."""

import math

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten.arguments import axis_of, require
from netkiln.frontends.aten.dtypes import Scalar, tensor_of
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops import activations
from netkiln.ops.nn import widening

aten_op("relu")(ops.relu)
aten_op("silu")(activations.silu)
aten_op("mish")(activations.mish)
aten_op("hardsigmoid")(activations.hard_sigmoid)
aten_op("hardswish")(activations.hard_swish)
aten_op("_prelu_kernel")(activations.leaky_relu)


@aten_op("sigmoid_backward")
@widening
def sigmoid_backward(gradient: Value, result: Value) -> Value:
    return gradient * (1 - result) * result


@aten_op("tanh_backward")
@widening
def tanh_backward(gradient: Value, result: Value) -> Value:
    return gradient * (1 - result * result)


@aten_op("threshold")
def threshold(x: Value, limit: Scalar, value: Scalar) -> Value:
    return ops.where(x <= tensor_of(limit, x.dtype), tensor_of(value, x.dtype), x)


@aten_op("threshold_backward")
def threshold_backward(gradient: Value, x: Value, limit: Scalar) -> Value:
    return ops.where(x <= tensor_of(limit, x.dtype), 0, gradient)


@aten_op("hardtanh")
def hardtanh(x: Value, low: Scalar = -1, high: Scalar = 1) -> Value:
    return ops.clip(x, tensor_of(low, x.dtype), tensor_of(high, x.dtype))


@aten_op("hardtanh_backward")
def hardtanh_backward(gradient: Value, x: Value, low: Scalar, high: Scalar) -> Value:
    return ops.where((x <= tensor_of(low, x.dtype)) | (x >= tensor_of(high, x.dtype)), 0, gradient)


@aten_op("leaky_relu")
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return activations.leaky_relu(x, slope)


@aten_op("leaky_relu_backward")
@widening
def leaky_relu_backward(gradient: Value, x: Value, slope: float, is_result: bool) -> Value:
    require(not is_result or slope >= 0, "an in-place leaky ReLU with a negative slope has no gradient")
    return ops.where(x > 0, gradient, gradient * slope)


@aten_op("rrelu_with_noise_functional")
def rrelu(
    x: Value, noise: Value, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> tuple[Value, Value]:
    require(low <= high, f"Lower bound should be less than or equal to the upper bound, but {low} > {high}")
    if not training:
        return leaky_relu(x, (low + high) / 2), noise
    draws = ops.random_uniform(x.shape, dtypes.arithmetic_dtype(x.dtype)) * (high - low) + low
    slopes = ops.where(x <= 0, ops.cast(draws, x.dtype), 1)
    return x * slopes, slopes


@aten_op("rrelu_with_noise_backward")
def rrelu_backward(
    gradient: Value, x: Value, noise: Value, low: float, high: float, training: bool, is_result: bool
) -> Value:
    return gradient * noise if training else leaky_relu_backward(gradient, x, (low + high) / 2, is_result)


@aten_op("_prelu_kernel_backward")
def prelu_backward(gradient: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    return ops.where(x > 0, gradient, gradient * slope), ops.where(x > 0, 0, gradient * x)


@aten_op("elu")
@widening
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return activations.elu(x, alpha, input_scale) * scale


@aten_op("celu")
def celu(x: Value, alpha: float = 1.0) -> Value:
    require(alpha != 0, "ZeroDivisionError: alpha cannot be 0 for CELU")
    return activations.elu(x, alpha, 1 / alpha)


@aten_op("elu_backward")
@widening
def elu_backward(gradient: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    require(not is_result or alpha >= 0, "an in-place ELU with a negative alpha has no gradient")
    below = x + alpha * scale if is_result else ops.exp(x * input_scale) * (alpha * scale)
    return gradient * ops.where(x <= 0, below * input_scale, scale)


def _is_exact(approximate: str) -> bool:
    require(approximate in ("none", "tanh"), "approximate argument must be either none or tanh.")
    return approximate == "none"


@aten_op("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x) if _is_exact(approximate) else ops.gelu_tanh(x)


@aten_op("gelu_backward")
@widening
def gelu_backward(gradient: Value, x: Value, *, approximate: str = "none") -> Value:
    square, scale = x * x, math.sqrt(2 / math.pi)
    if _is_exact(approximate):
        gate, slope = ops.erf(x * math.sqrt(0.5)), ops.exp(square * -0.5)
    else:
        gate = ops.tanh(x * (square * (0.044715 * scale) + scale))
        slope = (1 - gate * gate) * (square * (3 * 0.044715) + 1)
    return gradient * (gate + 1 + x * slope * scale) * 0.5


@aten_op("silu_backward")
@widening
def silu_backward(gradient: Value, x: Value) -> Value:
    gate = ops.sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


@aten_op("mish_backward")
@widening
def mish_backward(gradient: Value, x: Value) -> Value:
    gate = ops.tanh(activations.softplus(x))
    return gradient * (gate + x * ops.sigmoid(x) * (1 - gate * gate))


@aten_op("hardsigmoid_backward")
@widening
def hardsigmoid_backward(gradient: Value, x: Value) -> Value:
    return ops.where(ops.absolute(x) < 3, gradient / 6, 0)


@aten_op("hardswish_backward")
@widening
def hardswish_backward(gradient: Value, x: Value) -> Value:
    return ops.where(x <= -3, 0, ops.where(x < 3, gradient * (x / 3 + 0.5), gradient))


@aten_op("softplus")
@widening
def softplus(x: Value, beta: float = 1, limit: float = 20) -> Value:
    return ops.where(x * beta > limit, x, activations.softplus(x * beta) / beta)


@aten_op("softplus_backward")
@widening
def softplus_backward(gradient: Value, x: Value, beta: float, limit: float) -> Value:
    return ops.where(x * beta > limit, gradient, gradient * ops.sigmoid(x * beta))


@aten_op("log_sigmoid_forward")
def log_sigmoid(x: Value) -> tuple[Value, Value]:
    return -activations.softplus(-x), ops.exp(-ops.absolute(x))


@aten_op("log_sigmoid_backward")
def log_sigmoid_backward(gradient: Value, x: Value, buffer: Value) -> Value:
    return gradient * ops.sigmoid(-x)


@aten_op("hardshrink")
def hardshrink(x: Value, limit: float = 0.5) -> Value:
    return shrink_backward(x, x, limit)


@aten_op("softshrink")
@widening
def softshrink(x: Value, limit: float = 0.5) -> Value:
    require(limit >= 0, f"lambda must be in range [0, input dtype's max], but found to be {limit}")
    return x - ops.clip(x, -limit, limit)


@aten_op("hardshrink_backward", "softshrink_backward")
def shrink_backward(gradient: Value, x: Value, limit: float) -> Value:
    return ops.where(ops.absolute(x) <= limit, 0, gradient)


def _halves(x: Value, axis: int) -> tuple[Value, Value]:
    require(x.rank, "glu does not support 0-dimensional tensors")
    axis = axis_of(axis, x.rank)
    require(x.shape[axis] % 2 != 1, f"Halving dimension must be even, but dimension {axis} is size {x.shape[axis]}")
    pair = ops.move_axis(ops.reshape(x, [*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :]]), axis, 0)
    return pair[0], pair[1]


@aten_op("glu")
@widening
def glu(x: Value, axis: int = -1) -> Value:
    values, gates = _halves(x, axis)
    return values * ops.sigmoid(gates)


@aten_op("glu_backward")
@widening
def glu_backward(gradient: Value, x: Value, axis: int) -> Value:
    values, gates = _halves(x, axis)
    gates = ops.sigmoid(gates)
    return ops.concat([gradient * gates, sigmoid_backward(gradient * values, gates)], axis)
