"""Upsampling, sampling at a grid and padding, and their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, FLOAT64, INT64
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.dtypes import Scalar, computing, tensor_of
from netkiln.frontends.aten.layers import Sizes, batched, only
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Needs, Size, Value, dim
from netkiln.ops import sampling
from netkiln.ops.dynamic import checked
from netkiln.ops.gradients import adjoint, pull_back
from netkiln.ops.resize import Alignment, Method, Mode, Target, resize


def _axes(x: Value, size: Sizes, scales: Sequence[float | None]) -> list[tuple[int, Size, float | None]]:
    require(x.rank == 2 + len(size), f"Expected a {2 + len(size)}D input, but got {x.type}")
    require(0 not in (*x.shape[2:], *size), "Input and output sizes should be greater than 0")
    given = [scale if scale and scale > 0 else None for scale in (*scales, *[None] * len(size))]
    return list(zip(range(2, x.rank), size, given, strict=False))


def nearest(centred: bool, x: Value, size: Sizes, *scales: float | None) -> Value:
    """Which element is nearest turns on rounding, so the positions are PyTorch's to the bit."""
    for axis, count, scale in reversed(_axes(x, size, scales)):
        length = x.shape[axis]
        factor = next((each for each in (1, 2, 4, 8) if count == each * length and scale in (None, each)), None)
        if factor:
            x = resize(x, [Target(axis, count)], Method())
            continue
        step = tensor_of(1 / scale, FLOAT32) if scale else tensor_of(length, FLOAT32) / tensor_of(count, FLOAT32)
        source = (ops.cast(ops.iota(count), FLOAT32) + 0.5 * centred) * step
        x = ops.take(x, ops.minimum(ops.cast(source, INT64), length - 1), axis)
    return x


def interpolate(mode: Mode, antialias: bool, x: Value, size: Sizes, corners: bool, *scales: float | None) -> Value:
    targets = []
    for axis, count, scale in _axes(x, size, scales):
        factor = None if corners or scale is None else tensor_of(scale, FLOAT64)
        if corners and antialias:  # PyTorch then takes the corners' scale, but does not align them
            factor = tensor_of(count - 1, FLOAT64) / dim.maximum(x.shape[axis] - 1, 0)
            factor = ops.where(factor > 0, factor, math.inf)
        if count != x.shape[axis] or (mode == "cubic" and not antialias):
            targets.append(Target(axis, count, factor))
    alignment: Alignment = "align_corners" if corners and not antialias else "half_pixel"
    sharpness = -0.5 if antialias else -0.75
    return resize(x, targets, Method(mode, alignment, "floor", sharpness, antialias, exclude_outside=antialias))


def upsample_backward(forward: Callable[..., Value], gradient: Value, size: Sizes, shape: Sizes, *rest: Any) -> Value:
    return adjoint(lambda x: forward(x, size, *rest), tuple(shape), gradient)


_UPSAMPLING: dict[str, Callable[..., Value]] = {
    **{f"upsample_nearest{rank}d": partial(nearest, False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(nearest, True) for rank in (1, 2, 3)},
    **{f"upsample_{name}": partial(interpolate, "linear", False) for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": partial(interpolate, "cubic", False),
    "_upsample_bilinear2d_aa": partial(interpolate, "linear", True),
    "_upsample_bicubic2d_aa": partial(interpolate, "cubic", True),
}
for _name, _function in _UPSAMPLING.items():
    aten_op(f"{_name}.default")(_function)
    aten_op(f"{_name}_backward")(partial(upsample_backward, _function))

_MODES: tuple[Mode, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[Literal["zeros", "border", "reflection"], ...] = ("zeros", "border", "reflection")


@aten_op("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    require(mode in range(3 if x.rank == 4 else 2) and padding in range(3), "the mode or the padding is not valid")
    require(x.dtype == grid.dtype, f"expected input and grid to have same dtype, but got {x.dtype} and {grid.dtype}")
    return sampling.grid_sample(x, grid, mode=_MODES[mode], padding=_PADDINGS[padding], align_corners=corners)


@aten_op("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    gradient: Value, x: Value, grid: Value, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> list[Value | None]:
    forward = partial(grid_sample, mode=mode, padding=padding, corners=corners)
    found = pull_back(forward, [computing(x, x.dtype), computing(grid, x.dtype)], computing(gradient, x.dtype))
    return only([wanted[0], True], *(ops.cast(each, x.dtype) for each in found))


@aten_op("affine_grid_generator")
def affine_grid(theta: Value, size: Sizes, corners: bool) -> Value:
    return sampling.affine_grid(theta, tuple(size[2:]), align_corners=corners)


def _pairs(x: Value, padding: Sizes) -> list[tuple[Size, Size]]:
    """For each axis. PyTorch lists them from the last."""
    require(len(padding) % 2 == 0 and len(padding) <= 2 * x.rank, f"{x.type} cannot be padded by {list(padding)}")
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]


@aten_op("constant_pad_nd")
def constant_pad(x: Value, padding: Sizes, fill: Scalar = 0) -> Value:
    return ops.pad(x, _pairs(x, padding), tensor_of(fill, x.dtype))


def pad_from_within(beyond: sampling.Beyond, x: Value, padding: Sizes) -> Value:
    batched(x, len(padding) // 2)
    for axis, (before, after) in reversed(list(enumerate(_pairs(x, padding)))):
        if (before, after) != (0, 0):
            x = _extended(x, axis, before, after, beyond)
    return x


def _extended(x: Value, axis: int, before: Size, after: Size, beyond: sampling.Beyond) -> Value:
    length = x.shape[axis]

    def fits(needs: Needs) -> None:
        needs.at_least(before + length + after, 1, "the padded axis would have the size {0}")
        if beyond != "border":
            message = "Padding size should be less than the corresponding input dimension, but {1} is not below {0}"
            needs.nonnegative(length - 1 - dim.maximum(before, after), message, length, dim.maximum(before, after))

    x = checked(x, fits)
    return ops.take(x, sampling.fold_into_axis(ops.iota(before + length + after) - before, length, beyond), axis)


def pad_backward(beyond: sampling.Beyond, gradient: Value, x: Value, padding: Sizes) -> Value:
    return adjoint(lambda x: pad_from_within(beyond, x, padding), x.shape, gradient)


_PADDING: dict[str, sampling.Beyond] = {"reflection": "mirror_at_centre", "replication": "border"}
for _name, _beyond in _PADDING.items():
    aten_op(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(partial(pad_from_within, _beyond))
    aten_op(*(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)))(partial(pad_backward, _beyond))
