"""IFMR (input feature map reconstruction): the int8 scale and offset that restore a tensor with the least error.

A value is stored as `clip(round(x / scale) + offset, -128, 127)`, so the offset is the zero point.
"""

import math

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, FLOAT64, INT64, Array
from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Size, Value, dim
from netkiln.ir.types import format_shape
from netkiln.ops.dynamic import checked
from netkiln.ops.elementwise import absolute, cast, clip, equal, maximum, minimum, rint, where
from netkiln.ops.indexing import take
from netkiln.ops.movement import broadcast_to, full, pad_axis, reshape, transpose
from netkiln.ops.reduction import arg_extreme, reduce_sum

MAX_BINS = 8192
MAX_CANDIDATES = 4096

_BLOCK = 2048  # values that stay in the first-level cache while every candidate is tried on them
_SMALLEST_SCALE = float(np.finfo(np.float32).eps)


def search_factors(start: float = 0.7, end: float = 1.3, step: float = 0.01) -> Array:
    """The candidates `start`, `start + step`, ... up to `end`, as float32. The defaults give 61."""
    if not (math.isfinite(start) and start < end < math.inf):
        raise ModelError(f"IFMR's search must end above its start, but runs from {start} to {end}")
    if not 0 < step < math.inf:
        raise ModelError(f"IFMR's search step must be above 0, not {step}")
    if (end - start) / step > MAX_CANDIDATES:
        raise ModelError(f"IFMR takes at most {MAX_CANDIDATES} candidates, so the step {step} is too small")
    return np.arange(start, end, step).astype(np.float32)


def ifmr(
    data: Value,
    data_min: Value,
    data_max: Value,
    cumsum: Value,
    factors: Value,
    *,
    min_percentile: float,
    max_percentile: float,
    with_offset: bool,
    weights: Value | None = None,
) -> tuple[Value, Value]:
    """The best scale and its offset, each float32 of shape [1]. Of equally good candidates, the first wins.

    `cumsum` is the cumulative histogram of `data` between `data_min` and `data_max`. Its percentiles give a clipping
    range, whose top each of `factors` stretches to make a candidate. `weights` says how often each element of `data`
    occurs, so that the centres and counts of a histogram can stand for a tensor. A range of no width gets the scale 1.
    """
    _check_arguments(data, data_min, data_max, cumsum, factors, weights)
    for name, share in (("min_percentile", min_percentile), ("max_percentile", max_percentile)):
        if not 0 <= share <= 1:
            raise ModelError(f"IFMR's {name} is a share from 0 to 1, not {share}")
    cumsum = checked(cumsum, lambda needs: _check_sizes(needs, data.size, cumsum.size, factors.size))
    data, data_min, data_max, factors = (cast(each, FLOAT32) for each in (data, data_min, data_max, factors))
    count = data.size if weights is None else cast(reduce_sum(cast(weights, FLOAT64), keepdims=False), FLOAT32)
    shares = cast(cumsum, FLOAT32) / count

    def percentile(share: float) -> Value:
        bins_below = cast(reduce_sum(cast(shares < share, INT64)), FLOAT32)
        return bins_below / cumsum.size * (data_max - data_min) + data_min

    scales, offsets = _candidates(percentile(1 - min_percentile), percentile(max_percentile), factors, with_offset)
    best = arg_extreme(_squared_errors(data, weights, scales, offsets), 0, largest=False)
    return take(scales, best, 0), full([1], 0, FLOAT32) if offsets is None else take(offsets, best, 0)


def _check_arguments(
    data: Value, data_min: Value, data_max: Value, cumsum: Value, factors: Value, weights: Value | None
) -> None:
    if not dtypes.is_float(data.dtype):
        raise ModelError(f"IFMR's data must be floats, not {data.dtype}")
    for name, bound in (("data_min", data_min), ("data_max", data_max)):
        if bound.shape != (1,):
            raise ModelError(f"IFMR's {name} must have the shape (1,), not {format_shape(bound.shape)}")
    for name, vector in (("cumsum", cumsum), ("factors", factors)):
        if vector.rank != 1:
            raise ModelError(f"IFMR's {name} must have one axis, not the shape {format_shape(vector.shape)}")
    if weights is not None and weights.shape != data.shape:
        shapes = f"{format_shape(data.shape)}, not {format_shape(weights.shape)}"
        raise ModelError(f"IFMR's weights must have the data's shape {shapes}")


def _check_sizes(needs: Needs, values: Size, bins: Size, candidates: Size) -> None:
    needs.at_least(values, 1, "IFMR's data is empty")
    needs.at_least(bins, 1, "IFMR's cumsum is empty")
    needs.at_least(candidates, 1, "IFMR has no candidates")
    needs.at_least(MAX_BINS, bins, "IFMR takes at most {0} bins, not {1}")
    needs.at_least(MAX_CANDIDATES, candidates, "IFMR takes at most {0} candidates, not {1}")


def _candidates(low: Value, high: Value, factors: Value, with_offset: bool) -> tuple[Value, Value | None]:
    if not with_offset:
        scales = maximum(absolute(low), absolute(high)) * factors / 127
        return where(equal(scales, 0), 1, scales), None
    low = minimum(low, 0)
    scales = (maximum(high, 0) * factors - low) / 255
    scales = where(scales < _SMALLEST_SCALE, 1, scales)
    return scales, -(rint(low / scales) + 128)


def _squared_errors(data: Value, weights: Value | None, scales: Value, offsets: Value | None) -> Value:
    """One sum for each candidate."""
    x, scale = _in_blocks(data, scales.size), reshape(scales, [scales.size, 1])
    if offsets is None:
        steps = clip(rint(x / scale), -128, 127)
    else:
        offset = reshape(offsets, scale.shape)
        steps = clip(rint(x / scale), -128 - offset, 127 - offset)
    error = steps * scale - x
    squares = error * error
    if weights is not None:
        squares = squares * _in_blocks(cast(weights, FLOAT32), scales.size)
    return reduce_sum(cast(reduce_sum(squares, 2, keepdims=False), FLOAT64), 0, keepdims=False)


def _in_blocks(x: Value, candidates: Size) -> Value:
    """`x` as (blocks, candidates, values). Zeros fill the last block, since every candidate restores 0 exactly.

    Padding after the broadcast lets the kernel read `x` in place; before it, the padded copy would be stored.
    """
    length = min(x.size, _BLOCK) if isinstance(x.size, int) else _BLOCK
    blocks = dim.ceil_div(x.size, length)
    repeated = broadcast_to(reshape(x, [x.size]), [candidates, x.size])
    padded = pad_axis(repeated, 1, 0, blocks * length - x.size)
    return transpose(reshape(padded, [candidates, blocks, length]), (1, 0, 2))
