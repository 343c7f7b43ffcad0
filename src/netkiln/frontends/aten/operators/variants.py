"""Operators that are another with other arguments. PyTorch keeps them for its own kernels, and for old programs."""

import torch

from netkiln import ops
from netkiln.frontends.aten.dtypes import Operand, Scalar, from_torch, tensor_of
from netkiln.frontends.aten.layers import Sizes
from netkiln.frontends.aten.operators.arithmetic import add
from netkiln.frontends.aten.operators.convolution import convolution
from netkiln.frontends.aten.operators.reductions import aminmax
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.dynamic import provided, read_sizes
from netkiln.ops.numerics import is_finite

Maybe = Value | None


@aten_op("_add_relu")
def add_relu(a: Value, b: Operand, alpha: Scalar = 1) -> Value:
    return ops.relu(add(a, b, alpha))


@aten_op("_aminmax")
def extremes(x: Value, axis: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return aminmax(x, dim=axis, keepdim=keepdim)


@aten_op("range")
def inclusive_range(start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: torch.dtype | None = None) -> Value:
    first, last, stride = (tensor_of(each, from_torch(torch.float64)) for each in (start, end, step))
    steps = (last - first) / stride
    steps = provided(steps, is_finite(steps) & (steps >= 0), "the step must be nonzero and lead to the end")
    (count,) = read_sizes(ops.cast(steps, "int64") + 1)
    return ops.cast(first + ops.cast(ops.iota(count), first.dtype) * stride, from_torch(dtype))


@aten_op("_slow_conv2d_forward", "slow_conv3d_forward", "slow_conv_dilated2d", "slow_conv_dilated3d")
def slow_convolution(
    x: Value,
    weights: Value,
    kernel: Sizes,
    bias: Maybe = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
) -> Value:
    return convolution(x, weights, bias, stride, padding, dilation, False, (0,), 1)


@aten_op("slow_conv_transpose2d", "slow_conv_transpose3d")
def slow_transposed_convolution(
    x: Value,
    weights: Value,
    kernel: Sizes,
    bias: Maybe = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    dilation: Sizes = (1,),
) -> Value:
    return convolution(x, weights, bias, stride, padding, dilation, True, output_padding, 1)
