"""Reading a tensor (batch, channels, *spatial) at positions that data gives and that lie between its elements."""

import functools
import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, FLOAT64, INT64, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Shape, Size, Value, dim
from netkiln.ops.core import as_value
from netkiln.ops.dynamic import checked
from netkiln.ops.elementwise import absolute, cast, clip, floor, minimum, remainder, rint, where
from netkiln.ops.indexing import gather, iota, positions
from netkiln.ops.linear import Window
from netkiln.ops.movement import broadcast_to, expand_dims, reshape, transpose
from netkiln.ops.pooling import tap_positions
from netkiln.ops.reduction import reduce_sum
from netkiln.ops.resize import Mode, cubic_weight

# What lies beyond an axis. A mirror stands on the centre of the last element, or on its outer edge.
Beyond: TypeAlias = Literal["zeros", "border", "mirror_at_centre", "mirror_at_edge"]

_FAR = 2.0**48  # beyond every axis, and safe to turn into an integer


def sample(x: Value, coordinates: Sequence[Value], mode: Mode, beyond: Beyond) -> Value:
    """`x` at some points, as (batch, channels, points). Each spatial axis has `coordinates` (batch, points)."""
    rank = len(coordinates)
    indices, weights, inside = [], [], []
    for axis, (coordinate, length) in enumerate(zip(coordinates, x.shape[2:], strict=True)):
        coordinate = clip(coordinate, -_FAR, _FAR)
        if mode == "nearest":
            index = cast(rint(coordinate), INT64)
        else:
            count = 2 if mode == "linear" else 4
            offsets = reshape(iota(count) + (1 - count // 2), [count, *[1] * (rank + 1 - axis)])
            index = cast(floor(coordinate), INT64) + offsets
            distance = absolute(coordinate - floor(coordinate) - cast(offsets, coordinate.dtype))
            weights.append(1 - distance if mode == "linear" else cubic_weight(distance, -0.75))
        inside.append((index >= 0) & (index < length))
        indices.append(fold_into_axis(index, length, beyond))

    # A plane at a time, which stays in the cache. Its points share one index with every other plane's.
    batch, channels, *spatial = x.shape
    flat = functools.reduce(operator.add, [each * dim.product(spatial[n + 1 :]) for n, each in enumerate(indices)])
    planes = [reshape(iota(batch), [batch, 1, 1]), expand_dims(iota(channels), 1)]
    values = gather(reshape(x, [batch, channels, dim.product(spatial)]), [*planes, expand_dims(flat, -2)])
    if beyond == "zeros":
        values = where(expand_dims(functools.reduce(operator.and_, inside), -2), values, cast(as_value(0), x.dtype))
    if mode == "nearest":
        return values
    weight = cast(expand_dims(functools.reduce(operator.mul, weights), -2), x.dtype)
    return reduce_sum(values * weight, range(rank), keepdims=False)


def fold_into_axis(index: Value, length: Size, beyond: Beyond) -> Value:
    if beyond == "mirror_at_centre":
        phase = remainder(absolute(index), 2 * length - 2)
        return minimum(phase, (2 * length - 2) - phase)
    if beyond == "mirror_at_edge":
        phase = remainder(where(index < 0, -1 - index, index), 2 * length)
        return minimum(phase, (2 * length - 1) - phase)
    return clip(index, 0, length - 1)


def _float_for(dtype: DType) -> DType:
    return FLOAT64 if dtype.itemsize >= (8 if dtypes.is_float(dtype) else 4) else FLOAT32


def grid_sample(
    x: Value, grid: Value, *, mode: Mode, padding: Literal["zeros", "border", "reflection"], align_corners: bool
) -> Value:
    """`grid` is (batch, *spatial, axes). Its coordinates run from -1 to 1, and the last spatial axis comes first."""
    rank = x.rank - 2
    if rank < 1 or grid.rank != x.rank:
        raise ModelError(f"cannot sample {x.type} at a grid of {grid.type}")
    batch, *spatial, _ = grid.shape

    def sizes_fit(needs: Needs) -> None:
        needs.equal(batch, x.shape[0], "the grid has {0} samples and the input {1}")
        needs.equal(grid.shape[-1], rank, "the grid has {0} coordinates for {1} axes")

    points = reshape(checked(grid, sizes_fit), [x.shape[0], dim.product(spatial), rank])
    coordinates = []
    for axis, length in enumerate(x.shape[2:]):
        doubled = cast(points[..., rank - 1 - axis], _float_for(grid.dtype)) + 1
        coordinates.append(doubled / 2 * (length - 1) if align_corners else (doubled * length - 1) / 2)
    mirror: Beyond = "mirror_at_centre" if align_corners else "mirror_at_edge"
    wide = x if mode == "nearest" else cast(x, _float_for(x.dtype))
    values = sample(wide, coordinates, mode, mirror if padding == "reflection" else padding)
    return cast(reshape(values, [*x.shape[:2], *spatial]), x.dtype)


def affine_grid(theta: Value, spatial: Shape, *, align_corners: bool) -> Value:
    """The grid for `grid_sample` that applies the matrices `theta` (batch, axes, axes + 1)."""
    rank = len(spatial)
    if theta.rank != 3:
        raise ModelError(f"theta must be (batch, {rank}, {rank + 1}), not {theta.type}")
    wide = cast(theta, dtypes.arithmetic_dtype(theta.dtype))
    matrices = reshape(wide, [theta.shape[0], *[1] * rank, rank, rank + 1])
    grid = matrices[..., rank]
    for axis, length in enumerate(spatial):
        doubled = cast(positions((*spatial, rank), axis) * 2, wide.dtype)
        coordinate = doubled / dim.maximum(length - 1, 1) - 1 if align_corners else (doubled + 1) / length - 1
        grid = grid + matrices[..., rank - 1 - axis] * coordinate
    return cast(grid, theta.dtype)


def deformable_conv(
    x: Value, weights: Value, offsets: Value, mask: Value | None, window: Window, groups: int, offset_groups: int
) -> Value:
    """A convolution whose taps are moved by `offsets` (batch, offset groups * taps * axes, *positions)."""
    if min(groups, offset_groups) < 1:
        raise ModelError("the numbers of groups must be positive")
    batch, channels, *spatial = x.shape
    counts = window.slide_over(Needs(), tuple(spatial))
    rank, planes = len(spatial), batch * offset_groups
    taps, places = dim.product(window.kernel), dim.product(counts)
    offsets = reshape(offsets, [planes, *window.kernel, rank, *counts])

    coordinates = []
    for axis in range(rank):
        regular = transpose(tap_positions(window, axis, counts[axis]), [1, 0])
        regular = expand_dims(regular, [each for each in range(2 * rank) if each % rank != axis])
        moved = offsets[(slice(None),) * (1 + rank) + (axis,)] + cast(regular, x.dtype)
        coordinates.append(reshape(broadcast_to(moved, [planes, *window.kernel, *counts]), [planes, taps * places]))
    values = sample(reshape(x, [planes, channels // offset_groups, *spatial]), coordinates, "linear", "zeros")
    if mask is not None:
        values = values * reshape(mask, [planes, 1, taps * places])

    depth, outputs = channels // groups * taps, weights.shape[0]
    columns = reshape(values, [batch, groups, depth, places])
    return reshape(reshape(weights, [groups, outputs // groups, depth]) @ columns, [batch, outputs, *counts])
