"""Pooling (batch, channels, *spatial) to given sizes. The windows cover each axis evenly, and may overlap."""

from netkiln.base import dtypes
from netkiln.base.dtypes import INT64
from netkiln.ir import Shape, Size, Value, dim
from netkiln.ops.elementwise import cast, equal, is_nan, minimum, where
from netkiln.ops.indexing import iota, take
from netkiln.ops.movement import expand_dims, reshape
from netkiln.ops.nn import widening
from netkiln.ops.reduction import mean, reduce_max, reduce_min, reduce_sum


def _windows(length: Size, count: Size) -> tuple[Value, Value]:
    """The positions (count, taps) in each window, of which a short one repeats its last, and which are its own."""
    number = expand_dims(iota(count), 1)
    first, last = number * length / count, ((number + 1) * length - 1) / count
    positions = first + iota(dim.minimum(length, length // count + 2))
    return minimum(positions, last), positions <= last


def _split(x: Value, axis: int, count: Size) -> Value | None:
    """`x` with `axis` as (count, taps), if the windows are known to be alike."""
    taps = x.shape[axis] // count
    return reshape(x, [*x.shape[:axis], count, taps, *x.shape[axis + 1 :]]) if taps * count == x.shape[axis] else None


@widening
def average_pool(x: Value, spatial: Shape) -> Value:
    if set(spatial) == {1}:
        return mean(x, range(2, x.rank))
    for axis, count in enumerate(spatial, 2):
        if (even := _split(x, axis, count)) is not None:
            x = mean(even, axis + 1, keepdims=False)
            continue
        positions, is_own = _windows(x.shape[axis], count)
        is_own = reshape(is_own, [*is_own.shape, *[1] * (x.rank - 1 - axis)])
        sums = reduce_sum(where(is_own, take(x, positions, axis), 0), axis + 1, keepdims=False)
        x = sums / reduce_sum(cast(is_own, x.dtype), 1, keepdims=False)
    return x


def _under_windows(x: Value, spatial: Shape) -> Value:
    """(batch, channels, count, taps, count, taps, ...)."""
    for axis, count in reversed(list(enumerate(spatial, 2))):
        even = _split(x, axis, count)
        x = take(x, _windows(x.shape[axis], count)[0], axis) if even is None else even
    return x


def max_pool(x: Value, spatial: Shape) -> Value:
    under = _under_windows(x, spatial)
    return reduce_max(under, range(3, under.rank, 2), keepdims=False)


def max_pool_indices(x: Value, spatial: Shape) -> Value:
    """Where in its channel, counted flat, each window has its first largest element."""
    under = _under_windows(x, spatial)
    taps = range(3, under.rank, 2)
    places = _under_windows(reshape(iota(dim.product(x.shape[2:])), [1, 1, *x.shape[2:]]), spatial)
    is_best = equal(under, reduce_max(under, taps)) | is_nan(under)
    return reduce_min(where(is_best, places, int(dtypes.finite_range(INT64)[1])), taps, keepdims=False)
