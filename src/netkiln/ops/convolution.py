"""Convolutions that are built from the ordinary one. Tensors are (batch, channels, *spatial)."""

import itertools
import math
from typing import NamedTuple

from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Shape, Size, Value, dim
from netkiln.ops.core import with_size
from netkiln.ops.dynamic import checked
from netkiln.ops.indexing import windows
from netkiln.ops.linear import Window, conv
from netkiln.ops.movement import concat, expand_dims, full, move_axis, narrow, pad, pad_axis, reshape, transpose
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

    Outputs that are a stride apart use the same taps. So each such phase is an ordinary convolution, and phases
    that read the same inputs share one. No tap is filled up with a zero weight, which would pass on a NaN.
    """
    if x.rank != weights.rank or not len(spatial) == len(window.kernel) == x.rank - 2 or groups < 1:
        raise ModelError(f"cannot convolve {x.type} with {weights.type} in {groups} groups, transposed")

    def channels_fit(needs: Needs) -> None:
        needs.equal(x.shape[1], weights.shape[0], "the input has {0} channels, but the weights take {1}")
        needs.nonnegative(-(x.shape[1] % groups), "{0} channels do not split into {1} groups", x.shape[1], groups)

    split = _split_into_phases(checked(weights, channels_fit), window, groups)
    starts = [before // stride for (before, _), stride in zip(window.pads, window.strides, strict=True)]
    ends = [dim.ceil_div(pads[0] + size, n) for pads, size, n in zip(window.pads, spatial, window.strides, strict=True)]

    def convolve(chosen: tuple[_Phases, ...]) -> Value:
        """The results for these phases of the first axes, and every phase of the others."""
        axis = len(chosen)
        if axis == len(spatial):
            return _convolve_phases(x, split, chosen, starts, ends)
        runs = _phase_runs(window.kernel[axis], window.strides[axis], window.dilations[axis])
        return concat([convolve((*chosen, each)) for each in runs], x.rank + axis)

    y = _interleave(convolve(()))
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


def dilate(x: Value, axis: int, distance: int) -> Value:
    """Puts zeros between the elements along `axis`, until they are `distance` apart."""
    if distance == 1:
        return x
    spaced = pad_axis(expand_dims(x, axis + 1), axis + 1, 0, distance - 1)
    return pad_axis(reshape(spaced, with_size(x.shape, axis, x.shape[axis] * distance)), axis, 0, 1 - distance)


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, whose results read the inputs at the same distances behind them."""

    first: int
    length: int
    distances: range


def _phase_runs(kernel: int, stride: int, dilation: int) -> list[_Phases]:
    distances: list[list[int]] = [[] for _ in range(stride)]
    for tap in range(kernel):
        distances[tap * dilation % stride].append(tap * dilation // stride)
    step, runs = dilation // math.gcd(stride, dilation), list[_Phases]()
    for shared, phases in itertools.groupby(range(stride), distances.__getitem__):
        first, *others = phases
        runs.append(_Phases(first, 1 + len(others), range(shared[0], shared[-1] + 1, step) if shared else range(0)))
    return runs


def _split_into_phases(weights: Value, window: Window, groups: int) -> Value:
    """(channels, outputs, *kernel) as (groups, *phases, outputs, channels / groups, *distances)."""
    channels, outputs = weights.shape[0] // groups, weights.shape[1]
    distances = [dim.ceil_div(span, stride) for span, stride in zip(window.spans, window.strides, strict=True)]
    for axis, (count, stride, dilation) in enumerate(zip(distances, window.strides, window.dilations, strict=True), 2):
        weights = dilate(weights, axis, dilation)
        weights = pad_axis(weights, axis, 0, count * stride - weights.shape[axis])
    alternating = [size for pair in zip(distances, window.strides, strict=True) for size in pair]
    split = reshape(weights, [groups, channels, outputs, *alternating])
    return transpose(split, [0, *range(4, split.rank, 2), 2, 1, *range(3, split.rank, 2)])


def _convolve_phases(
    x: Value, split: Value, chosen: tuple[_Phases, ...], starts: list[Size], ends: list[Size]
) -> Value:
    """As (batch, *positions, groups, *phases, outputs): channels last, as the next convolution wants them."""
    rank = len(chosen)
    groups, (outputs, channels) = split.shape[0], split.shape[1 + rank : 3 + rank]
    positions = [end - start for start, end in zip(starts, ends, strict=True)]
    shape = [x.shape[0], *positions, groups, *(each.length for each in chosen), outputs]
    if not all(each.distances for each in chosen):
        return full(shape, 0, x.dtype)
    pads: list[tuple[Size, Size]] = []
    for axis, (first, length, distances) in enumerate(chosen):
        split = narrow(split, 1 + axis, first, length)
        split = narrow(split, 3 + rank + axis, distances[-1], len(distances), -distances.step)
        pads.append((distances[-1] - starts[axis], ends[axis] - x.shape[2 + axis] - distances[0]))
    filters = reshape(split, [dim.product(shape[1 + rank :]), channels, *split.shape[-rank:]])
    assert isinstance(groups, int)
    y = conv(x, filters, dilations=[each.distances.step for each in chosen], pads=pads, groups=groups)
    return reshape(move_axis(y, 1, -1), shape)


def _interleave(y: Value) -> Value:
    """Moves each axis's phases in among its positions, and the channels to the front."""
    rank = (y.rank - 3) // 2
    pairs = [(1 + axis, 2 + rank + axis) for axis in range(rank)]
    spatial = [y.shape[position] * y.shape[phase] for position, phase in pairs]
    ordered = transpose(y, [0, *itertools.chain(*pairs), 1 + rank, y.rank - 1])
    return move_axis(reshape(ordered, [y.shape[0], *spatial, y.shape[1 + rank] * y.shape[-1]]), -1, 1)
