"""Convolutions that are built from the ordinary one. Tensors are (batch, channels, *spatial)."""

from __future__ import annotations

from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Shape, Size, Value, dim
from netkiln.ops.core import with_size
from netkiln.ops.dynamic import checked
from netkiln.ops.indexing import windows
from netkiln.ops.linear import Window, conv
from netkiln.ops.movement import expand_dims, flip, move_axis, narrow, pad, pad_axis, reshape, transpose
from netkiln.ops.nn import per_channel
from netkiln.ops.reduction import reduce_sum


def add_bias(y: Value, bias: Value | None) -> Value:
    """Adds one value to each channel."""
    if bias is None:
        return y
    message = "the bias has {0} elements, but there are {1} channels"
    return y + per_channel(checked(bias, lambda needs: needs.equal(bias.size, y.shape[1], message)), y)


def conv_transpose(x: Value, weights: Value, window: Window, spatial: Shape, groups: int = 1) -> Value:
    """The adjoint of convolving a tensor of the sizes `spatial`. `weights` is (channels, outputs / groups, *kernel).

    Outputs that are a stride apart use the same taps. So each such phase is an ordinary convolution, and one
    convolution with more output channels computes them all.
    """
    if x.rank != weights.rank or not len(spatial) == len(window.kernel) == x.rank - 2 or groups < 1:
        raise ModelError(f"cannot convolve {x.type} with {weights.type} in {groups} groups, transposed")

    def channels_fit(needs: Needs) -> None:
        needs.equal(x.shape[1], weights.shape[0], "the input has {0} channels, but the weights take {1}")
        needs.nonnegative(-(x.shape[1] % groups), "{0} channels do not split into {1} groups", x.shape[1], groups)

    dilations = list(window.dilations)
    for axis, stride in enumerate(window.strides):
        if stride > 1:
            weights, dilations[axis] = spread(weights, 2 + axis, dilations[axis]), 1
    phased = _split_into_phases(checked(weights, channels_fit), window.strides, groups)

    pads: list[tuple[Size, Size]] = []
    for axis, ((before, _), stride) in enumerate(zip(window.pads, window.strides, strict=True)):
        reach = (phased.shape[2 + axis] - 1) * dilations[axis]
        pads.append((reach - before // stride, dim.ceil_div(before + spatial[axis], stride) - x.shape[2 + axis]))
    y = _interleave(conv(x, phased, dilations=dilations, pads=pads, groups=groups), window.strides, groups)
    for axis, ((before, _), stride) in enumerate(zip(window.pads, window.strides, strict=True)):
        y = narrow(y, 2 + axis, before % stride, spatial[axis])
    return y


def weight_gradient(x: Value, gradient: Value, window: Window, groups: int = 1) -> Value:
    """The gradient of the weights with which `x` was convolved, given that of the result."""
    batch, outputs, *counts = gradient.shape
    under = pad(move_axis(x, 1, -1), [(0, 0), *window.pads, (0, 0)])
    for axis in reversed(range(len(counts))):
        sizes = counts[axis], window.kernel[axis], window.strides[axis], window.dilations[axis]
        under = windows(under, 1 + axis, *sizes)
    under = transpose(under, [0, *range(1, under.rank - 1, 2), *range(2, under.rank - 1, 2), under.rank - 1])
    pixels, taps, channels = batch * dim.product(counts), dim.product(window.kernel), x.shape[1] // groups
    under = reshape(under, [pixels, taps, groups, channels])
    rows = reshape(move_axis(gradient, 1, -1), [pixels, 1, groups, outputs // groups])
    if groups > 1 and channels == 1:  # depthwise, which is a reduction
        sums = transpose(reduce_sum(under * rows, 0), [0, 2, 3, 1])
    else:
        columns = reshape(transpose(under, [2, 0, 1, 3]), [groups, pixels, taps * channels])
        sums = transpose(rows, [1, 2, 3, 0]) @ columns
    return move_axis(reshape(sums, [outputs, *window.kernel, channels]), -1, 1)


def spread(x: Value, axis: int, distance: int) -> Value:
    """Puts zeros between the elements along `axis`, until they are `distance` apart."""
    if distance == 1:
        return x
    spaced = pad_axis(expand_dims(x, axis + 1), axis + 1, 0, distance - 1)
    return pad_axis(reshape(spaced, with_size(x.shape, axis, x.shape[axis] * distance)), axis, 0, 1 - distance)


def _split_into_phases(weights: Value, strides: tuple[int, ...], groups: int) -> Value:
    """(channels, outputs, *kernel) as (groups * phases * outputs, channels / groups, *taps), with taps reversed."""
    channels, outputs = weights.shape[0] // groups, weights.shape[1]
    taps = [dim.ceil_div(size, stride) for size, stride in zip(weights.shape[2:], strides, strict=True)]
    for axis, (count, stride) in enumerate(zip(taps, strides, strict=True), 2):
        weights = pad_axis(weights, axis, 0, count * stride - weights.shape[axis])
    split = reshape(weights, [groups, channels, outputs, *_alternate(taps, strides)])
    tap_axes, phase_axes = range(3, split.rank, 2), range(4, split.rank, 2)
    for axis in tap_axes:
        split = flip(split, axis)
    ordered = transpose(split, [0, *phase_axes, 2, 1, *tap_axes])
    return reshape(ordered, [groups * dim.product(strides) * outputs, channels, *taps])


def _interleave(y: Value, strides: tuple[int, ...], groups: int) -> Value:
    """Moves the phases from the channels into the spatial axes."""
    if dim.product(strides) == 1:
        return y
    y = move_axis(y, 1, -1)  # the layout that the convolution leaves, and that the next one wants
    batch, *counts, channels = y.shape
    outputs, rank = channels // (groups * dim.product(strides)), len(counts)
    split = reshape(y, [batch, *counts, groups, *strides, outputs])
    pairs = [axis for each in range(rank) for axis in (1 + each, 2 + rank + each)]
    spatial = [count * stride for count, stride in zip(counts, strides, strict=True)]
    ordered = transpose(split, [0, *pairs, 1 + rank, split.rank - 1])
    return move_axis(reshape(ordered, [batch, *spatial, groups * outputs]), -1, 1)


def _alternate(first: list[Size], second: tuple[int, ...]) -> list[Size]:
    return [size for pair in zip(first, second, strict=True) for size in pair]
