"""Convolutions."""

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import known_ints, known_size, sizes_in
from netkiln.frontends.onnx.operators import sliding
from netkiln.frontends.onnx.operators.choices import one_of
from netkiln.frontends.onnx.operators.sliding import Ints, explicit_window, kernel_of, sliding_window
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Size, Value, dim
from netkiln.ops.convolution import add_bias, conv_transpose
from netkiln.ops.nn import widening
from netkiln.ops.pooling import add_patches
from netkiln.ops.sampling import deformable_conv


@onnx_op()
@widening
def Conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = sliding_window(x, kernel_of(weights, kernel_shape), strides, dilations, pads, auto_pad)
    return add_bias(ops.conv(x, weights, strides=strides, dilations=dilations, pads=window.pads, groups=group), bias)


@onnx_op()
@widening
def ConvTranspose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    spatial = sliding.spatial_shape(x)
    window = explicit_window(
        kernel_of(weights, kernel_shape), strides, dilations, pads if sliding.is_explicit(auto_pad) else None
    )
    extras = output_padding or [0] * len(spatial)
    if output_shape and len(output_shape) == x.rank:  # some exporters count the batch and the channels
        output_shape = output_shape[2:]
    if any(len(each) != len(spatial) for each in (window.kernel, extras, output_shape or spatial)):
        raise ModelError(f"the kernel, output_padding and output_shape must have the spatial axes of {x.type}")

    crops: list[tuple[Size, Size]] = []
    sizes: list[Size] = []
    for axis, size in enumerate(spatial):
        whole = (size - 1) * window.strides[axis] + window.spans[axis] + extras[axis]
        if output_shape or sliding.keeps_size(auto_pad):
            sizes.append(output_shape[axis] if output_shape else size * window.strides[axis])
            crops.append(sliding.split_padding(dim.maximum(whole - sizes[axis], 0), auto_pad))
        else:
            crops.append(window.pads[axis])
            sizes.append(whole - sum(window.pads[axis]))
    return add_bias(conv_transpose(x, weights, window._replace(pads=tuple(crops)), tuple(sizes), group), bias)


@onnx_op(since=19)
@widening
def DeformConv(
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = sliding_window(x, kernel_of(weights, kernel_shape), strides, dilations, pads)
    return add_bias(deformable_conv(x, weights, offset, mask, window, group, offset_group), bias)


@onnx_op(since=27)
def CausalConvWithState(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    if x.rank != 3 or weights.rank != 3:
        raise ModelError(f"the input and the weights must have rank 3, not {x.type} and {weights.type}")
    batch, channels, length = x.shape
    history = ops.window(kernel_of(weights, None), dilations=[dilation]).spans[0] - 1
    past_shape = [batch, channels, history]
    past = ops.full(past_shape, 0, x.dtype) if past_state is None else ops.reshape(past_state, past_shape)
    samples = ops.concat([past, x], 2)
    # An empty input still leaves the window one position, which is then cut off.
    spare = 0 if isinstance(length, int) and length > 0 else 1
    wide = ops.cast(samples, dtypes.arithmetic_dtype(x.dtype))
    groups = known_size(weights.shape[0], "the number of channels")
    y = ops.narrow(Conv(wide, weights, bias, dilations=[dilation], group=groups, pads=[0, spare]), 2, 0, length)
    if one_of("activation", activation, ("none", "silu", "swish")) != "none":
        y = y * ops.sigmoid(y)
    return ops.cast(y, x.dtype), ops.narrow(samples, 2, length, history)


@onnx_op(since=18)
@widening
def Col2Im(
    columns: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = explicit_window(known_ints(block_shape, "the block's shape"), strides, dilations, pads)
    spatial = sizes_in(image_shape, "the image's shape")
    if columns.rank != 3 or len(spatial) != len(window.kernel):
        raise ModelError(f"cannot fold {columns.type} into {len(spatial)} axes with a block of {len(window.kernel)}")
    batch, rows, blocks = columns.shape
    taps = dim.product(window.kernel)
    return add_patches(ops.reshape(columns, [batch, rows // taps, taps, blocks]), window, spatial)
