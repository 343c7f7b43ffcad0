"""Convolution in one to three dimensions, transposed or not, and its gradients."""

from collections.abc import Sequence
from typing import Any

from netkiln import ops
from netkiln.frontends.aten.arguments import fixed, require
from netkiln.frontends.aten.layers import Sizes, batched, each_axis, only, sliding_window
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Needs, Shape, Size, Value, dim
from netkiln.ops.convolution import add_bias, conv_transpose, weight_gradient
from netkiln.ops.dynamic import with_shape
from netkiln.ops.linear import Window
from netkiln.ops.pooling import add_patches, patches


def _window(x: Value, weights: Value, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    require(weights.rank >= 3, "weight should have at least three dimensions")
    require(x.rank == weights.rank, f"Expected {weights.rank}-dimensional input for {weights.type}, but got {x.type}")
    require(x.dtype == weights.dtype, f"Input type ({x.dtype}) and weight type ({weights.dtype}) should be the same")
    return sliding_window(weights.rank - 2, weights.shape[2:], stride, padding, dilation)


def _transposed_sizes(x: Value, window: Window, output_padding: Sizes) -> Shape:
    extras = [fixed(each, "output_padding") for each in each_axis(output_padding, x.rank - 2, "output_padding")]
    fits = all(
        0 <= extra < max(*limits) for extra, *limits in zip(extras, window.strides, window.dilations, strict=True)
    )
    require(fits, "output padding must be smaller than either stride or dilation, and not negative")
    axes = zip(x.shape[2:], window.strides, window.spans, window.pads, extras, strict=True)
    return tuple((size - 1) * stride + span - 2 * pad + extra for size, stride, span, (pad, _), extra in axes)


def _conv(x: Value, weights: Value, window: Window, groups: int) -> Value:
    return ops.conv(x, weights, strides=window.strides, dilations=window.dilations, pads=window.pads, groups=groups)


@aten_op("convolution", "convolution_overrideable", "_convolution.default")
def convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    group_count: Size,
    *_: Any,
) -> Value:
    window, groups = _window(x, weights, stride, padding, dilation), fixed(group_count, "groups")
    require(groups > 0, "non-positive groups is not supported")
    require(weights.shape[0] != 0, f"Given groups={groups}, expected weight to be at least {groups} at dimension 0")
    require(0 in x.shape[:2] or 0 not in x.shape, "Only zero batch or zero channel inputs are supported")
    require(bias is None or bias.rank == 1, "the bias must have one dimension")
    if x.shape[1] == 0 == weights.shape[1] and not transposed:
        # PyTorch gives no channels for none, where the sum over nothing would give the bias.
        return ops.full([x.shape[0], 0, *window.slide_over(Needs(), x.shape[2:])], 0, x.dtype)
    if transposed:
        return add_bias(conv_transpose(x, weights, window, _transposed_sizes(x, window, output_padding), groups), bias)
    return add_bias(_conv(x, weights, window, groups), bias)


@aten_op("convolution_backward")
def convolution_backward(
    gradient: Value,
    x: Value,
    weights: Value,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    group_count: Size,
    wanted: Sequence[bool],
) -> list[Value | None]:
    window, groups = _window(x, weights, stride, padding, dilation), fixed(group_count, "groups")
    result = convolution(x, weights, None, stride, padding, dilation, transposed, output_padding, groups)
    gradient = with_shape(gradient, result.shape, "the gradient")
    if 0 in result.shape:
        outputs = weights.shape[1] * groups if transposed else weights.shape[0]
        return only(wanted, *(ops.full(shape, 0, x.dtype) for shape in (x.shape, weights.shape, [outputs])))
    of_bias = ops.reduce_sum(gradient, [0, *range(2, x.rank)], keepdims=False)
    if not transposed:
        of_input = conv_transpose(gradient, weights, window, x.shape[2:], groups)
        return only(wanted, of_input, weight_gradient(x, gradient, window, groups), of_bias)
    of_input = _conv(gradient, weights, window, groups)
    for axis in range(2, x.rank):  # output padding may leave room for more positions
        of_input = ops.narrow(of_input, axis, 0, x.shape[axis])
    return only(wanted, of_input, weight_gradient(gradient, x, window, groups), of_bias)


@aten_op("convolution_backward_overrideable")
def convolution_backward_overrideable(gradient: Value, x: Value, weights: Value, *options: Any) -> list[Value | None]:
    return convolution_backward(gradient, x, weights, None, *options)


@aten_op("im2col")
def unfold(x: Value, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    under = patches(batched(x, 2), sliding_window(2, kernel, stride, padding, dilation))
    return ops.reshape(under, [*x.shape[:-3], dim.product(under.shape[1:4]), dim.product(under.shape[4:])])


@aten_op("col2im")
def fold(x: Value, size: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Value:
    window, columns = sliding_window(2, kernel, stride, padding, dilation), batched(x, 1)
    spatial, taps = each_axis(size, 2, "output_size"), dim.product(window.kernel)
    channels, blocks = columns.shape[1] // taps, dim.product(window.slide_over(Needs(), spatial))
    columns = with_shape(columns, [columns.shape[0], channels * taps, blocks], "the input")
    image = add_patches(ops.reshape(columns, [columns.shape[0], channels, taps, blocks]), window, spatial)
    return ops.reshape(image, [*x.shape[:-2], channels, *spatial])


@aten_op("conv_tbc")
def time_major_convolution(x: Value, weights: Value, bias: Value, padding: int = 0) -> Value:
    """The input is (time, batch, channels), and the weights are (taps, inputs, outputs)."""
    require(x.rank == weights.rank == 3, "the input and the weight must have 3 dims")
    x, weights = ops.transpose(x, [1, 2, 0]), ops.transpose(weights, [2, 1, 0])
    return ops.transpose(convolution(x, weights, bias, [1], [padding], [1], False, [0], 1), [2, 0, 1])
