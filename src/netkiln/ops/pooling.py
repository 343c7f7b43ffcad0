"""Pooling of tensors shaped (batch, channels, *spatial), and the other uses of a sliding window."""

from netkiln.base import dtypes
from netkiln.base.dtypes import INT64
from netkiln.ir import Needs, Shape, Value, dim
from netkiln.ops.elementwise import absolute, cast, equal, is_nan, sqrt, where
from netkiln.ops.indexing import iota, scatter, windows
from netkiln.ops.linear import Window, pool
from netkiln.ops.movement import expand_dims, full, pad, reshape, transpose
from netkiln.ops.nn import widening
from netkiln.ops.reduction import reduce_min, reduce_sum


def rounding_up(window: Window) -> Window:
    """Pads `window` so that it also takes a last position that is cut short, unless that starts in the padding."""
    axes = zip(window.pads, window.strides, window.spans, strict=True)
    pads = [(before, dim.minimum(after + stride - 1, span - 1)) for (before, after), stride, span in axes]
    return window._replace(pads=tuple(pads))


def max_pool(x: Value, window: Window, *, ceil_mode: bool = False) -> Value:
    return pool(x, "maximum", rounding_up(window) if ceil_mode else window)


@widening
def average_pool(x: Value, window: Window, *, ceil_mode: bool = False, count_padding: bool = False) -> Value:
    """What `ceil_mode` adds beyond the padding never counts."""
    sliding = rounding_up(window) if ceil_mode else window
    sums = pool(x, "add", sliding)
    divisor = full((), 1, x.dtype)
    for axis, (before, after) in enumerate(window.pads):
        counted = (before, after) if count_padding else (0, 0)
        if sliding.pads[axis] == counted:
            divisor = divisor * window.kernel[axis]
            continue
        under = tap_positions(sliding, axis, sums.shape[2 + axis])
        inside = (under >= -counted[0]) & (under < x.shape[2 + axis] + counted[1])
        counts = reduce_sum(cast(inside, x.dtype), 1)
        divisor = divisor * reshape(counts, [counts.shape[0], *[1] * (x.rank - 3 - axis)])
    return sums / divisor


@widening
def lp_pool(x: Value, window: Window, p: float, *, ceil_mode: bool = False) -> Value:
    return root(pool(absolute_power(x, p), "add", rounding_up(window) if ceil_mode else window), p)


def absolute_power(x: Value, p: float) -> Value:
    if p == 2:
        return x * x
    return absolute(x) if p == 1 else absolute(x) ** p


def root(x: Value, p: float) -> Value:
    if p == 2:
        return sqrt(x)
    return x if p == 1 else x ** (1 / p)


def tap_positions(window: Window, axis: int, count: dim.Size) -> Value:
    """Where in the unpadded axis each tap lies at each of `count` positions: (count, taps)."""
    starts = iota(count) * window.strides[axis] - window.pads[axis][0]
    return expand_dims(starts, 1) + iota(window.kernel[axis]) * window.dilations[axis]


def patches(x: Value, window: Window, fill: float = 0) -> Value:
    """What lies under the window: (batch, channels, *kernel, *positions)."""
    counts = window.slide_over(Needs(), x.shape[2:])
    x = pad(x, [(0, 0), (0, 0), *window.pads], fill)
    for axis in reversed(range(len(counts))):
        x = windows(x, 2 + axis, counts[axis], window.kernel[axis], window.strides[axis], window.dilations[axis])
    return transpose(x, [0, 1, *range(3, x.rank, 2), *range(2, x.rank, 2)])


def add_patches(columns: Value, window: Window, spatial: Shape) -> Value:
    """The adjoint of `patches`. `columns` is (batch, channels, taps, positions), and overlaps add up."""
    padded = [before + size + after for size, (before, after) in zip(spatial, window.pads, strict=True)]
    places = patches(reshape(iota(dim.product(padded)), [1, 1, *padded]), window._replace(pads=((0, 0),) * len(padded)))
    empty = full([dim.product(padded), *columns.shape[:2]], 0, columns.dtype)
    sums = scatter(empty, [reshape(places, columns.shape[2:])], transpose(columns, [2, 3, 0, 1]), "add")
    image = reshape(transpose(sums, [1, 2, 0]), [*columns.shape[:2], *padded])
    return pad(image, [(0, 0), (0, 0), *((-before, -after) for before, after in window.pads)])


def max_pool_indices(x: Value, window: Window, *, ceil_mode: bool = False) -> Value:
    """Where in its channel, counted flat, each window has its first largest element."""
    sliding = rounding_up(window) if ceil_mode else window
    taps = range(2, x.rank)
    under = patches(x, sliding)
    is_best = equal(under, expand_dims(pool(x, "maximum", sliding), taps))
    if dtypes.is_float(x.dtype):
        is_best = is_best | is_nan(under)
    never = int(dtypes.finite_range(INT64)[1])
    places = patches(reshape(iota(dim.product(x.shape[2:])), [1, 1, *x.shape[2:]]), sliding, never)
    return reduce_min(where(is_best, places, never), taps, keepdims=False)
