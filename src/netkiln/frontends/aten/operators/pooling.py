"""Pooling over windows of one size, or adaptively to a size, and its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

from netkiln import ops
from netkiln.base.dtypes import INT64
from netkiln.base.limits import MAX_SIZE
from netkiln.frontends.aten.arguments import at_least, require
from netkiln.frontends.aten.dtypes import tensor_of
from netkiln.frontends.aten.layers import Sizes, batched, each_axis, sliding_window
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value, dim
from netkiln.ops import adaptive, pooling
from netkiln.ops.dynamic import with_shape
from netkiln.ops.gradients import adjoint
from netkiln.ops.indexing import along_axis, positions
from netkiln.ops.linear import Window


def _pooled(x: Value, rank: int, pool: Callable[[Value], Value]) -> Value:
    images = batched(x, rank)
    require(0 not in images.shape[2:], f"Expected an input with non-zero spatial sizes, but got {x.type}")
    result = pool(images)
    return ops.reshape(result, result.shape[-x.rank :])


def _window(rank: int, kernel: Sizes, stride: Sizes, padding: Sizes | int, dilation: Sizes | int = 1) -> Window:
    window = sliding_window(rank, kernel, stride or kernel, padding, dilation)
    fits = all(dim.bounds(pad)[0] <= size // 2 for (pad, _), size in zip(window.pads, window.kernel, strict=True))
    require(fits, "pad should be at most half of effective kernel size")
    return window


def max_pool(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    window = _window(rank, kernel, stride, padding, dilation)
    parts = pooling.max_pool, pooling.max_pool_indices
    return [_pooled(x, rank, partial(part, window=window, ceil_mode=ceil_mode)) for part in parts]


def adaptive_max_pool(rank: int, x: Value, size: Sizes) -> list[Value]:
    parts = adaptive.max_pool, adaptive.max_pool_indices
    return [_pooled(x, rank, partial(part, spatial=each_axis(size, rank, "output_size"))) for part in parts]


def _fractional_starts(samples: Value, room: Size, count: Size) -> Value:
    """(channels, count): where the windows start, rounded as PyTorch does it. The last starts at `room`."""
    step = tensor_of(room, samples.dtype) / dim.maximum(count - 1, 1)
    number = ops.iota(count)
    starts = ops.cast((ops.cast(number, samples.dtype) + samples) * step, INT64) - ops.cast(samples * step, INT64)
    return ops.where(number < count - 1, starts, room)


def fractional_max_pool(rank: int, x: Value, kernel: Sizes, size: Sizes, samples: Value) -> list[Value]:
    images, kernel, size = batched(x, rank), each_axis(kernel, rank, "kernel_size"), each_axis(size, rank, "size")
    channels, spatial = dim.product(images.shape[:2]), images.shape[2:]
    samples = with_shape(ops.narrow(samples, 0, 0, images.shape[0]), [*images.shape[:2], rank], "random_samples")
    samples = ops.reshape(samples if rank == 3 else ops.flip(samples, 2), [channels, rank, 1])
    places = tensor_of(0)  # (channels, count, taps, count, taps, ...)
    for axis, (length, taps, count) in enumerate(zip(spatial, kernel, size, strict=True)):
        samples = at_least(samples, length, count + taps - 1, "an axis of {0} is too short for windows that need {1}")
        along = _fractional_starts(samples[:, axis], length - taps, count)[:, :, None] + ops.iota(taps)
        shape = [channels, *[1, 1] * axis, count, taps, *[1, 1] * (rank - 1 - axis)]
        places = places * length + ops.reshape(along, shape)
    under = ops.gather(ops.reshape(images, [channels, dim.product(spatial)]), [positions(places.shape, 0), places])
    window = range(2, under.rank, 2)
    largest = ops.reduce_max(under, window)
    first = ops.reduce_min(ops.where(ops.equal(under, largest) | ops.is_nan(under), places, MAX_SIZE), window)
    return [ops.reshape(each, [*x.shape[:-rank], *size]) for each in (largest, first)]


def max_pool_backward(rank: int, gradient: Value, x: Value, *rest: Any) -> Value:
    """The last argument says where in its channel each largest element was."""
    indices = with_shape(rest[-1], gradient.shape, "indices")
    channels = dim.product(x.shape[:-rank])
    flat = [channels, dim.product(gradient.shape[-rank:])]
    zeros = ops.full([channels, dim.product(x.shape[-rank:])], 0, gradient.dtype)
    sums = ops.scatter(zeros, along_axis(ops.reshape(indices, flat), 1), ops.reshape(gradient, flat), "add")
    return ops.reshape(sums, x.shape)


def average_pool(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    window = _window(rank, kernel, stride, padding)
    require(divisor != 0, "divisor must be not zero")
    if divisor is None:
        average = partial(pooling.average_pool, window=window, ceil_mode=ceil_mode, count_padding=count_padding)
        return _pooled(x, rank, average)
    sliding = pooling.rounding_up(window) if ceil_mode else window
    return _pooled(x, rank, lambda images: ops.pool(images, "add", sliding) / divisor)


def average_pool_backward(rank: int, gradient: Value, x: Value, *options: Any) -> Value:
    return adjoint(lambda x: average_pool(rank, x, *options), x.shape, gradient)


def adaptive_average_pool(rank: int, x: Value, size: Sizes) -> Value:
    return _pooled(x, rank, partial(adaptive.average_pool, spatial=each_axis(size, rank, "output_size")))


def adaptive_average_pool_backward(rank: int, gradient: Value, x: Value) -> Value:
    return adjoint(lambda x: adaptive_average_pool(rank, x, gradient.shape[-rank:]), x.shape, gradient)


_FAMILIES: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": max_pool_backward,
    "fractional_max_pool{}d": fractional_max_pool,
    "fractional_max_pool{}d_backward": max_pool_backward,
    "avg_pool{}d": average_pool,
    "avg_pool{}d_backward": average_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_average_pool_backward,
}
for _name, _function in _FAMILIES.items():
    for _rank in (2, 3):
        aten_op(_name.format(_rank))(partial(_function, _rank))
