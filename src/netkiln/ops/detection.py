"""Operators on the boxes of object detectors. Each loops over boxes or classes, whose work differs."""

from collections.abc import Callable, Sequence

from netkiln.base.dtypes import BOOL, INT64
from netkiln.ir import Size, Value, dim
from netkiln.ops.control import loop
from netkiln.ops.core import as_value
from netkiln.ops.dynamic import flat_nonzero, read_sizes
from netkiln.ops.elementwise import absolute, cast, ceil, clip, floor, maximum, minimum, remainder, where
from netkiln.ops.indexing import gather, iota
from netkiln.ops.movement import broadcast_to, concat, expand_dims, full, move_axis, reshape, stack
from netkiln.ops.nn import widening
from netkiln.ops.reduction import reduce_max, reduce_min, reduce_sum, top_indices


def _for_each_region(x: Value, count: Size, bins: tuple[int, int], pool_region: Callable[[Value], Value]) -> Value:
    """Stacks results of (*bins, channels) as (regions, channels, *bins)."""
    if count == 0:
        return full([0, x.shape[1], *bins], 0, x.dtype)
    _, (pooled,) = loop(count, [], lambda index: (True, [], [pool_region(index)]))
    return move_axis(pooled, -1, 1)


@widening
def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    bins: tuple[int, int],
    scale: float,
    samples: int,
    half_pixel: bool,
    largest: bool = False,
) -> Value:
    """Pools bilinear samples of `boxes` (x1, y1, x2, y2). With 0 `samples`, a bin takes about one for each pixel."""
    pixels = move_axis(x, 1, -1)

    def taps_along(start: Value, end: Value, count: int, length: Size) -> tuple[Value, Value]:
        """Indices and weights, shaped (2, samples, bins)."""
        step = (end - start if half_pixel else maximum(end - start, 1)) / count
        per_bin = samples if samples > 0 else read_sizes(maximum(cast(ceil(step), INT64), 0))[0]
        within = (expand_dims(cast(iota(per_bin), x.dtype), 1) + 0.5) * step / per_bin
        position = start + cast(iota(count), x.dtype) * step + within
        clamped = clip(position, 0, length - 1)
        fraction = clamped - floor(clamped)
        weights = where((position < -1) | (position > length), 0, stack([1 - fraction, fraction], 0))
        return clip(cast(clamped, INT64) + reshape(iota(2), [2, 1, 1]), 0, length - 1), weights

    def pool_region(index: Value) -> Value:
        box = gather(boxes, [index]) * scale - (0.5 if half_pixel else 0)
        rows, row_weights = (expand_dims(each, [2, 3, 5]) for each in taps_along(box[1], box[3], bins[0], x.shape[2]))
        columns, weights = (expand_dims(each, [2]) for each in taps_along(box[0], box[2], bins[1], x.shape[3]))
        terms = gather(pixels, [gather(images, [index]), rows, columns]) * expand_dims(row_weights * weights, -1)
        count = rows.shape[1] * columns.shape[1]
        if largest:  # of the weighted corners, not of their sums: that is how Caffe2 defined it
            return where(as_value(count, INT64) > 0, reduce_max(terms, range(4), keepdims=False), 0)
        return reduce_sum(terms, range(4), keepdims=False) / dim.maximum(count, 1)

    return _for_each_region(x, boxes.shape[0], bins, pool_region)


@widening
def roi_max_pool(x: Value, boxes: Value, images: Value, *, bins: tuple[int, int], scale: float) -> Value:
    """The largest pixel in each bin of `boxes` (x1, y1, x2, y2), or 0 for a bin outside the image."""
    pixels = move_axis(x, 1, -1)

    def pixels_along(first: Value, last: Value, count: int, length: Size) -> tuple[Value, Value]:
        """The indices (pixels, bins), in which short bins repeat their last, and which bins are empty."""
        step, index = maximum(last - first + 1, 1) / count, cast(iota(count), x.dtype)
        start = clip(cast(floor(index * step) + first, INT64), 0, length)
        end = clip(cast(ceil((index + 1) * step) + first, INT64), 0, length)
        (longest,) = read_sizes(maximum(reduce_max(end - start), 1))
        return maximum(minimum(start + expand_dims(iota(longest), 1), end - 1), 0), end <= start

    def pool_region(index: Value) -> Value:
        scaled = gather(boxes, [index]) * scale
        box = floor(absolute(scaled) + 0.5) * where(scaled < 0, as_value(-1, x.dtype), 1)
        rows, no_rows = pixels_along(box[1], box[3], bins[0], x.shape[2])
        columns, no_columns = pixels_along(box[0], box[2], bins[1], x.shape[3])
        under = gather(pixels, [gather(images, [index]), expand_dims(rows, [1, 3]), expand_dims(columns, 1)])
        is_empty = expand_dims(expand_dims(no_rows, 1) | no_columns, -1)
        return where(is_empty, 0, reduce_max(under, (0, 1), keepdims=False))

    return _for_each_region(x, boxes.shape[0], bins, pool_region)


def suppress_overlaps(edges: Sequence[Value], most: Value, threshold: Value) -> Value:
    """The indices of at most `most` boxes, of which none overlaps an earlier one by more than `threshold`.

    The boxes come best first, and `edges` holds their tops, lefts, bottoms and rights.
    """
    top, left, bottom, right = edges
    (count,) = top.shape
    areas = (bottom - top) * (right - left)

    def keep_best(_: Value, remaining: Value, best: Value) -> tuple[Value, list[Value], list[Value]]:
        height = minimum(bottom, gather(bottom, [best])) - maximum(top, gather(top, [best]))
        width = minimum(right, gather(right, [best])) - maximum(left, gather(left, [best]))
        shared = maximum(height, 0) * maximum(width, 0)
        overlaps = shared / (areas + gather(areas, [best]) - shared) > threshold
        remaining = remaining & ~overlaps & (iota(count) > best)
        following = reduce_min(where(remaining, iota(count), count), keepdims=False)
        return following < count, [remaining, following], [best]

    start = [full([count], True, BOOL), as_value(0, INT64)]
    _, (kept,) = loop(most, start, keep_best, start=as_value(count, INT64) > 0)
    return kept


def non_max_suppression(
    edges: Sequence[Value], scores: Value, most: Value, overlap_threshold: Value, score_threshold: Value | None
) -> Value:
    """Rows of (image, class, box). Each of `edges` is (images, boxes) and `scores` is (images, classes, boxes)."""
    images, classes, boxes = scores.shape

    def select(trip: Value, selected: Value) -> tuple[bool, list[Value], list[Value]]:
        image, label = trip / classes, remainder(trip, classes)
        row = gather(scores, [image, label])
        candidates = iota(boxes) if score_threshold is None else flat_nonzero(row > score_threshold)
        ranked = gather(candidates, [top_indices(gather(row, [candidates]), candidates.size, 0)])
        chosen = suppress_overlaps([gather(edge, [image, ranked]) for edge in edges], most, overlap_threshold)
        rows = stack(
            [broadcast_to(image, chosen.shape), broadcast_to(label, chosen.shape), gather(ranked, [chosen])], 1
        )
        return True, [concat([selected, rows], 0)], []

    nothing = full([0, 3], 0, INT64)
    return nothing if 0 in scores.shape else loop(images * classes, [nothing], select)[0][0]
